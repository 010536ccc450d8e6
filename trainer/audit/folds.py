"""Holding out groups of different images, such as one patient's.

Copies are one row of the probe, which is left out exactly. A group has many rows, and may have millions, so
the groups are dealt into a few folds, and each fold is scored by a ridge regression on the others.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.trainer.audit.features import with_progress
from winnow.trainer.audit.ridge import Moments
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.models.feature_file import Chunk, FeatureFile
from winnow.trainer.runtime.ranks import Ranks

_FOLDS = 10
_MOST_OF_A_CLASS = 2 / 3
_TYPICAL_WEIGHT = 20


def deal_folds(together: Tensor, copies: Tensor, labels: Tensor, fitted: Tensor, nearest: Tensor) -> Tensor:
    """A fold for each row. `copies` names a row of each set of copies; `nearest` is a class for each row.

    No class can be judged without most of its images, so a fold that holds those shares them out. Typical
    images count for more, or wrong labels elsewhere would pass for the rest of the class.
    """
    labels = labels.clamp(min=0)
    folds = _dealt(together, labels, fitted)
    weights = fitted * (1 + _TYPICAL_WEIGHT * (nearest == labels))
    held = weights.new_zeros(int(labels.max()) + 1, _FOLDS).index_put_((labels, folds), weights, True)
    crowded = fitted & (held > _MOST_OF_A_CLASS * held.sum(dim=1, keepdim=True))[labels, folds]
    return torch.where(crowded, _dealt(copies, labels, crowded), folds)[copies]


def _dealt(groups: Tensor, labels: Tensor, members: Tensor) -> Tensor:
    """In turn, class by class, so that the groups of a class lie in different folds."""
    count, classes = int(groups.max()) + 1, int(labels.max()) + 1
    pairs, sizes = (groups * classes + labels)[members].unique(return_counts=True)
    commonest = groups.new_full((count,), -1)
    commonest.scatter_reduce_(0, pairs // classes, sizes * classes + pairs % classes, "amax")
    order = torch.where(commonest < 0, classes, commonest % classes).argsort(stable=True)
    return order.argsort()[groups] % _FOLDS


class FoldedRidge:
    """Like `Ridge`, but a row's held-out scores come from a fit without its whole fold."""

    def __init__(
        self,
        features: FeatureFile,
        fitted: Tensor,
        penalties: Tensor,
        ranks: Ranks,
        basis: Tensor,
        folds: Tensor,
    ) -> None:
        self._features, self._fitted, self._ranks, self._folds = features, fitted, ranks, folds
        self._count = int(fitted.sum())
        total = torch.zeros(features.width, dtype=torch.float64, device=ranks.device)
        for rows, chunk in features:
            total += chunk[fitted[rows]].sum(dim=0)
        self._mean = (ranks.sum(total) / self._count).float()
        # The last column is the intercept's, which differs between the folds and has almost no penalty.
        self._basis = torch.block_diag(basis.float(), self._mean.new_ones(1, 1))

        grams = self._basis.new_zeros(_FOLDS, *self._basis.shape)
        for fold, _, part in self._fitted_parts("fitting the probe"):
            part = part @ self._basis
            grams[fold].addmm_(part.T, part)
        self._grams = _of_other_folds(ranks.sum(grams))
        unit = grams.diagonal(dim1=1, dim2=2)[:, :-1].sum() / self._count + 1e-9
        self._penalties = F.pad((penalties * unit)[:, None].expand(-1, features.width), (0, 1), value=1e-3)
        self._factors: dict[int, list[Tensor]] = {}

    def moments(self, targets: SoftLabels, class_count: int) -> Moments:
        """The products are [folds, classes, width + 1], each over the other folds."""
        products = self._mean.new_zeros(_FOLDS, class_count, len(self._basis))
        for fold, rows, part in self._fitted_parts("learning labels"):
            products[fold] += targets.weighted_sums(rows, part, class_count)
        means = self._ranks.sum(products)[:, :, -1].sum(dim=0) / self._count
        uncentred = _of_other_folds(products) @ self._basis
        return Moments(uncentred.sub_(means[:, None] * self._grams[:, None, -1]), means)

    def held_out_scores(
        self,
        moments: Moments,
        penalty: int,
        targets: SoftLabels,
        stand_ins: Tensor | None = None,
        only: Chunk | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """`targets` and `stand_ins` are unused, because copies share a fold."""
        if penalty not in self._factors:
            ridge = self._penalties[penalty].diag()
            self._factors = {penalty: [torch.linalg.cholesky(gram + ridge) for gram in self._grams]}
        weights = [
            self._basis @ torch.cholesky_solve(products.T, factor)
            for products, factor in zip(moments.products, self._factors[penalty], strict=True)
        ]
        for rows, chunk in [only] if only else self._features:
            scores = chunk.new_empty(len(rows), len(moments.means))
            for fold in range(_FOLDS):
                inside = self._folds[rows] == fold
                scores[inside] = self._centred(chunk[inside]) @ weights[fold]
            yield rows, scores

    def _fitted_parts(self, title: str) -> Iterator[tuple[int, Tensor, Tensor]]:
        for rows, chunk in with_progress(self._features, title, len(self._fitted), self._ranks):
            for fold in range(_FOLDS):
                inside = self._fitted[rows] & (self._folds[rows] == fold)
                yield fold, rows[inside], self._centred(chunk[inside])

    def _centred(self, features: Tensor) -> Tensor:
        return F.pad(features - self._mean, (0, 1), value=1.0)


def _of_other_folds(sums: Tensor) -> Tensor:
    return torch.tensordot(1 - torch.eye(_FOLDS, device=sums.device), sums, dims=1)
