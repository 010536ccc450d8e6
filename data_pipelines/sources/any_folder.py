"""A folder that is no known data set. Its labels are its subfolders' names, or in its label files.

Where only one of the two is there, that is read. Where both are, they must agree. Otherwise the user decides.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import pyarrow as pa

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.sources import folders, table
from winnow.data_pipelines.sources.base import (
    NO_SPOOL,
    Entry,
    Hints,
    Source,
    Spool,
    named_split,
    plain_split,
    printable,
    some_of,
)
from winnow.data_pipelines.sources.columns import Header
from winnow.data_pipelines.sources.doubts import doubt_about
from winnow.data_pipelines.sources.label_files import LabelFiles
from winnow.data_pipelines.sources.locating import Finder, exact_path

_INSIST = "If the folders are the classes, add --labels-from folders."
_TEXT_SEARCHED = 1 << 20


def read(root: Path, hints: Hints) -> Source:
    if hints.labels_from == "folders" or hints.as_released:
        return folders.read(root)
    classes = folders.class_folders(root)
    doubt = doubt_about(classes)
    wants_files = hints.labels_from == "files" or (
        hints.role == "train" and bool(hints.label or hints.images)
    )
    has_classes = len(classes) > 1 and doubt is None and not wants_files
    found = LabelFiles(root, hints, has_classes)
    is_wrapped = len(classes) == 1 and classes[0].parent == root and _is_wrapper(classes[0], hints, found)
    if is_wrapped and not any(each.folder == root and each.file for each in found.tables):
        return _inside(classes[0], hints)
    by_folder = replace(folders.read(root), is_inferred=True)
    if found.tables:
        source = _joined(root, by_folder, found, hints) if has_classes else _from_tables(root, found, hints)
    else:
        _refuse_unread(found, classes if has_classes else [])
        if wants_files or (hints.role == "train" and hints.truth):
            raise WinnowError(
                f"{root} holds no table of its images' labels. Give the table itself as the source."
            )
        if doubt:
            raise WinnowError(f"{root}: {doubt} {_INSIST}")
        source = by_folder
    for each in found.split_lists:
        _refuse_unused_splits(root, each, source, hints)
    source.guesses.update(f"Not read: {file}" for file in found.unread)
    return _with_groups(root, source, found.group_lists, hints) if found.group_lists else source


def _with_groups(root: Path, source: Source, tables: list[table.Table], hints: Hints) -> Source:
    """Such a table is read as if its groups were labels."""
    as_labels = table.read(str(root), tables, root, Hints(hints.group, split=""))

    def entries(spool: Spool) -> Iterator[Entry]:
        groups = {row.file: row.label for row in as_labels.entries(NO_SPOOL) if not row.problem}
        first = spool.keep_columns(pa.table({hints.group: pa.array(groups.values(), pa.string())}))
        records = {file: record for record, file in enumerate(groups, first)}
        for entry in source.entries(spool):
            yield entry._replace(record=records.get(entry.file, entry.record))

    return replace(source, entries=entries)


def _is_wrapper(folder: Path, hints: Hints, found: LabelFiles) -> bool:
    """Whether a lone subfolder holds the data set. In a test source it may as well be the only class."""
    if folders.is_split(folder):
        return True
    could_be_class = hints.role != "train" and folder.name != folder.parent.name
    return not (could_be_class or found.tables or found.unread or folders.holds_images(folder))


def _inside(top: Path, hints: Hints) -> Source:
    """The data set in an archive's own top folder, with keys that start outside it, as the user sees them."""
    source, name = read(top, hints), printable(top.name)

    def entries(spool: Spool) -> Iterator[Entry]:
        for file in filter(has_image_suffix, folders.children(top.parent)[0]):
            yield Entry(printable(Path(file).name), problem=f"not in {name}/")
        for entry in source.entries(spool):
            is_path = not entry.file or printable(entry.file).endswith(f"/{name}/{entry.key}")
            yield entry._replace(key=f"{name}/{entry.key}") if is_path else entry

    return replace(source, entries=entries)


