"""Wrong labels on purpose, for experiments."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.errors import WinnowError

NoiseKind = Literal["none", "symmetric", "asymmetric", "open-set"]


def corrupt(
    labels: NDArray[np.int32],
    kind: NoiseKind,
    rate: float,
    confusions: NDArray[np.int32],
    rng: np.random.Generator,
) -> NDArray[np.int32]:
    """Change `rate` of the labels: to the class in `confusions` if asymmetric, else to any other class."""
    chosen = rng.permutation(len(labels))[: round(rate * len(labels))]
    noisy = labels.copy()
    if kind == "asymmetric":
        noisy[chosen] = confusions[labels[chosen]]
    else:
        classes = len(confusions)
        noisy[chosen] = (labels[chosen] + rng.integers(1, classes, len(chosen))) % classes
    return noisy


def confusion_map(classes: list[str], pairs: dict[str, str] | None) -> NDArray[np.int32]:
    """The class that each class is mistaken for: the next one, unless `pairs` names them."""
    numbers = {name: number for number, name in enumerate(classes)}
    if pairs is None:
        return np.roll(np.arange(len(classes), dtype=np.int32), -1)
    if unknown := sorted({*pairs, *pairs.values()} - numbers.keys()):
        raise WinnowError(f"noise.pairs names classes that the data lacks: {', '.join(unknown[:5])}.")
    return np.array([numbers[pairs.get(name, name)] for name in classes], dtype=np.int32)
