"""A CSV, TSV or Parquet table of image paths and labels."""

import csv
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import TRUTH_UNKNOWN, Split
from winnow.data_pipelines.sources.base import (
    SPLIT_NAMES,
    Columns,
    Entry,
    Source,
    class_name,
    printable,
    unprintable,
)
from winnow.data_pipelines.storage import Location, exists, locate, read_file
from winnow.data_pipelines.tables import read_parquet, unescape_cell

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
# A guessed column is taken for ids if it has this many values, and more than this share of them differ.
_MIN_IDS, _ID_SHARE = 8, 0.9

Rows = Iterator[tuple[int, Sequence[str]]]


def read(table: Path, columns: Columns) -> Source:
    folder = str(table.parent)
    guesses: set[str] = set()

    def absolute(path: str) -> str:
        return path if path.startswith("/") else f"{folder}/{path}"

    def entries() -> Iterator[Entry]:
        header, rows = _open(UPath(table))
        first_uses: dict[str, Entry] = {}
        labels: list[str] = []
        for entry in _entries(header, rows, columns, lambda path: os.path.lexists(absolute(path))):
            if not entry.label or not entry.file:
                missing = "path" if entry.label else "label"
                yield entry._replace(problem=f"no {missing}: row {entry.row}")
                continue
            file = absolute(entry.file)
            first = first_uses.setdefault(os.path.normpath(file).lstrip("/"), entry)
            if first is not entry:
                _require_agreement(header.table, printable(entry.file), first, entry)
                if entry.key == printable(entry.file):
                    continue  # only another spelling; a key of its own is kept
            labels.append(entry.label)
            yield entry._replace(file=file)
        if header.guessed:
            guesses.add(f"The labels of {table} are taken from its column '{header.guessed}'.")
            if columns.required and len(labels) >= _MIN_IDS and len(set(labels)) > _ID_SHARE * len(labels):
                raise header.error(
                    f"'{header.guessed}' was taken for the label, but nearly all its values differ",
                    "Add a `label` column, or insist with `winnow pack --label-column`.",
                )

    return Source(str(table), lambda _: entries(), guesses=guesses)


def read_labels(location: Location, is_key: Callable[[str], bool] = lambda _: False) -> dict[str, str | None]:
    """Each key's class name, or None where the label is blank. A cell that `is_key` is not tidied."""
    table = locate(location)
    if not exists(table) or table.is_dir():
        raise WinnowError(f"{location} is not a file. Give a CSV, TSV or Parquet table of keys and labels.")
    entries = _entries(*_open(table), Columns(), is_key)
    return {entry.key: entry.label or None for entry in entries if entry.key}


def exact_path(cell: str, is_there: Callable[[str], bool]) -> str:
    """The cell as it is, if that names something. Otherwise without spaces and Windows' backslashes."""
    tidy = cell.strip().replace("\\", "/").removeprefix("./")
    exact = cell.removeprefix("./")
    if exact == tidy or not tidy:
        return tidy
    return next(filter(is_there, (exact, unprintable(exact))), tidy)


def plain_name(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\s_-]", "", name).casefold()


def _open(table: UPath) -> tuple["_Header", Rows]:
    rows = _parquet_rows(table) if table.suffix.lower() in PARQUET_SUFFIXES else _text_rows(table)
    return _Header(table, next(rows)[1]), rows


def _entries(
    header: "_Header", rows: Rows, columns: Columns, is_there: Callable[[str], bool]
) -> Iterator[Entry]:
    """The rows, each key once, with `file` as the table gives it."""
    table = header.table
    path_at, key_at, split_at = header.path(), header.find("key"), header.find("split")
    truth_at = header.chosen(columns.truth, columns.required)
    label_at = header.chosen(columns.label, columns.required)
    if label_at is None:
        label_at = header.label(
            besides={path_at, key_at, split_at}, truth_at=truth_at, is_main=columns.required
        )

    seen: dict[str, Entry] = {}
    for row, cells in rows:
        path = exact_path(cells[path_at], is_there)
        # Beside a path, a key is one that Winnow exported, and must come back exactly.
        key = ("" if key_at is None or key_at == path_at else cells[key_at]) or printable(path)
        label = sys.intern(class_name(cells[label_at]))
        split = None if split_at is None or not key else _split(table, row, cells[split_at])
        truth = "" if truth_at is None else class_name(cells[truth_at])
        entry = Entry(key, label, split, path, truth=truth or TRUTH_UNKNOWN, row=row)
        if not key or (first := seen.setdefault(key, entry)) is entry:
            yield entry
        elif first.file != path:
            raise WinnowError(
                f"{table}: the key '{key}' names {printable(first.file)} in row {first.row} and "
                f"{printable(path)} in row {row}. Give each image its own key, or rename the `key` column."
            )
        else:
            _require_agreement(table, key, first, entry)


def _require_agreement(table: UPath, image: str, first: Entry, again: Entry) -> None:
    for before, now in ((first.label, again.label), (first.split, again.split)):
        if before != now:
            raise WinnowError(
                f"{table}: {image} is '{before}' in row {first.row} and '{now}' in row {again.row}. "
                "Keep one of them."
            )


def _split(table: UPath, row: int, cell: str) -> Split:
    if (split := SPLIT_NAMES.get(cell.strip().lower())) is None:
        raise WinnowError(
            f"{table}, row {row}: the split is '{cell}'. Write train, val, test or trusted, "
            "or rename the `split` column."
        )
    return split


class _Header:
    def __init__(self, table: UPath, names: Sequence[str]) -> None:
        self.table = table
        self.guessed = ""  # the label column, if nothing but being left over speaks for it
        self._names = [name.strip() for name in names]
        self._plain = [plain_name(name) for name in names]

    def find(self, name: str) -> int | None:
        places = [place for place, plain in enumerate(self._plain) if plain == plain_name(name)]
        if len(places) > 1:
            raise self.error(f"several columns are named '{name}'", "Rename all but one.")
        return places[0] if places else None

    def chosen(self, name: str | None, required: bool) -> int | None:
        place = None if name is None else self.find(name)
        if name is not None and place is None and required:
            raise self.error(f"there is no column '{name}'", "Name one of those.")
        return place

    def path(self) -> int:
        for name in _PATH_NAMES:
            if (place := self.find(name)) is not None:
                return place
        raise self.error("no column holds the images' paths", "Name that column `path`.")

    def label(self, besides: set[int | None], truth_at: int | None, is_main: bool) -> int:
        others = [at for at, name in enumerate(self._plain) if name and at not in besides and at != truth_at]
        usual = [at for at in others if self._plain[at] in LABEL_NAMES]
        if not is_main and not usual and truth_at is not None:
            return truth_at
        if len(candidates := usual or others) != 1:
            raise self.error(
                "it is not clear which column is the label" if candidates else "there is no label column",
                "For a run's corrected labels, use the table that `winnow export` writes."
                if "suggestedlabel" in self._plain
                else "Name it `label` and rename any rival, or choose it with `winnow pack --label-column`.",
            )
        self.guessed = "" if usual else self._names[candidates[0]]
        return candidates[0]

    def error(self, cause: str, remedy: str) -> WinnowError:
        return WinnowError(f"{self.table}: {cause}. The columns are {', '.join(self._names)}. {remedy}")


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
