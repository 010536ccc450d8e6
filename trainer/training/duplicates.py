"""What the groups of copies mean for a run: conflicting labels, and leaks into val or test."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from winnow.data_pipelines.index import SPLITS, Split
from winnow.trainer.runs.folder import CopyCounts
from winnow.trainer.training.data import RunData

EVALUATION_SPLITS: tuple[Split, ...] = ("val", "test")


class Duplicates:
    """`groups` has a number for each of `data.everything`."""

    def __init__(self, data: RunData, groups: NDArray[np.int64]) -> None:
        self._data, self._groups = data, groups
        labels = data.everything.label
        highest = np.zeros(groups.max() + 1, dtype=labels.dtype)
        np.maximum.at(highest, groups, labels)
        self._conflicts = self._in_group_with((labels >= 0) & (labels != highest[groups]))
        self._learnt = self._in_group_with(np.arange(len(groups)) < len(data.train))
        self._rows = np.flatnonzero(np.bincount(groups)[groups] > 1)

    def leaked(self, split: Split) -> NDArray[np.bool_]:
        """For each image of the split, whether it is a copy of one that is trained on."""
        return self._learnt[self._is_in(split)]

    def table(self) -> pa.Table:
        data, rows = self._data, self._rows[np.argsort(self._groups[self._rows], kind="stable")]
        kinds = {
            f"shared_with_{split}": self._learnt & self._in_group_with(self._is_in(split))
            for split in EVALUATION_SPLITS[::-1]
        }
        kinds["conflicting_labels"] = self._conflicts
        kind = np.select([members[rows] for members in kinds.values()], range(len(kinds)), len(kinds))
        ids = data.everything.id[rows]
        return pa.table(
            {
                "group": np.unique(self._groups[rows], return_inverse=True)[1],
                "kind": pa.array([*kinds, "copies"]).take(kind),
                "key": data.dataset.keys.take(ids),
                "split": pa.array(SPLITS).take(data.split_numbers[rows]),
                "label": data.named(data.everything.label[rows]),
                "sample_id": ids,
            }
        )

    def counts(self) -> CopyCounts:
        return CopyCounts(
            groups=len(np.unique(self._groups[self._rows])),
            images=len(self._rows),
            conflicting_groups=len(np.unique(self._groups[self._conflicts])),
            leaked={split: int(self.leaked(split).sum()) for split in EVALUATION_SPLITS},
        )

    def _is_in(self, split: Split) -> NDArray[np.bool_]:
        return self._data.split_numbers == SPLITS.index(split)

    def _in_group_with(self, members: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.bincount(self._groups, members)[self._groups] > 0
