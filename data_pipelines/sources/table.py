"""A CSV, TSV or Parquet table of image paths and labels."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from data_pipelines.errors import WinnowError
from data_pipelines.index import TRUTH_UNKNOWN, Split
from data_pipelines.sources.base import SPLIT_NAMES, Columns, Entry, Source, class_name
from data_pipelines.storage import Location, exists, locate, read_file
from data_pipelines.tables import read_parquet, unescape_cell

PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES)
LABEL_NAMES = ("label", "labels", "class", "classname", "cls", "category", "target")

# Best first, spelled as `plain_name` leaves them.
_PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file"),
    *("imagefile", "imagename", "image", "img", "key"),
)
_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 20

Rows = Iterator[tuple[int, Sequence[str]]]


def read(table: Path, columns: Columns) -> Source:
    folder = str(table.parent)

    def entries() -> Iterator[Entry]:
        for entry in _entries(UPath(table), columns):
            if not entry.label or not entry.file:
                missing = "path" if entry.label else "label"
                yield entry._replace(problem=f"no {missing}: row {entry.row}")
            else:
                yield entry if entry.file.startswith("/") else entry._replace(file=f"{folder}/{entry.file}")

    return Source(str(table), lambda _: entries())


def read_labels(location: Location, label_column: str | None = None) -> dict[str, str | None]:
    """Each key's class name, or None where the label is blank."""
    table = locate(location)
    if not exists(table) or table.is_dir():
        raise WinnowError(f"{location} is not a file. Give a CSV, TSV or Parquet table of keys and labels.")
    return {entry.key: entry.label or None for entry in _entries(table, Columns(label_column)) if entry.key}


def plain_name(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\s_-]", "", name).casefold()


def _entries(table: UPath, columns: Columns) -> Iterator[Entry]:
    """The rows, each key once, with `file` as the table gives it."""
    rows = _parquet_rows(table) if table.suffix.lower() in PARQUET_SUFFIXES else _text_rows(table)
    header = _Header(table, next(rows)[1])
    path_at, key_at, split_at = header.path(), header.find("key"), header.find("split")
    truth_at = header.chosen(columns.truth, columns.required)
    label_at = header.chosen(columns.label, columns.required)
    if label_at is None:
        label_at = header.label(
            besides={path_at, key_at, split_at}, truth_at=truth_at, is_main=columns.required
        )

    seen: dict[str, tuple[int, str, Split | None]] = {}
    for row, cells in rows:
        path = _normal_path(cells[path_at])
        # Beside a path, a key is one that Winnow exported, and must come back exactly.
        key = path if key_at is None or key_at == path_at else cells[key_at] or path
        label = sys.intern(class_name(cells[label_at]))
        split = None if split_at is None or not key else _split(table, row, cells[split_at])
        first_row, first_label, first_split = seen.setdefault(key, (row, label, split))
        if key and first_row != row:
            if (first_label, first_split) == (label, split):
                continue
            before, now = (first_split, split) if first_label == label else (first_label, label)
            raise WinnowError(
                f"{table}: {key} is '{before}' in row {first_row} and '{now}' in row {row}. Keep one of them."
            )
        truth = "" if truth_at is None else class_name(cells[truth_at])
        yield Entry(key, label, split, path, truth=truth or TRUTH_UNKNOWN, row=row)


def _normal_path(cell: str) -> str:
    return cell.strip().replace("\\", "/").removeprefix("./")


def _split(table: UPath, row: int, cell: str) -> Split:
    if (split := SPLIT_NAMES.get(cell.strip().lower())) is None:
        raise WinnowError(
            f"{table}, row {row}: the split is '{cell}'. Write train, val, test or trusted, "
            "or rename the `split` column."
        )
    return split


