"""A model's measures on labelled images, and their stored form."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from winnow.trainer.runs.folder import FORMAT_VERSION

TOP_K = 5
_MISTAKES_KEPT = 48
_Z = NormalDist().inv_cdf(0.975)

Interval = tuple[float, float]


class ClassScore(BaseModel):
    label: str
    images: int
    right: int
    interval: Interval  # of its accuracy
    precision: float | None  # None if no image was taken for this class
    is_known: bool  # to the model


class Confusion(BaseModel):
    label: str
    predicted: str
    images: int


class Mistake(BaseModel):
    row: int  # among the images measured
    key: str
    label: str
    predicted: str
    probability: float  # of `predicted`


class Evaluation(BaseModel):
    """An image of a class that the model lacks counts as a mistake."""

    format_version: int = FORMAT_VERSION
    source: str = ""
    split: str | None = None  # None if the source has no splits
    images: int
    accuracy: float
    accuracy_interval: Interval
    top5_accuracy: float
    balanced_accuracy: float  # the mean of `per_class`
    known_class_accuracy: float  # without the images of classes that the model lacks
    trained_on: int | None = None  # images that the model learnt from; None if that is not known
    per_class: dict[str, float]  # the accuracy of each class that has images
    classes: list[ClassScore]  # the worst first
    confusions: list[Confusion]  # every pair that occurs, the commonest first
    mistakes: list[Mistake]  # those that the model is surest of
    left_out: dict[str, str] = {}  # the reason for each key


def wilson_interval(right: int, total: int) -> Interval:
    """Holds the true share 95% of the time, if the images are independent draws."""
    centre = (right + _Z**2 / 2) / (total + _Z**2)
    radius = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return 0.0 if right == 0 else centre - radius, 1.0 if right == total else centre + radius


def measure(
    classes: Sequence[str],
    keys: Sequence[str],
    labels: Sequence[str],
    likeliest: NDArray[np.int64],
    confidence: NDArray[np.float32],
) -> Evaluation:
    """`likeliest` is [images, k] positions in `classes`, and `confidence` the first one's probability."""
    names = list(dict.fromkeys([*classes, *labels]))
    numbers = {name: number for number, name in enumerate(names)}
    given, predicted = np.array([numbers[label] for label in labels]), likeliest[:, 0]
    is_right, is_known = given == predicted, given < len(classes)
    images, right, taken = (
        np.bincount(each, minlength=len(names)).tolist() for each in (given, given[is_right], predicted)
    )
    scores = [
        ClassScore(
            label=name,
            images=images[at],
            right=right[at],
            interval=wilson_interval(right[at], images[at]),
            precision=right[at] / taken[at] if taken[at] else None,
            is_known=at < len(classes),
        )
        for at, name in enumerate(names)
        if images[at]
    ]
    per_class = {score.label: score.right / score.images for score in scores}
    wrong = np.flatnonzero(~is_right)
    pairs = Counter(zip(given[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    # Images of other classes are all mistakes, and would crowd out those that say something of the model.
    worst = wrong[np.lexsort((-confidence[wrong], ~is_known[wrong]))][:_MISTAKES_KEPT]
    return Evaluation(
        images=len(given),
        accuracy=is_right.mean(),
        accuracy_interval=wilson_interval(sum(right), len(given)),
        top5_accuracy=(likeliest[:, :TOP_K] == given[:, None]).any(axis=1).mean(),
        balanced_accuracy=sum(per_class.values()) / len(per_class),
        known_class_accuracy=sum(right) / max(1, is_known.sum()),
        per_class=per_class,
        classes=sorted(scores, key=lambda score: (per_class[score.label], -score.images)),
        confusions=[
            Confusion(label=names[label], predicted=names[other], images=count)
            for (label, other), count in sorted(pairs.items(), key=lambda item: (-item[1], item[0]))
        ],
        mistakes=[
            Mistake(
                row=row,
                key=keys[row],
                label=labels[row],
                predicted=names[predicted[row]],
                probability=round(float(confidence[row]), 6),
            )
            for row in worst.tolist()
        ],
    )
