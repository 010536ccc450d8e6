"""The format of a packed data set, and its index in memory."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from upath import UPath
from xxhash import xxh3_64_intdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import Location, exists, locate, read_file
from winnow.data_pipelines.tables import read_parquet

FORMAT_VERSION = 1
MANIFEST_FILE = "dataset.json"  # written last: without it, a folder is no data set
INDEX_FILE = "index.parquet"
PROGRESS_FOLDER = ".packing"  # there while a pack is under way

Split = Literal["train", "val", "test", "trusted"]
SPLITS: tuple[Split, ...] = get_args(Split)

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
    format_version: int = FORMAT_VERSION
    classes: list[str]
    shards: list[Shard]
    samples: dict[Split, int]
    short_side: int | None  # set only if some image was stored smaller than it came
    fingerprint: str  # of the classes, keys, labels and image bytes, wherever they are stored
    root: str | None = None  # the folder that the training keys are relative to
    source_fingerprint: str = ""  # of the listing and options that `pack` was given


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
            raise WinnowError(f"{path} is damaged, or not Winnow's. Pack the data set again.") from error
        if self.manifest.format_version > FORMAT_VERSION:
            raise WinnowError(f"{location} was packed by a newer Winnow. Upgrade Winnow to open it.")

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

    def _read_index(self, columns: list[str]) -> pa.Table:
        path = self.folder / INDEX_FILE
        try:
            index = read_parquet(path, columns)
        except (pa.ArrowException, OSError) as error:
            raise WinnowError(f"{path} is missing or damaged. Pack the data set again.") from error
        if len(index) != sum(self.manifest.samples.values()):
            raise WinnowError(f"{path} does not belong to its {MANIFEST_FILE}. Pack the data set again.")
        return index