def _refuse_unread(found: LabelFiles, classes: list[Path]) -> None:
    """Beside class folders, a file is harmless if it names no image, and lists them or claims nothing."""
    for file, reason in found.unread.items():
        with file.open("rb") as stream:
            text = stream.read(_TEXT_SEARCHED).replace(b"\0", b"").decode(errors="replace")
        names_images = any(map(has_image_suffix, re.findall(r"\w\.\w+", text)))
        lists_classes = all(folder.name in text for folder in classes)
        if (
            not classes
            or names_images
            or ((found.is_named_for_labels(file) or file.suffix == ".xml") and not lists_classes)
        ):
            raise WinnowError(
                f"{file} seems to hold labels, but was not read. {reason.rstrip('.')}. "
                f"Give a table of paths and labels as the source. {_INSIST if classes else ''}".strip()
            )


def _refuse_unused_splits(root: Path, each: table.Table, source: Source, hints: Hints) -> None:
    """A table with no labels may still hold images out that would be trained on."""
    header = Header(each.sheet)
    if (path := header.path()) is None or hints.split == "":
        return
    column = next(filter(header.looks_like_splits, header.others({path})), None)
    paths = each.sheet.text(path).to_pylist()
    splits = (
        repeat(each.sheet.split or "train") if column is None else header.splits(column, [False] * len(paths))
    )
    rows = [
        Entry("", split=split or "test", file=exact_path(cell, lambda _: False))
        for cell, split in zip(paths, splits, strict=False)
        if cell and split != "train"
    ]
    held_out = (
        {file for _, file in Finder(root, hints).locate(each.sheet.name, rows, each.folder)} if rows else ()
    )
    for entry in source.entries(NO_SPOOL) if held_out else ():
        if entry.file in held_out and entry.split in (None, "train"):
            raise header.error(
                f"it holds {entry.key} out of training, but has no labels, so it was not read",
                "Give it a `label` column. To train on every image, add --labels-from folders.",
            )


def _from_tables(root: Path, found: LabelFiles, hints: Hints) -> Source:
    # A table that cannot be read would leave a split, or a part of one, out.
    suffixes = {each.file.suffix for each in found.tables if each.file}
    for file, reason in found.broken.items():
        if file.suffix in suffixes and named_split(str(file.relative_to(root))):
            raise WinnowError(reason)
    tables = found.without_descriptions()
    source = table.read(str(root), _with_splits(root, tables), root, hints)
    names = some_of(list(dict.fromkeys(each.sheet.name.removeprefix(f"{root}/") for each in tables)))
    source.guesses.add(f"The labels of {root} are taken from {names}.")

    def entries(spool: Spool) -> Iterator[Entry]:
        listed = set()
        for entry in source.entries(spool):
            listed.add(entry.file)
            yield entry
        for key, file in folders.walk(root):
            if file not in listed and has_image_suffix(file):
                yield Entry(key, problem=f"has no label in {names}")

    return replace(source, entries=entries)


def _with_splits(root: Path, tables: list[table.Table]) -> list[table.Table]:
    """Tables are parts of one data set only if their names say how they fit together."""
    by_split = defaultdict(list)
    for each in tables:
        by_split[each.sheet.split].append(each)
    variants = [each for each in by_split.get("train", []) if each.sheet.images]
    rivals = {each.folder: each for each in variants} if len({each.folder for each in variants}) > 1 else {}
    # Parts have names that differ only in their numbers. Another file may be a holdout, or predictions.
    kinds = {
        "" if each.sheet.images or not each.file else re.sub(r"\d+", "", each.file.stem.lower()): each
        for each in by_split.get(None, [])
    }
    unclear = [
        *by_split.get("train", [])[:1],
        *sorted(kinds.values(), key=lambda each: -len(each.sheet.rows)),
    ]
    if rivals or len(unclear) > 1:
        first, second, *_ = rivals.values() or unclear
        remedy = "Give" if rivals else "Put train, val or test in the name of each, or give"
        raise WinnowError(
            f"{root}: it is not clear how {first.sheet.name} and {second.sheet.name} belong together. "
            f"{remedy} one as the source, such as {first.folder if rivals else first.file}"
        )
    # Those of a single split are whatever the user gave them as.
    return (
        tables
        if len(by_split) > 1
        else [each._replace(sheet=replace(each.sheet, split=None)) for each in tables]
    )


