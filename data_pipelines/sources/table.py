"""Tables of images and labels, in whatever file or library they came."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.index import TRUTH_UNKNOWN
from winnow.data_pipelines.sources.base import (
    SPLIT_NAMES,
    Entry,
    Hints,
    Source,
    Spool,
    class_name,
    plain_split,
    printable,
)
from winnow.data_pipelines.sources.columns import Header, Roles
from winnow.data_pipelines.sources.locating import Finder, joined
from winnow.data_pipelines.sources.locating import exact_path as exact_path
from winnow.data_pipelines.sources.sheet import PATH_NAMES, Sheet, plain_name
from winnow.data_pipelines.sources.table_files import SUFFIXES as SUFFIXES
from winnow.data_pipelines.sources.table_files import read_sheets
from winnow.data_pipelines.storage import Location, exists, locate


class Table(NamedTuple):
    sheet: Sheet
    folder: Path  # that its paths start from
    file: Path | None = None


def read_file(path: Path, hints: Hints) -> Source:
    tables = [Table(sheet, path.parent, path) for sheet in read_sheets(UPath(path))]
    return read(str(path), tables, path.parent, hints)


def read(name: str, tables: Sequence[Table], root: Path, hints: Hints) -> Source:
    """The rows of all the tables, each image once. Keys are relative to `root`."""
    headers = [Header(table.sheet) for table in tables]
    roles = [header.roles(hints) for header in headers]
    guesses = {
        _guess(header, each, hints) for header, each in zip(headers, roles, strict=True) if each.is_guess
    }
    is_embedded = [bool(table.sheet.images) and not hints.as_released for table in tables]

    def entries(spool: Spool) -> Iterator[Entry]:
        finder, seen = Finder(root, hints), _Seen()
        for table, header, columns, embedded in zip(tables, headers, roles, is_embedded, strict=True):
            base = finder.base(table.folder)
            rows = _rows(header, columns, partial(_is_there, base))
            first_record = spool.keep_columns(_other_columns(header, columns, rows))
            if first_record:
                rows = [row._replace(record=first_record + row.record) for row in rows]
            if embedded:
                yield from map(_checked, _embedded(table, rows, base, spool, seen))
                continue
            rows = [
                row._replace(key=row.key or key, file=file) if row.file else row
                for row, (key, file) in zip(
                    rows, finder.locate(table.sheet.name, rows, table.folder), strict=True
                )
            ]
            _require_some_image(header, columns, rows)
            if not hints.as_released and hints.split is None:
                rows = _split_by_folder(rows)
            for row in map(_checked, rows):
                if not row.key or seen.is_new(
                    table.sheet.name, row, has_own_key=columns.key not in (None, columns.path)
                ):
                    yield row

    files = [str(table.file) for table in tables if table.file]
    order = tables[0].sheet.class_names.get(headers[0].names[roles[0].label[0]], ())
    return Source(
        name,
        entries,
        archives=files if all(is_embedded) else (),
        guesses=guesses,
        order=list(map(class_name, order)),
    )


def read_labels(
    location: Location, is_key: Callable[[str], bool] = lambda _: False, *, may_guess: bool = True
) -> dict[str, str | None]:
    """Each key's class name, or None where the label is blank. A cell that `is_key` is not tidied.

    Without `may_guess`, the label's column must be named like one.
    """
    path = locate(location)
    if not exists(path) or path.is_dir():
        raise WinnowError(f"{location} is not a file. Give a table of keys and labels, such as a CSV file.")
    labels: dict[str, str | None] = {}
    seen = _Seen()
    for sheet in read_sheets(path):
        header = Header(sheet)
        if not may_guess and not header.usual_labels(header.others(set())):
            raise header.error("no column is named `label`", "Give a table of `key` and `label`.")
        for row in _rows(header, header.roles(Hints(split="")), is_key):
            row = row._replace(key=row.key or printable(row.file))
            if row.key and seen.is_new_key(sheet.name, row):
                labels[row.key] = row.label or None
    return labels


def _is_there(base: Path, path: str) -> bool:
    return os.path.lexists(joined(base, path))


def _guess(header: Header, roles: Roles, hints: Hints) -> str:
    name = header.names[roles.label[0]]
    if hints.role == "train" and header.holds_ids(roles.label[0]):
        raise header.error(
            f"'{name}' was taken for the label, but nearly all its values differ",
            "Add a `label` column, or insist with --label-column.",
        )
    return f"The labels of {header.sheet.name} are taken from its column '{name}'."


def _rows(header: Header, roles: Roles, is_there: Callable[[str], bool]) -> list[Entry]:
    """With `file` as the table gives it, and `key` only if that has a column of its own."""
    sheet = header.sheet

    def texts(column: int | None) -> Iterable[str]:
        return repeat("", len(sheet.rows)) if column is None else sheet.text(column).to_pylist()

    paths = [exact_path(cell, is_there) for cell in texts(roles.path)]
    # Beside a path, a key is one that Winnow exported, and must come back exactly.
    keys = texts(None if roles.key == roles.path else roles.key)
    splits = header.splits(roles.split, [path or sheet.images for path in paths])
    truths = texts(None) if roles.truth is None else header.labels([roles.truth])
    cells = zip(keys, header.labels(roles.label), splits, paths, truths, sheet.rows, strict=True)
    return [
        Entry(key, label, split, path, truth=truth or TRUTH_UNKNOWN, row=row, record=record)
        for record, (key, label, split, path, truth, row) in enumerate(cells)
    ]


def _other_columns(header: Header, roles: Roles, rows: list[Entry]) -> pa.Table:
    """Ids are among them: the key is the file's path, so only the id leads back to the table."""
    has_ids = not any(has_image_suffix(row.file) for row in rows)
    used = roles.used() - ({roles.path} - {roles.key} if has_ids else set())
    by_name = {header.names[at]: at for at in reversed(header.others(used))}
    return header.sheet.cells.select(sorted(by_name.values())).replace_schema_metadata()


