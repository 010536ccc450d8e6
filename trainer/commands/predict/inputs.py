"""The images of a source or a packed data set, as training would have seen them. Nothing is packed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.images import PreparedImage
from winnow.data_pipelines.index import SPLITS, UNLABELLED, Dataset
from winnow.data_pipelines.loading.reader import ShardReader
from winnow.data_pipelines.loading.views import short_side_for
from winnow.data_pipelines.packing.listing import regular_file_status
from winnow.data_pipelines.packing.shard_writer import examine
from winnow.data_pipelines.sources.base import WHOLE_FILE, Entry, Spool, printable
from winnow.trainer.runs.folder import RunInfo

LeftOut = list[tuple[str, str]]  # key and reason


@dataclass
class Inputs:
    name: str
    entries: list[Entry]

    def check(self, info: RunInfo) -> None:
        """Refuse images that cannot be shown to this model as its training images were."""

    def read(self, entries: Sequence[Entry], info: RunInfo) -> list[PreparedImage | str]:
        """Each image, or the reason why there is none."""
        return [_prepare(entry, info) for entry in entries]


class PackedInputs(Inputs):
    """An entry's `record` is its sample id."""

    def __init__(self, dataset: Dataset) -> None:
        self._manifest, self._samples = dataset.manifest, dataset.samples()
        self._reader = ShardReader(dataset)
        self._reader.check_shards(self._samples)
        keys = dataset.keys.to_pylist()
        names = dict(enumerate(self._manifest.classes)) | {UNLABELLED: ""}
        entries = [
            Entry(keys[sample_id], names[label], split, record=sample_id)
            for split in SPLITS
            for samples in [dataset.samples(split)]
            for sample_id, label in zip(samples.id.tolist(), samples.label.tolist(), strict=True)
        ]
        super().__init__(str(dataset.folder), entries)

    def check(self, info: RunInfo) -> None:
        scale, stored = self._manifest.pixel_scale, self._manifest.short_side
        if scale and info.pixel_scale and scale != info.pixel_scale:
            raise WinnowError(
                f"{self.name} was packed on another pixel scale than the run's data, so its images would "
                "look brighter or darker to the model. Give the source that it was packed from."
            )
        if stored and stored < info.image_size:
            raise WinnowError(
                f"{self.name} was packed at {stored} px, and the model takes {info.image_size} px. "
                "Give the source that it was packed from."
            )

    def read(self, entries: Sequence[Entry], info: RunInfo) -> list[PreparedImage | str]:
        samples = self._samples[np.array([entry.record for entry in entries], dtype=np.int64)]
        images = zip(self._reader.read(samples), samples.width.tolist(), samples.height.tolist(), strict=True)
        return [
            "damaged in its shard" if image is None else PreparedImage(bytes(image), width, height, False)
            for image, width, height in images
        ]


def _prepare(entry: Entry, info: RunInfo) -> PreparedImage | str:
    if entry.problem:
        return printable(entry.problem)
    row = entry._asdict() | {"file": os.fsencode(entry.file)}
    if entry.offset == WHOLE_FILE:
        if isinstance(status := regular_file_status(entry.file), str):
            return printable(status)
        row["size"] = status.st_size
    short_side = info.short_side or short_side_for(info.image_size, info.crop_share)
    return examine(row, short_side, lambda: info.pixel_scale).image


@contextmanager
def scratch_spool() -> Iterator[Spool]:
    with TemporaryDirectory(prefix="winnow-") as scratch:
        yield Spool(Path(scratch, "spool"))


def nothing_usable(name: str, wanted: str, left_out: LeftOut) -> WinnowError:
    message = f"There is no usable {wanted} in {name}."
    if left_out:
        key, reason = left_out[0]
        message += f" {len(left_out):,} inputs were left out, such as {key} ({reason})."
        if reason.startswith("file not found"):
            message += " Say where a table's images are with --images DIR."
        if reason == "not in a class folder" and has_image_suffix(key):
            message += " Give the folder that holds the class folders."
    return WinnowError(message)
