"""Everything that a pack was given, as one checked table in the order it will be stored."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import SPLITS, UNLABELLED, Split
from winnow.data_pipelines.packing.classes import Labels
from winnow.data_pipelines.packing.losses import Loss, refuse_heavy_losses
from winnow.data_pipelines.sources.base import WHOLE_FILE, Entry, Source, Spool, printable
from winnow.data_pipelines.sources.detect import EXPECTED
from winnow.data_pipelines.tables import stack_tables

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
        ("record", pa.int32()),  # a row of the listing's `columns`, or -1
    ]
)


@dataclass(frozen=True)
class Listing:
    rows: pa.Table
    classes: list[str]
    root: str | None
    rejected: list[tuple[str, str]]
    losses: list[Loss]
    unlabelled: str | None  # the label that the UNLABELLED rows came with
    columns: pa.Table | None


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


def list_sources(sources: Sources, spool: Spool, unlabelled: str | None, allow_losses: bool) -> Listing:
    """The last two are as `pack` takes them."""
    names = Labels()
    roots: set[str | None] = set()
    rejected: list[tuple[str, str]] = []
    losses: list[Loss] = []

    def usable_rows(role: Split) -> Iterator[tuple[object, ...]]:
        for entry in chosen_entries(sources, role, spool):
            size, problem = entry.size, entry.problem
            if not problem and entry.offset == WHOLE_FILE:
                status = regular_file_status(entry.file)
                size, problem = (0, status) if isinstance(status, str) else (status.st_size, "")
            if problem:
                rejected.append((entry.key, printable(problem)))
                if entry.split == "train" and entry.label and entry.key:
                    losses.append(Loss(entry.label, *rejected[-1]))
                continue
            if entry.split == "train" and len(roots) < 2 and not entry.key.startswith("/"):
                whole = printable(entry.file)  # as the key is
                root = whole.removesuffix(f"/{entry.key}")
                roots.add(None if root == whole else root)
            label, truth = names.number(entry, sources[role])
            split, file = SPLITS.index(entry.split), os.fsencode(entry.file)
            yield entry.key, split, label, truth, file, entry.offset, size, entry.in_place, entry.record

    batches = []
    for role, source in sources.items():
        rejected_before = len(rejected)
        rows = usable_rows(role)
        while batch := list(islice(rows, _BATCH_ROWS)):
            batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
        if role not in names.splits:
            raise no_images_error(source, role, rejected[rejected_before:])

    if not allow_losses:
        refuse_heavy_losses(sources["train"].name, losses, names.trained)
    unlabelled = names.unlabelled(unlabelled)
    classes = names.classes(sources["train"], unlabelled)
    table = names.renumber(pa.Table.from_batches(batches), classes, unlabelled)
    unscorable = (table["label"].to_numpy() == UNLABELLED) & (table["split"].to_numpy() > 0)
    reason = f"unlabelled, and not a training image: {unlabelled}"
    rejected += [(key, reason) for key in table["key"].filter(unscorable).to_pylist()]
    return Listing(
        rows=_in_storage_order(table.filter(~unscorable)),
        classes=classes,
        root=roots.pop() if len(roots) == 1 else None,
        rejected=rejected,
        losses=losses,
        unlabelled=unlabelled,
        columns=stack_tables(spool.tables) if any(table.num_columns for table in spool.tables) else None,
    )


def no_images_error(source: Source, split: Split, rejected: list[tuple[str, str]]) -> WinnowError:
    example = (
        f" {len(rejected):,} inputs were left out, such as {' ('.join(rejected[0])})." if rejected else ""
    )
    reason = rejected[0][1] if rejected else ""
    if reason.startswith("file not found"):
        example += " Say where the images are with --images DIR."
    elif reason == "not in a class folder":
        example += " If the labels are in the files' names, as in cat.1.jpg, add --labels-from names."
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