def _require_some_image(header: Header, roles: Roles, rows: list[Entry]) -> None:
    """If the path column was itself a guess, the fault may lie there."""
    name = "" if roles.path is None else header.names[roles.path]
    if (
        rows
        and plain_name(name) not in ("", *PATH_NAMES)
        and not any(os.path.lexists(row.file) for row in rows)
    ):
        raise header.error(
            f"no image was found for its column '{name}', such as {rows[0].key}",
            "Say where the images are with --images DIR, or name the column that has their names `path`.",
        )


def _checked(row: Entry) -> Entry:
    if row.label and row.file:
        return row
    return row._replace(problem=f"no {'path' if row.label else 'label'}: row {row.row}")


def _embedded(table: Table, rows: list[Entry], base: Path, spool: Spool, seen: "_Seen") -> Iterator[Entry]:
    assert table.sheet.images
    for row, (image, name) in zip(rows, table.sheet.images(), strict=True):
        # Names are optional, and often recur from one class or split to the next.
        number = str(row.row - 1)
        key = printable(row.key or row.file or name or number)
        part = table.file.stem if table.file else row.split or "row"
        row = row._replace(
            key=seen.unused([key, f"{part}/{key}", f"{part}/{number}/{key}", f"{row.record}/{key}"])
        )
        if isinstance(image, bytes):
            file, offset, size = spool.keep(image)
            yield row._replace(file=file, offset=offset, size=size)
        else:
            yield row._replace(file=joined(base, image) if image else "")


def _split_by_folder(rows: list[Entry]) -> list[Entry]:
    """A table without splits takes them from its images' folders, if all lie in train/, test/ and so on."""
    splits = []
    for row in rows:
        folders = posixpath.dirname(row.key).lower().split("/")
        folders = [name for name in folders if name != row.label.lower()]
        named = [SPLIT_NAMES[name] for name in folders if name in SPLIT_NAMES] or [
            split for split in map(plain_split, folders) if split
        ]
        if row.split or (row.file and not named):
            return rows
        splits.append(named[-1] if named else "train")
    if "train" not in splits or len(set(splits)) < 2:
        return rows
    return [row._replace(split=split) for row, split in zip(rows, splits, strict=True)]


class _Seen:
    """A row may recur, under any spelling of its path, so long as it says the same."""

    def __init__(self) -> None:
        self._by_key: dict[str, tuple[str, Entry]] = {}
        self._by_file: dict[str, tuple[str, Entry]] = {}
        self._taken: set[str] = set()

    def unused(self, keys: Sequence[str]) -> str:
        key = next((key for key in keys if key not in self._taken), keys[-1])
        self._taken.add(key)
        return key

    def is_new(self, table: str, row: Entry, has_own_key: bool) -> bool:
        if not self.is_new_key(table, row):
            return False
        if row.problem:
            return True
        first = self._by_file.setdefault(os.path.normpath(row.file).lstrip("/"), (table, row))
        self._require_agreement(first, table, row)
        return first[1] is row or has_own_key

    def is_new_key(self, table: str, row: Entry) -> bool:
        first = self._by_key.setdefault(row.key, (table, row))
        if first[1].file != row.file:
            raise WinnowError(
                f"{table}: the key '{row.key}' names {printable(first[1].file)} in {_place(first, table)} "
                f"and {printable(row.file)} in row {row.row}. "
                "Give each image its own key, or rename the `key` column."
            )
        self._require_agreement(first, table, row)
        return first[1] is row

    @staticmethod
    def _require_agreement(first: tuple[str, Entry], table: str, row: Entry) -> None:
        for before, now in ((first[1].label, row.label), (first[1].split or "train", row.split or "train")):
            if before != now:
                remedy = "Keep one of them." if first[0] == table else "Give one of the tables as the source."
                raise WinnowError(
                    f"{table}: {row.key} is '{before}' in {_place(first, table)} "
                    f"and '{now}' in row {row.row}. {remedy}"
                )


def _place(first: tuple[str, Entry], table: str) -> str:
    return f"row {first[1].row}" + ("" if first[0] == table else f" of {first[0]}")
