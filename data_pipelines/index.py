"""The format of a packed data set, and its index in memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from upath import UPath
from xxhash import xxh3_64, xxh3_64_intdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.pixel_scale import PixelScale
from winnow.data_pipelines.storage import Location, exists, locate, read_file
from winnow.data_pipelines.tables import has_checksum, parse_parquet, read_parquet

FORMAT_VERSION = 2  # 2 has unlabelled images or a pixel scale. Any other data set is written as 1.
MANIFEST_FILE = "dataset.json"  # written last: without it, a folder is no data set
INDEX_FILE = "index.parquet"
COLUMNS_FILE = "columns.parquet"
PROGRESS_FOLDER = ".packing"  # there while a pack is under way

Split = Literal["train", "val", "test", "trusted"]
SPLITS: tuple[Split, ...] = get_args(Split)

UNLABELLED = -1  # in the `label` column, of training images only

# What the `truth` column holds where it is not a class.
TRUTH_UNKNOWN = -1
TRUTH_NO_CLASS = -2  # the image belongs to none of the classes
TRUTH_OTHER = -3  # the label is known to be wrong, but the right one is not known

# A sample's id is its row. Within a split, rows are in storage order.
INDEX_SCHEMA = pa.schema(
    [
        ("key", pa.string()),
        ("split", pa.string()),
        ("label", pa.int32()),
        ("truth", pa.int32()),
        ("shard", pa.int32()),
        ("offset", pa.int64()),
        ("size", pa.int32()),
        ("digest", pa.uint64()),
        ("width", pa.int32()),
        ("height", pa.int32()),
    ]
)

image_digest = xxh3_64_intdigest


class Shard(BaseModel):
    name: str  # a file beside the manifest, or the full location of a shard that was indexed in place
    size: int


class Manifest(BaseModel):
    format_version: int = 1
    classes: list[str]
    shards: list[Shard]
    samples: dict[Split, int]
    short_side: int | None  # set only if some image was stored smaller than it came
    fingerprint: str  # of the classes, keys, labels and image bytes, wherever they are stored
    root: str | None = None  # the folder that the training keys are relative to
    source_fingerprint: str = ""  # of the listing and options that `pack` was given
    unlabelled: str | None = None  # the label that the UNLABELLED images came with; not among `classes`
    pixel_scale: PixelScale | None = None  # set only if some image came with more than eight bits
    columns: list[str] = []  # those of COLUMNS_FILE
    group_column: str | None = None  # the one that runs take their groups from, unless they name another


@dataclass(frozen=True)
class Samples:
    """Some rows of the index, one array a column."""

    id: NDArray[np.int32]
    label: NDArray[np.int32]
    truth: NDArray[np.int32]
    shard: NDArray[np.int32]
    offset: NDArray[np.int64]
    size: NDArray[np.int32]
    digest: NDArray[np.uint64]
    width: NDArray[np.int32]
    height: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.id)

    def __getitem__(self, rows: NDArray[Any] | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(
            *(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls))
        )


def fingerprint_rows(classes: Iterable[str], rows: pa.Table, digests: np.ndarray) -> str:
    """A hash of the classes and of each row's key, split, label and image."""
    state = xxh3_64(repr(list(classes)).encode())
    for start in range(0, len(rows), 8192):
        state.update(repr(rows.select(["key", "split", "label"]).slice(start, 8192).to_pydict()).encode())
    state.update(digests.tobytes())
    return state.hexdigest()


def is_packed(location: Location) -> bool:
    """People keep a dataset.json of their own beside their images."""
    manifest = locate(location) / MANIFEST_FILE
    return exists(manifest) and (
        exists(manifest.with_name(INDEX_FILE)) or b'"source_fingerprint"' in read_file(manifest)
    )


class Dataset:
    """A packed data set, opened for reading."""

    def __init__(self, location: Location) -> None:
        self.folder = locate(location)
        path = self.folder / MANIFEST_FILE
        if not exists(path):
            raise WinnowError(f"{location} is not a packed data set. Make one with `winnow pack`.")
        try:
            self.manifest = Manifest.model_validate_json(read_file(path))
        except ValidationError as error:
            raise WinnowError(
                f"{path} is damaged, or not Winnow's. Restore it, or pack into a new folder."
            ) from error
        if self.manifest.format_version > FORMAT_VERSION:
            raise WinnowError(f"{location} was packed by a newer Winnow. Upgrade Winnow to open it.")
        self._is_verified = False

    def shard_path(self, shard: int) -> UPath:
        name = self.manifest.shards[shard].name
        return locate(name) if "/" in name else self.folder / name

    def samples(self, split: Split | None = None) -> Samples:
        """The samples of one split, or of all."""
        columns = [column.name for column in fields(Samples) if column.name != "id"]
        index = self._read_index(["split", *columns])
        everything = Samples(
            id=np.arange(len(index), dtype=np.int32), **{name: index[name].to_numpy() for name in columns}
        )
        return everything if split is None else everything[pc.equal(index["split"], split).to_numpy()]

    @cached_property
    def keys(self) -> pa.ChunkedArray:
        """The user's own name for each sample, by id. Read on demand: training does not need them."""
        return self._read_index(["key"])["key"].cast(pa.large_string())

    def columns(self) -> pa.Table:
        """The source table's other columns, with a row for each sample id."""
        if not self.manifest.columns:
            return pa.table({"id": pa.nulls(sum(self.manifest.samples.values()))}).select([])
        with self._reading(COLUMNS_FILE) as path:
            return self._of_every_sample(read_parquet(path))

    def _read_index(self, columns: list[str]) -> pa.Table:
        with self._reading(INDEX_FILE) as path:
            content = read_file(path)
            # An index of 0.1.0 has no checksum, but the manifest's fingerprint covers its keys and labels.
            if not self._is_verified and not has_checksum(content):
                rows = parse_parquet(content).select(INDEX_SCHEMA.names)
                found = fingerprint_rows(self.manifest.classes, rows, rows["digest"].to_numpy())
                if found != self.manifest.fingerprint:
                    raise pa.ArrowInvalid(f"it does not belong to its {MANIFEST_FILE}")
            self._is_verified = True
            return self._of_every_sample(parse_parquet(content, columns).select(columns))

    def _of_every_sample(self, table: pa.Table) -> pa.Table:
        if len(table) != sum(self.manifest.samples.values()):
            raise pa.ArrowInvalid(f"it does not belong to its {MANIFEST_FILE}")
        return table

    @contextmanager
    def _reading(self, name: str) -> Iterator[UPath]:
        try:
            yield self.folder / name
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            raise WinnowError(
                f"{self.folder / name} is missing or damaged ({error}). "
                f"Restore it, or delete {self.folder} and pack its source again."
            ) from error
