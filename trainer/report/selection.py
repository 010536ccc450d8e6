"""Where the wrong labels are, and which of them a page has room to show."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from winnow.data_pipelines.storage import exists
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.runs.folder import RunFolder, reading
from winnow.trainer.runs.label_table import LabelTable

MAX_SUSPECTS = 1000
MAX_TABLE_ROWS = 200
MAX_DUPLICATE_GROUPS = 24
MAX_GROUP_MEMBERS = 4


@dataclass(frozen=True)
class ClassCount:
    label: int
    samples: int
    flagged: int


@dataclass(frozen=True)
class Confusion:
    given: int
    suggested: int
    count: int


@dataclass(frozen=True)
class DuplicateGroup:
    size: int
    members: list[dict[str, Any]]  # the first few rows of the duplicates table


@dataclass(frozen=True)
class Duplicates:
    kind: str
    total_groups: int
    groups: list[DuplicateGroup]


def class_counts(labels: LabelTable) -> list[ClassCount]:
    """Every class with a flagged label, those with the most first."""
    samples = np.bincount(labels.given)
    flagged = np.bincount(labels.given[labels.flagged], minlength=len(samples))
    order = np.lexsort((samples, -flagged))[: np.count_nonzero(flagged)]
    return [ClassCount(int(label), int(samples[label]), int(flagged[label])) for label in order]


def confusions(labels: LabelTable) -> list[Confusion]:
    classes = len(labels.info.classes)
    codes = labels.given.astype(np.int64) * classes + labels.suggested
    pairs, counts = np.unique(codes[labels.mislabeled], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MAX_TABLE_ROWS]
    return [Confusion(*divmod(int(pairs[row]), classes), int(counts[row])) for row in commonest]


def suspect_rows(labels: LabelTable) -> NDArray[np.intp]:
    """The flagged rows to show, most suspect first.

    Half of the places go to the most suspect overall. Classes take turns at the other half, so that one
    very noisy class cannot leave the filters of all the others empty.
    """
    rows = np.flatnonzero(labels.flagged)
    rows = rows[np.lexsort((-labels.loss[rows], labels.clean_probability[rows]))]
    given = labels.given[rows]
    by_class = np.argsort(given, kind="stable")
    turn = np.empty(len(rows), dtype=np.intp)
    turn[by_class] = np.arange(len(rows)) - np.searchsorted(given[by_class], given[by_class])
    turn[: MAX_SUSPECTS // 2] = -1
    return rows[np.sort(np.argsort(turn, kind="stable")[:MAX_SUSPECTS])]


def duplicates(run: RunFolder) -> list[Duplicates]:
    if not exists(run.duplicates):
        return []
    with reading(run.duplicates):
        table = read_parquet(run.duplicates)
    found = []
    for kind in sorted(table["kind"].unique().to_pylist()):
        rows = table.filter(pc.field("kind") == kind)
        names = rows["group"].unique()
        groups = []
        for name in names[:MAX_DUPLICATE_GROUPS]:
            members = rows.filter(pc.equal(rows["group"], name)).to_pylist()
            groups.append(DuplicateGroup(len(members), _most_varied(members)))
        found.append(Duplicates(kind, len(names), groups))
    return found


def _most_varied(members: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One member for each split and label, so that a large group still shows why it is listed."""
    if len(members) > MAX_GROUP_MEMBERS:
        members = list({(member["split"], member["label"]): member for member in members}.values())
    return sorted(members, key=lambda member: member["split"] == "train")[:MAX_GROUP_MEMBERS]
