"""Images that a run sets aside, class by class: from `train` to validate on, and from `val` to trust."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.index import Samples, Split
from winnow.data_pipelines.randomness import keyed_rng


def with_val_from_train(splits: dict[Split, Samples], share: float, seed: int) -> dict[Split, Samples]:
    """Every class keeps a training image."""
    train = splits["train"]
    held = _of_each_class(train, lambda sizes: np.minimum((share * sizes).round(), sizes - 1), "val", seed)
    return splits | {"train": train[~held], "val": Samples.joined([splits["val"], train[held]])}


def lent_by_val(val: Samples, per_class: int, seed: int) -> NDArray[np.bool_]:
    """At most half of a class, rounded up, so that the rest can still choose the best epoch."""
    return _of_each_class(val, lambda sizes: np.minimum(per_class, (sizes + 1) // 2), "trusted", seed)


def _of_each_class(
    samples: Samples, how_many: Callable[[NDArray[np.int64]], NDArray[np.number]], purpose: str, seed: int
) -> NDArray[np.bool_]:
    """A random choice. `how_many` is given the size of each class."""
    order = np.lexsort((keyed_rng("hold-out", purpose, seed).random(len(samples)), samples.label))
    sizes, labels = np.bincount(samples.label), samples.label[order]
    chosen = np.empty(len(samples), dtype=np.bool_)
    chosen[order] = np.arange(len(samples)) - (sizes.cumsum() - sizes)[labels] < how_many(sizes)[labels]
    return chosen
