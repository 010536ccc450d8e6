"""Everything that a pack was given, as one checked table in the order it will be stored."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import SPLITS, TRUTH_NO_CLASS, Split
from winnow.data_pipelines.sources.base import WHOLE_FILE, Entry, Source, Spool, printable
from winnow.data_pipelines.sources.detect import EXPECTED

Sources = dict[Split, Source]  # "train" is the main source, which may bring the other splits too

_SHUFFLE_SEED = 0
_BATCH_ROWS = 8192
_SCHEMA = pa.schema(
    [
        ("key", pa.large_string()),
        ("split", pa.int8()),  # a position in SPLITS
        ("label", pa.int32()),
        ("truth", pa.int32()),
        ("file", pa.large_binary()),  # file names need not be valid text
        ("offset", pa.int64()),
        ("size", pa.int64()),
        ("in_place", pa.bool_()),
    ]
)


@dataclass(frozen=True)
class Listing:
    rows: pa.Table
    classes: list[str]
    root: str | None
    rejected: list[tuple[str, str]]


def chosen_entries(sources: Sources, role: Split, spool: Spool) -> Iterator[Entry]:
    """What one source contributes. A split that is given by itself replaces the main source's."""
    for entry in sources[role].entries(spool):
        split = entry.split or role
        if role == (split if split in sources else "train"):
            yield entry if entry.split else entry._replace(split=split)


def regular_file_status(file: str) -> os.stat_result | str:
    """The file's status, or the reason why it cannot be read."""
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path for each of a million files costs seconds)
    except (FileNotFoundError, ValueError):
        return f"file not found: {file}"
    except OSError as error:
        return f"{error.strerror}: {file}"
    return status if stat.S_ISREG(status.st_mode) else f"not a file: {file}"


def list_sources(sources: Sources, spool: Spool) -> Listing:
    names = _Names()
    roots: set[str | None] = set()
    rejected: list[tuple[str, str]] = []

    def usable_rows(role: Split) -> Iterator[tuple[object, ...]]:
        for entry in chosen_entries(sources, role, spool):
            size, problem = entry.size, entry.problem
            if not problem and entry.offset == WHOLE_FILE:
                status = regular_file_status(entry.file)
                size, problem = (0, status) if isinstance(status, str) else (status.st_size, "")
            if problem:
                rejected.append((entry.key, printable(problem)))
                continue
            if entry.split == "train" and len(roots) < 2 and not entry.key.startswith("/"):
                whole = printable(entry.file)  # as the key is
                root = whole.removesuffix(f"/{entry.key}")
                roots.add(None if root == whole else root)
            label, truth = names.number(entry, sources[role])
            split, file = SPLITS.index(entry.split), os.fsencode(entry.file)
            yield entry.key, split, label, truth, file, entry.offset, size, entry.in_place

    batches = []
    for role, source in sources.items():
        rejected_before = len(rejected)
        rows = usable_rows(role)
        while batch := list(islice(rows, _BATCH_ROWS)):
            batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
        if role not in names.splits:
            raise no_images_error(source, role, rejected[rejected_before:])

    classes = names.classes(sources["train"])
    table = names.renumber(pa.Table.from_batches(batches), classes)
    return Listing(_in_storage_order(table), classes, roots.pop() if len(roots) == 1 else None, rejected)


def no_images_error(source: Source, split: Split, rejected: list[tuple[str, str]]) -> WinnowError:
    example = (
        f" {len(rejected):,} inputs were left out, such as {' ('.join(rejected[0])})." if rejected else ""
    )
    return WinnowError(f"{source.name} has no usable labelled images for '{split}'.{example} {EXPECTED}")


def _in_storage_order(rows: pa.Table) -> pa.Table:
    """Split by split: what stays in place as it lies, then the rest shuffled, whatever order it came in."""
    place = np.empty(len(rows), dtype=np.int64)
    place[pc.sort_indices(rows["key"]).to_numpy()] = np.arange(len(rows))
    split, in_place = rows["split"].to_numpy(), rows["in_place"].to_numpy()
    order = np.lexsort((np.where(in_place, np.arange(len(rows)), place), ~in_place, split))
    for number in range(len(SPLITS)):
        moved = (split[order] == number) & ~in_place[order]
        order[moved] = np.random.default_rng(_SHUFFLE_SEED).permutation(order[moved])
    return rows.take(order)


def _meaning(label: str) -> str | Decimal:
    """What two spellings of one label share: Cat and cat, or 1 and 1.0."""
    return Decimal(label) if re.fullmatch(r"[-+]?\d+(\.\d+)?", label) else label.casefold()


class _Names:
    """Numbers labels as they stream past, and decides the classes once all have been seen."""

    def __init__(self) -> None:
        self.splits: set[Split | None] = set()
        self._numbers: dict[str, int] = {}
        self._first_use: dict[str, str] = {}
        self._trained: set[str] = set()

    def number(self, entry: Entry, source: Source) -> tuple[int, int]:
        """Provisional numbers for an entry's label and truth."""
        self.splits.add(entry.split)
        if entry.label not in self._first_use:
            self._first_use[entry.label] = f"{source.name}, {f'row {entry.row}' if entry.row else entry.key}"
        if entry.split == "train":
            self._trained.add(entry.label)
        truth = self._provisional(entry.truth) if isinstance(entry.truth, str) else entry.truth
        return self._provisional(entry.label), truth

    def _provisional(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def classes(self, main: Source) -> list[str]:
        are_numbers = all(name.isdecimal() for name in self._trained)
        classes = list(main.classes) or sorted(
            self._trained, key=lambda name: (int(name) if are_numbers else 0, name)
        )
        known, spellings = set(classes), dict[str | Decimal, str]()
        for name, place in self._first_use.items():
            if (other := spellings.setdefault(_meaning(name), name)) != name:
                how = "differ only in case" if isinstance(_meaning(name), str) else "are the same number"
                raise WinnowError(
                    f"The labels '{other}' ({self._first_use[other]}) and '{name}' ({place}) {how}. "
                    "Spell them alike, or rename one if they are two classes."
                )
        if len(classes) < 2:
            raise WinnowError(
                f"{main.name} has only one class, '{classes[0]}'. If that folder holds the classes, "
                f"give it as the source. {EXPECTED}"
            )
        for name, place in self._first_use.items():
            if name not in known:
                raise WinnowError(
                    f"No training image has the class '{name}' ({place}). Correct that label, remove its "
                    "images, or add training images of that class."
                )
        return classes

    def renumber(self, rows: pa.Table, classes: list[str]) -> pa.Table:
        by_name = {_meaning(name): number for number, name in enumerate(classes)}
        final = np.array([by_name.get(_meaning(name), TRUTH_NO_CLASS) for name in self._numbers], np.int32)
        return renumbered(rows, final)


def renumbered(rows: pa.Table, new_numbers: np.ndarray) -> pa.Table:
    for column in ("label", "truth"):
        numbers = rows[column].to_numpy()
        changed = np.where(numbers < 0, numbers, new_numbers[numbers.clip(0)])
        rows = rows.set_column(rows.schema.get_field_index(column), column, [changed])
    return rows
