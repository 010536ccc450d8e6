"""What a classifier says of each image, and how much that is worth."""

import math
from typing import NamedTuple, Self

from torch import Tensor

# The columns of a posterior: the candidates, of which the given label is the first; the other classes; none.
GIVEN, RIVALS, CANDIDATES, REST, NONE = 0, slice(1, -2), slice(0, -2), -2, -1


class Evidence(NamedTuple):
    classes: Tensor  # [samples, candidates]; the first is the given label, or else the best class
    scores: Tensor  # [samples, candidates + 2]: z on any scale, in the columns of a posterior
    typicality: Tensor  # t on any scale; the same for all if there is no such measure

    def take(self, rows: Tensor) -> Self:
        return type(self)(*(column[rows] for column in self))

    @property
    def predicted(self) -> Tensor:
        return self.classes.gather(1, self.scores[:, CANDIDATES].argmax(dim=1, keepdim=True))[:, 0]


class Scale(NamedTuple):
    """Measured on the training labels. It holds for val and test too, however few or wrong their labels."""

    can_tell: bool  # whether the evidence beats chance
    margin: float  # the median, between an image's two best classes
    separation: float  # of the margins, (mean / deviation)^2: about 1.5 for evidence that knows nothing
    typicality: float  # the median
    typicality_spread: float  # a robust standard deviation, over the median


def measure_scale(evidence: Evidence, weights: Tensor, class_count: int) -> Scale:
    """`weights` are zero for the rows to leave out."""
    evidence, weights = evidence.take(weights > 0), weights[weights > 0].double()
    best, second = evidence.scores[:, CANDIDATES].topk(2, dim=1).values.double().T
    margins, typicality = best - second, max(float(evidence.typicality.median()), 1e-6)
    separation = float(margins.mean() / margins.std(correction=0).clamp(min=1e-6)) ** 2
    return Scale(
        beats_chance(evidence.classes[:, GIVEN], evidence.predicted, weights, class_count),
        max(float(margins.median()), 1e-6),
        min(max(separation, 1), 20),
        typicality,
        1.48 * float((evidence.typicality / typicality - 1).abs().median()),
    )


def beats_chance(labels: Tensor, predicted: Tensor, weights: Tensor, class_count: int) -> bool:
    """Whether the evidence agrees with more labels than guessing would, by three standard deviations."""
    total = float(weights.sum())
    given, guessed = (totals(classes, weights, class_count) / total for classes in (labels, predicted))
    chance = float(given @ guessed)
    variance = chance + chance**2 - float((given * guessed) @ (given + guessed))  # Fleiss's, of Cohen's kappa
    agreement = float(weights @ (predicted == labels).double()) / total
    return agreement > chance + 3 * math.sqrt(max(0, variance) / total) + 1e-6


def totals(groups: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).index_add_(0, groups.flatten(), values.flatten())
