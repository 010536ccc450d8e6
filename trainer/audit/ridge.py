"""Ridge regression onto soft labels, across ranks, with exact leave-one-out scores at no extra fit."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.runtime.ranks import Ranks


class SoftLabels(NamedTuple):
    classes: Tensor  # [samples, few]
    weights: Tensor

    def dense(self, rows: Tensor, class_count: int) -> Tensor:
        targets = self.weights.new_zeros(len(rows), class_count)
        return targets.scatter_add_(1, self.classes[rows], self.weights[rows])


class RidgeFit(NamedTuple):
    weights: Tensor  # [classes, features], for centred features
    shares: Tensor  # each class's mean target


class Ridge:
    def __init__(self, features: FeatureFile, ranks: Ranks, strength: float) -> None:
        """`strength` is the penalty, in units of a sample's mean squared length."""
        self._features, self._ranks = features, ranks
        self.mean, self._count = feature_mean(features, ranks)
        gram = torch.zeros(features.width, features.width, dtype=torch.float64, device=ranks.device)
        for _, chunk in self._centred():
            gram += chunk.T @ chunk
        ranks.sum(gram)
        gram.diagonal().add_(strength * gram.trace() / self._count + 1e-6)
        factor = torch.linalg.cholesky(gram, upper=True)
        self._inverse = torch.cholesky_inverse(factor, upper=True).float()
        self._leverage = [
            whitened(chunk, factor.float()).square_().sum(dim=1) + 1 / self._count
            for _, chunk in self._centred()
        ]

    def fit(self, labels: SoftLabels, class_count: int) -> RidgeFit:
        moments = self.mean.new_zeros(class_count, len(self.mean))
        totals = self.mean.new_zeros(class_count)
        for rows, chunk in self._centred():
            targets = labels.dense(rows, class_count)
            moments += (targets.T.to_sparse() if class_count > 256 else targets.T) @ chunk
            totals += targets.sum(dim=0)
        return RidgeFit(self._ranks.sum(moments) @ self._inverse, self._ranks.sum(totals) / self._count)

    def held_out_scores(self, fit: RidgeFit, labels: SoftLabels) -> Iterator[tuple[Tensor, Tensor]]:
        """What each sample would score above the class shares, had it been left out of the fit."""
        for (rows, chunk), leverage in zip(self._centred(), self._leverage, strict=True):
            own_part = leverage[:, None] * (labels.dense(rows, len(fit.shares)) - fit.shares)
            yield rows, (chunk @ fit.weights.T - own_part) / (1 - leverage[:, None]).clamp(min=1e-3)

    def _centred(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((rows, chunk - self.mean) for rows, chunk in self._features)


def whitened(features: Tensor, factor: Tensor) -> Tensor:
    """In the metric of the matrix whose upper Cholesky `factor` is given."""
    return torch.linalg.solve_triangular(factor, features, upper=True, left=False)


def feature_mean(features: FeatureFile, ranks: Ranks) -> tuple[Tensor, int]:
    """The mean over all ranks, and the number of samples."""
    totals = torch.zeros(features.width + 1, dtype=torch.float64, device=ranks.device)
    for rows, chunk in features:
        totals[:-1] += chunk.sum(dim=0)
        totals[-1] += len(rows)
    count = max(1, int(ranks.sum(totals)[-1]))
    return (totals[:-1] / count).float(), count
