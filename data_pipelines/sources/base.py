"""What every reader yields, and the parts that readers share."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import TRUTH_UNKNOWN, Split

LabelsFrom = Literal["folders", "files", "names"]

WHOLE_FILE = -1
SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "trusted": "trusted",
}
FOLDER_FILLER = r"([ ._()-]|[0-9]|data|set|images?|imgs?|files|resized)*"
PLAIN_SPLIT = rf"({'|'.join(SPLIT_NAMES)}){FOLDER_FILLER}"


class Entry(NamedTuple):
    """One input: a labelled image, or something left out for the reason in `problem`."""

    key: str
    label: str = ""
    split: Split | None = None  # None where the source has no splits
    file: str = ""
    offset: int = WHOLE_FILE
    size: int = 0  # of the part of `file` that starts at `offset`
    in_place: bool = False  # `file` is a shard that training can read where it is
    truth: str | int = TRUTH_UNKNOWN  # a class name, or one of the index's TRUTH_ values
    row: int = 0  # in a table, for messages
    problem: str = ""
    record: int = -1  # its row among those that `Spool.keep_columns` was given


class Spool:
    """What a listing sets aside: images that have no file to be read from, and tables' other columns."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0
        self.tables: list[pa.Table] = []

    def keep(self, content: bytes) -> tuple[str, int, int]:
        """The file, offset and size that now hold `content`."""
        offset = self._size
        with self._path.open("ab" if offset else "wb") as file:
            self._size += file.write(content)
        return str(self._path), offset, len(content)

    def keep_columns(self, table: pa.Table) -> int:
        """The `record` of the table's first row."""
        self.tables.append(table)
        return sum(map(len, self.tables[:-1]))


class ColumnSpool(Spool):
    """For a look at a source that packs nothing. An image's digest stands in for its offset."""

    def __init__(self) -> None:
        super().__init__(Path(os.devnull))

    def keep(self, content: bytes) -> tuple[str, int, int]:
        return os.devnull, xxh3_64_intdigest(content), len(content)


class _NoSpool(ColumnSpool):
    def keep_columns(self, table: pa.Table) -> int:
        return 0


NO_SPOOL = _NoSpool()


@dataclass(frozen=True)
class Source:
    name: str
    entries: Callable[[Spool], Iterator[Entry]]
    classes: Sequence[str] = ()  # in their published order; otherwise the training labels are sorted
    archives: Sequence[str] = ()  # files that hold everything, so that a change shows without listing them
    guesses: set[str] = field(default_factory=set)  # made while listing, for `pack` to tell the user
    order: Sequence[str] = ()  # like `classes`, but those without a training image are left out
    is_inferred: bool = False  # folders were taken for classes on no one's word


@dataclass(frozen=True)
class Hints:
    """What the user has said of a source. The first three name columns or JSON fields."""

    label: str | None = None
    truth: str | None = None
    split: str | None = None  # blank for none
    images: Path | None = None
    labels_from: LabelsFrom | None = None
    group: str | None = None  # the column of patients or photographers
    role: Split = "train"  # what the source was given as
    as_released: bool = False  # infer no more than 0.1.0 did


def named_split(name: str) -> Split | None:
    """The one split that a file's or a folder's name speaks of, as in seg_train or testImages."""
    splits = {SPLIT_NAMES.get(word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)} - {
        None
    }
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=1024)  # it is asked for each row of a table
def plain_split(name: str) -> Split | None:
    """The split of a name that speaks of nothing else: val_images or test_set, but not test_tube."""
    found = re.fullmatch(PLAIN_SPLIT, name.lower())
    return SPLIT_NAMES[found[1]] if found else None


def class_name(text: str) -> str:
    # macOS spells accents in folder names with combining marks, and tables do not.
    return unicodedata.normalize("NFC", text.strip())


def some_of(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (", ..." if len(names) > shown else "")


def printable(file_name: str) -> str:
    """A file's name as valid text, which it need not be."""
    return file_name if file_name.isascii() else os.fsencode(file_name).decode(errors="backslashreplace")


def unprintable(text: str) -> str:
    """The file name that `printable` made `text` from."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), text)


def find_folder(source: Path, marker: str, *usual_names: str) -> Path | None:
    """The folder that holds `marker`: `source`, or the subfolder that the data set's archive unpacks to."""
    return next((source / name for name in ("", *usual_names) if (source / name / marker).exists()), None)


def require(path: Path) -> Path:
    if not path.exists():
        raise WinnowError(f"{path} is missing. It comes with the data set: put it there.")
    return path


def read_lines(path: Path) -> list[str]:
    try:
        lines = require(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error
    return [line.strip() for line in lines if line.strip()]


def read_pairs(path: Path, *, header: bool = False) -> dict[str, str]:
    """The first word of each line, mapped to the rest of it."""
    try:
        return dict(line.split(maxsplit=1) for line in read_lines(path)[header:])
    except ValueError as error:
        raise damaged(path, "each line should hold two fields") from error


def numbered(classes: Sequence[str], first: int) -> dict[str, str]:
    return {str(number): name for number, name in enumerate(classes, first)}


def look_up(values: Mapping[str, str], key: object, path: Path) -> str:
    """`values[key]`, where `values` was read from `path`."""
    if (value := values.get(str(key))) is None:
        raise damaged(path, f"it has no entry for {key}")
    return value


def damaged(path: Path, detail: str) -> WinnowError:
    return WinnowError(f"{path} is not as published: {detail}. Download it again.")


def image_entries(source: Path, folder: Path) -> Callable[[str, str, Split], Entry]:
    """A maker of entries for images named relative to `folder`, with keys relative to `source`."""
    relative = os.path.relpath(require(folder), source)
    prefix = "" if relative == "." else f"{relative}/"
    return lambda name, label, split: Entry(prefix + name, label, split, f"{source}/{prefix}{name}")