class _Header:
    def __init__(self, table: UPath, names: Sequence[str]) -> None:
        self._table = table
        self._names = [name.strip() for name in names]
        self._plain = [plain_name(name) for name in names]

    def find(self, name: str) -> int | None:
        places = [place for place, plain in enumerate(self._plain) if plain == plain_name(name)]
        if len(places) > 1:
            raise self._error(f"several columns are named '{name}'", "Rename all but one.")
        return places[0] if places else None

    def chosen(self, name: str | None, required: bool) -> int | None:
        place = None if name is None else self.find(name)
        if name is not None and place is None and required:
            raise self._error(f"there is no column '{name}'", "Name one of those.")
        return place

    def path(self) -> int:
        for name in _PATH_NAMES:
            if (place := self.find(name)) is not None:
                return place
        raise self._error("no column holds the images' paths", "Name that column `path`.")

    def label(self, besides: set[int | None], truth_at: int | None, is_main: bool) -> int:
        others = [at for at, name in enumerate(self._plain) if name and at not in besides and at != truth_at]
        usual = [at for at in others if self._plain[at] in LABEL_NAMES]
        if not is_main and not usual and truth_at is not None:
            return truth_at
        if len(candidates := usual or others) != 1:
            raise self._error(
                "it is not clear which column is the label" if candidates else "there is no label column",
                "Name it `label` and rename any rival, or choose it with --label-column.",
            )
        return candidates[0]

    def _error(self, cause: str, remedy: str) -> WinnowError:
        return WinnowError(f"{self._table}: {cause}. The columns are {', '.join(self._names)}. {remedy}")


def _parquet_rows(table: UPath) -> Rows:
    """The header, then the rows, as text."""
    try:
        content = read_parquet(table)
        # Lists and embedded images have no spelling as text; pandas adds its own index column.
        names = [
            field.name
            for field in content.schema
            if not (
                pa.types.is_nested(field.type) or "binary" in str(field.type) or field.name.startswith("__")
            )
        ]
        yield 0, names
        row = 1
        for batch in content.select(names).to_batches(max_chunksize=65536):
            texts = [
                pc.if_else(column.is_null(nan_is_null=True), "", column.cast(pa.string())).to_pylist()
                for column in batch.columns
            ]
            yield from enumerate(zip(*texts, strict=True), row)
            row += len(batch)
    except pa.ArrowException as error:
        raise WinnowError(f"{table} cannot be read as Parquet: {error}") from error


def _text_rows(table: UPath) -> Rows:
    """The header, then the rows that are not blank, numbered by line and as wide as the header."""
    text = io.TextIOWrapper(io.BytesIO(read_file(table)), encoding="utf-8-sig", newline="")
    try:
        title_lines, separator = _find_header(table, list(islice(text, _MAX_TITLE_LINES)))
        text.seek(0)
        reader = csv.reader(islice(text, title_lines, None), delimiter=separator, skipinitialspace=True)
        header = next(reader)
        line = title_lines + reader.line_num
        yield line, header
        for cells in reader:
            row, line = line + 1, title_lines + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise WinnowError(
                    f"{table}, row {row}: {len(cells)} cells under {len(header)} column names. "
                    f"Put double quotes around cells that hold {separator!r}."
                )
            if line > row and (cells[-1].endswith(("\n", "\r")) or line - row > _MAX_TITLE_LINES):
                raise WinnowError(f"{table}, row {row}: a double quote is never closed. Close or remove it.")
            if cells != header and any(map(str.strip, cells)):
                yield row, [*map(unescape_cell, cells), *[""] * (len(header) - len(cells))]
    except UnicodeDecodeError as error:
        raise WinnowError(f"{table} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise WinnowError(f"{table} cannot be read as CSV: {error}. Check its quotes.") from error


def _find_header(table: UPath, lines: list[str]) -> tuple[int, str]:
    """How many lines lie above the header, and the separator: the one that sets a path column apart."""
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            names = {
                plain_name(cell)
                for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            } - {""}
            if len(names) > 1 and not names.isdisjoint(_PATH_NAMES):
                return number, separator
    raise WinnowError(
        f"{table} has no header that names the images' paths and their labels. "
        "Its first row should be like: path,label"
    )