def _joined(root: Path, by_folder: Source, found: LabelFiles, hints: Hints) -> Source:
    """The class folders, with what agreeing tables add: splits, other columns and loose images."""
    classes = {entry.file: entry.label for entry in by_folder.entries(NO_SPOOL) if entry.file}
    if hints.split is None and any(
        entry.split not in (None, "train") for entry in by_folder.entries(NO_SPOOL) if entry.file
    ):
        hints = replace(hints, split="")  # the folders have settled that
    is_split = folders.is_split(root)
    try:
        sources = [_agreeing(root, each, classes, found, hints) for each in found.tables]
    except WinnowError as error:
        raise WinnowError(f"{error} {_INSIST}") from error

    def entries(spool: Spool) -> Iterator[Entry]:
        rows = {row.file: row for source in sources for row in source.entries(spool) if not row.problem}
        folder_of = {row.label: classes[file] for file, row in rows.items() if file in classes}
        for entry in by_folder.entries(spool):
            row = rows.get(entry.file or f"{root}/{entry.key}")
            if row is None:
                yield entry
            elif entry.problem:
                # Beside train/, a loose image joins only the split that its table or its folder names.
                split = row.split or (plain_split(entry.key.partition("/")[0]) if is_split else None)
                is_placed = split or not is_split
                yield (
                    row._replace(label=folder_of.get(row.label, row.label), split=split)
                    if is_placed
                    else entry
                )
            else:
                is_held_out = entry.split in (None, "train") and row.split not in (None, "train")
                yield entry._replace(
                    split=row.split if is_held_out else entry.split, truth=row.truth, record=row.record
                )

    return replace(by_folder, entries=entries)


def _agreeing(
    root: Path, each: table.Table, classes: dict[str, str], found: LabelFiles, hints: Hints
) -> Source:
    """The table, by a label column that divides the images as the folders do."""
    seen = "holds images of its own"
    columns = [] if each.sheet.images else found.label_columns(each.sheet)
    for column in columns:
        source = table.read(str(root), [each], root, replace(hints, label=column))
        rows = [row for row in source.entries(NO_SPOOL) if row.label and row.file in classes]
        if not rows and len(columns) > 1:  # it labels other images, so the folders cannot tell which column
            raise Header(each.sheet).error("it is not clear which column is the label", "Name it `label`.")
        if (odd := _first_disagreement(rows, classes)) is None:
            return source
        seen = f"labels {odd.key} as '{odd.label}'"
    how = (
        f"give {each.file} as the source"
        if each.file and len(found.tables) == 1
        else "add --labels-from files"
    )
    raise Header(each.sheet).error(
        f"it {seen}, which does not fit the folders {some_of(sorted(set(classes.values())))}",
        f"To use its labels, {how}.",
    )


def _first_disagreement(rows: list[Entry], classes: dict[str, str]) -> Entry | None:
    """A table may call the classes by other names, such as numbers, but not by each other's."""
    names = set(classes.values())
    if odd := next((row for row in rows if row.label in names and row.label != classes[row.file]), None):
        return odd
    label_of: dict[str, str] = {}
    folder_of: dict[str, str] = {}
    for row in rows:
        folder = classes[row.file]
        if (label_of.setdefault(folder, row.label), folder_of.setdefault(row.label, folder)) != (
            row.label,
            folder,
        ):
            return row
    return None
