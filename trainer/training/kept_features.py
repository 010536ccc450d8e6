"""The audit's features, kept in the run by each image's digest, so that other labels need no second pass.

They are kept in parts, each named BACKBONE-CONTENT.safetensors after two hashes.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from upath import UPath
from xxhash import xxh3_64_hexdigest

from winnow.data_pipelines.storage import is_local, list_names, read_file, remove_file, write_file
from winnow.trainer.audit.thumbnails import THUMBNAIL_SHAPE
from winnow.trainer.models.feature_file import CHUNK_ROWS, temporary_array
from winnow.trainer.runs.folder import RunFolder

_PART_NAME = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})\.safetensors")
_LAYOUT = 1  # seeds the hash of the content, so that a part of another layout is not read


class Part(NamedTuple):
    digests: NDArray[np.uint64]
    features: NDArray[np.float16]
    thumbnails: NDArray[np.uint8]


class ImageFeatures:
    """A row for each of `digests`, filled from parts. Rows that are not `present` hold zeros."""

    def __init__(self, digests: NDArray[np.uint64]) -> None:
        self.digests = digests
        self._distinct, self._first_rows, places = np.unique(digests, return_index=True, return_inverse=True)
        self._first_copy = self._first_rows[places]
        self.present = np.zeros(len(digests), dtype=np.bool_)
        self.features = np.zeros((len(digests), 0), dtype=np.float16)  # the first part gives the width
        self.thumbnails = temporary_array((len(digests), *THUMBNAIL_SHAPE), np.uint8)

    @property
    def missing_rows(self) -> NDArray[np.int64]:
        """One for each missing digest, in rising order."""
        return np.sort(self._first_rows[~self.present[self._first_rows]])

    def lacks(self, digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
        rows = self._rows(digests)
        return (self.digests[rows] == digests) & ~self.present[rows]

    def add(self, part: Part) -> Part:
        """Returns what was new in it."""
        is_new = self.lacks(part.digests)
        new, rows = Part._make(column[is_new] for column in part), self._rows(part.digests[is_new])
        if not self.features.size:
            self.features = temporary_array((len(self.digests), part.features.shape[1]), np.float16)
        self.features[rows], self.thumbnails[rows], self.present[rows] = new.features, new.thumbnails, True
        return new

    def fill_copies(self) -> None:
        copies = np.flatnonzero(self._first_copy != np.arange(len(self.digests)))
        for start in range(0, len(copies), CHUNK_ROWS):
            rows = copies[start : start + CHUNK_ROWS]
            for column in (self.features, self.thumbnails, self.present):
                column[rows] = column[self._first_copy[rows]]

    def _rows(self, digests: NDArray[np.uint64]) -> NDArray[np.int64]:
        return self._first_rows[np.searchsorted(self._distinct, digests).clip(max=len(self._distinct) - 1)]


def parts_of(run: RunFolder) -> list[UPath]:
    return [
        run.kept_features / name
        for name in sorted(list_names(run.kept_features))
        if _PART_NAME.fullmatch(name)
    ]


def parts_beside(run: RunFolder, backbone: str) -> list[UPath]:
    """Those of the local runs in the same folder."""
    if not is_local(run.path):
        return []
    found = Path(str(run.path.parent)).glob(f"*/{run.kept_features.name}/{backbone}-*.safetensors")
    return [UPath(path) for path in sorted(found) if path.parents[1].name != run.path.name]


def backbone_of(part: UPath) -> str:
    return part.name.partition("-")[0]


def read_part(path: UPath, wanted: ImageFeatures) -> bytes:
    """Nothing, if it is gone, damaged or of no use. Its images are then simply read again."""
    try:
        if is_local(path):  # spares reading the whole of another data set's features
            with safetensors.safe_open(str(path), "numpy") as file:
                if not wanted.lacks(file.get_tensor("digests")).any():
                    return b""
        content = read_file(path)
    except (FileNotFoundError, PermissionError, safetensors.SafetensorError):
        return b""
    return content if path.name.endswith(f"-{xxh3_64_hexdigest(content, _LAYOUT)}.safetensors") else b""


def parse_part(content: bytes) -> Part:
    return Part(**safetensors.numpy.load(content))


def write_part(run: RunFolder, backbone: str, part: Part) -> None:
    if len(part.digests):
        content = safetensors.numpy.save(part._asdict())
        write_file(
            run.kept_features / f"{backbone}-{xxh3_64_hexdigest(content, _LAYOUT)}.safetensors", content
        )


def remove_other_parts(run: RunFolder, backbone: str) -> None:
    """Those that an earlier start with another backbone left."""
    for part in parts_of(run):
        if backbone_of(part) != backbone:
            remove_file(part)


def features_of_run(run: RunFolder, digests: NDArray[np.uint64]) -> ImageFeatures:
    found = ImageFeatures(digests)
    for path in parts_of(run):
        if content := read_part(path, found):
            found.add(parse_part(content))
    found.fill_copies()
    return found
