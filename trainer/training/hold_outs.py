"""Images that a run sets aside, class by class: from `train` to validate on, and from `val` to trust.

`groups` has a number for each sample id. A group stays on one side, and so do exact copies.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Samples, Split
from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.training.groups import joined_groups

Integers = NDArray[np.int64]


def with_val_from_train(
    splits: dict[Split, Samples], groups: Integers, share: float, seed: int
) -> dict[Split, Samples]:
    """Every class keeps a training image."""

    def how_many(sizes: Integers) -> NDArray[np.number]:
        return np.minimum((share * sizes).round(), sizes - 1)

    train = splits["train"]
    held = _of_each_class(train, groups, how_many, "val", seed)
    if not held.any() and (how_many(np.bincount(train.label)) > 0).any():
        raise WinnowError(
            f"data.val_share is {share:g}, but no whole group of images fits in that share and leaves "
            "every class a training image. Raise it, or set it to 0."
        )
    return splits | {"train": train[~held], "val": Samples.joined([splits["val"], train[held]])}


def lent_by_val(val: Samples, groups: Integers, per_class: int, seed: int) -> NDArray[np.bool_]:
    """At most half of a class, rounded up, so that the rest can still choose the best epoch."""
    return _of_each_class(val, groups, lambda sizes: np.minimum(per_class, (sizes + 1) // 2), "trusted", seed)


def lent_by_review(reviewed: Samples, classes: int, per_class: int, seed: int) -> Samples:
    """They stay in training too. A review of a few classes lends none: it would pull the model to them."""
    if 2 * len(np.unique(reviewed.label)) <= classes:
        return reviewed[:0]
    alone = np.arange(reviewed.id.max() + 1)
    return reviewed[
        _of_each_class(reviewed, alone, lambda sizes: np.minimum(per_class, sizes), "review", seed)
    ]


def _of_each_class(
    samples: Samples,
    groups: Integers,
    how_many: Callable[[Integers], NDArray[np.number]],
    purpose: str,
    seed: int,
) -> NDArray[np.bool_]:
    """A random choice. `how_many` is given the size of each class; whole groups come only near it."""
    draws, labels = keyed_rng("hold-out", purpose, seed).random(len(samples)), samples.label
    sizes, groups = np.bincount(labels), joined_groups(groups[samples.id], samples.digest)
    wanted, grouped = how_many(sizes), np.bincount(groups)[groups] > 1
    chosen = np.zeros(len(samples), dtype=np.bool_)
    chosen[grouped] = _whole_groups(groups[grouped], labels[grouped], draws[grouped], wanted, sizes)

    # Single images make up the rest of each class.
    wanted = wanted - np.bincount(labels[chosen], minlength=len(sizes))
    singles = np.flatnonzero(~grouped)
    order = singles[np.lexsort((draws[singles], labels[singles]))]
    places = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    chosen[order] = places < wanted[labels[order]]
    return chosen


def _whole_groups(
    groups: Integers,
    labels: NDArray[np.int32],
    draws: NDArray[np.float64],
    wanted: NDArray[np.number],
    sizes: Integers,
) -> NDArray[np.bool_]:
    """Goes through the groups class by class, and takes one whenever half of it is due."""
    _, firsts, groups, lengths = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    shares = np.bincount(groups, wanted[labels] / sizes[labels]).tolist()
    by_group, ends = labels[np.argsort(groups)], lengths.cumsum()
    taken, left, due = np.zeros(len(firsts), dtype=np.bool_), sizes.copy(), 0.0
    for group in np.lexsort((draws[firsts], labels[firsts])).tolist():
        due += shares[group]
        if due >= lengths[group] / 2:
            members = by_group[ends[group] - lengths[group] : ends[group]]
            classes, counts = np.unique(members, return_counts=True)
            if (counts < left[classes]).all():
                taken[group], due = True, due - lengths[group]
                left[classes] -= counts
    return taken[groups]
