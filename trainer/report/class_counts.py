"""Where the wrong labels are: in which classes, and between which pairs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from winnow.trainer.runs.label_table import LabelTable

MAX_TABLE_ROWS = 200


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


def class_counts(labels: LabelTable, suspects: NDArray[np.bool_]) -> list[ClassCount]:
    """Every class with one of `suspects`, those with the most first."""
    samples = np.bincount(labels.given[labels.is_training])
    flagged = np.bincount(labels.given[suspects], minlength=len(samples))
    order = np.lexsort((samples, -flagged))[: np.count_nonzero(flagged)]
    return [ClassCount(int(label), int(samples[label]), int(flagged[label])) for label in order]


def confusions(labels: LabelTable, suspects: NDArray[np.bool_]) -> list[Confusion]:
    classes = len(labels.info.classes)
    codes = labels.given.astype(np.int64) * classes + labels.suggested
    pairs, counts = np.unique(codes[labels.mislabeled & suspects], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MAX_TABLE_ROWS]
    return [Confusion(*divmod(int(pairs[row]), classes), int(counts[row])) for row in commonest]
