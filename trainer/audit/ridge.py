"""Ridge regression across ranks, with exact leave-one-out scores at no extra fit.

    x_i     an image's features, centred
    Y_i     its targets, one for each class, centred
    W       (X'X + lambda I)^-1 X'Y
    h_i     its leverage: 1/N + x_i (X'X + lambda I)^-1 x_i'

Had image i been left out of the fit, its scores would be (x_i W - h_i Y_i) / (1 - h_i).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from winnow.trainer.audit.features import with_progress
from winnow.trainer.audit.products import dot_products
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.models.feature_file import Chunk, FeatureFile
from winnow.trainer.runtime.ranks import Ranks

_BAND = 256  # X'X is symmetric, so only its upper half is computed, in bands of this many rows


class Moments(NamedTuple):
    products: Tensor  # Y'X, in the eigenvectors of X'X
    means: Tensor  # of the targets


class Ridge:
    def __init__(
        self,
        features: FeatureFile,
        fitted: Tensor,
        penalties: Tensor,
        ranks: Ranks,
        basis: Tensor | None = None,
    ) -> None:
        """`fitted` says which rows take part. A penalty's unit is the mean squared length of an x.

        With a `basis`, x is a row of `features` times that matrix. No row is really multiplied by it.
        """
        self._features, self._fitted, self._ranks = features, fitted, ranks
        total = torch.zeros(features.width + 1, dtype=torch.float64, device=ranks.device)
        for rows, chunk in features:
            total += torch.cat([fitted[rows].float() @ chunk, fitted[rows].sum()[None]])
        self._count = max(1, int(ranks.sum(total)[-1]))
        self.mean = (total[:-1] / self._count).float()

        gram = total.new_zeros(features.width, features.width)
        for _, chunk in self._fitted_rows("fitting the probe"):
            columns = chunk.T.contiguous()
            for start in range(0, features.width, _BAND):
                band = slice(start, start + _BAND)
                gram[band, start:] += dot_products(columns[band], columns[start:])
        gram = ranks.sum(gram).triu() + gram.triu(1).T
        variances, axes = torch.linalg.eigh((gram if basis is None else basis.T @ gram @ basis).float())
        self._axes = ranks.broadcast((axes if basis is None else basis.float() @ axes).T.contiguous())
        self._gains = 1 / (variances.relu() + penalties[:, None] * (variances.sum() / self._count + 1e-9))

        self._leverages = self._gains.new_zeros(len(fitted), len(penalties))
        for rows, chunk in self._fitted_rows("holding images out"):
            self._leverages[rows] = (
                dot_products(chunk, self._axes).square_() @ self._gains.T + 1 / self._count
            )
        ranks.merge(self._leverages)

    def moments(self, targets: SoftLabels, class_count: int) -> Moments:
        products, totals = self.mean.new_zeros(class_count, len(self.mean)), self.mean.new_zeros(class_count)
        for rows, chunk in self._fitted_rows("learning labels"):
            products += targets.weighted_sums(rows, chunk, class_count)
            totals.index_add_(0, targets.classes[rows].flatten(), targets.weights[rows].flatten())
        return Moments(self._ranks.sum(products) @ self._axes.T, self._ranks.sum(totals) / self._count)

    def weights(self, moments: Moments, penalty: int) -> Tensor:
        """W, [classes, width]. `penalty` is a position in `penalties`."""
        return (moments.products * self._gains[penalty]) @ self._axes

    def held_out_scores(
        self,
        moments: Moments,
        penalty: int,
        targets: SoftLabels,
        stand_ins: Tensor | None = None,
        only: Chunk | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's rows, or `only` those, and their scores. A row's stand-in is fitted in its place."""
        weights = self.weights(moments, penalty)
        for rows, chunk in [only] if only else self._features:
            own = rows if stand_ins is None else stand_ins[rows]
            leverage = self._leverages[own, penalty, None]
            scores = dot_products(chunk - self.mean, weights).addcmul_(leverage, moments.means)
            scores.scatter_add_(1, targets.classes[own], -leverage * targets.weights[own])
            yield rows, scores.div_((1 - leverage).clamp(min=1e-3))

    def _fitted_rows(self, title: str) -> Iterator[tuple[Tensor, Tensor]]:
        return (
            (rows[self._fitted[rows]], chunk[self._fitted[rows]].sub_(self.mean))
            for rows, chunk in with_progress(self._features, title, len(self._fitted), self._ranks)
        )
