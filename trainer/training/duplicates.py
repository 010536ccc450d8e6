"""Copies of one image that carry different labels, or that training shares with evaluation."""

import numpy as np
import pyarrow as pa

from winnow.trainer.training.data import RunData


def find_duplicates(data: RunData) -> pa.Table:
    splits = data.splits
    split = np.repeat(np.arange(len(splits)), [len(samples) for samples in splits.values()])
    ids, labels, digests = (
        np.concatenate([getattr(samples, column) for samples in splits.values()])
        for column in ("id", "label", "digest")
    )
    _, first, group = np.unique(digests, return_index=True, return_inverse=True)

    def in_group_with(members: np.ndarray) -> np.ndarray:
        return np.bincount(group, members)[group] > 0

    names = np.array(list(splits))[split]
    leaks = in_group_with(np.isin(names, ("val", "test")))
    conflicts = in_group_with(labels != labels[first][group])
    rows = np.flatnonzero(in_group_with(names == "train") & (leaks | conflicts))
    rows = rows[np.argsort(group[rows], kind="stable")]
    return pa.table(
        {
            "group": np.unique(group[rows], return_inverse=True)[1],
            "kind": pa.array(np.where(leaks[rows], "shared_with_test", "conflicting_labels"), pa.string()),
            "key": data.dataset.keys.take(ids[rows]),
            "split": pa.array(names[rows], pa.string()),
            "label": pa.array(data.classes).take(labels[rows]),
            "sample_id": ids[rows],
        }
    )
