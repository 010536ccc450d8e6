"""Each image's chances of a few classes."""

from typing import NamedTuple

import torch
from torch import Tensor

_SPARSE_FROM = 256  # classes
_GROUPS_AT_ONCE = 100_000


class SoftLabels(NamedTuple):
    classes: Tensor  # [images, few]
    weights: Tensor

    def dense(self, rows: Tensor, class_count: int) -> Tensor:
        targets = self.weights.new_zeros(len(rows), class_count)
        return targets.scatter_add_(1, self.classes[rows], self.weights[rows])

    def weighted_sums(self, rows: Tensor, features: Tensor, class_count: int) -> Tensor:
        """[classes, width]: the `features` of `rows`, summed for each class by their weights."""
        if class_count < _SPARSE_FROM:
            return self.dense(rows, class_count).T @ features
        images = torch.arange(len(rows), device=rows.device).repeat_interleave(self.classes.shape[1])
        places, shape = torch.stack([self.classes[rows].flatten(), images]), (class_count, len(rows))
        return (
            torch.sparse_coo_tensor(places, self.weights[rows].flatten(), shape, check_invariants=False)
            @ features
        )

    def softened(self, power: float) -> "SoftLabels":
        """Less sure, with the same total for each image."""
        weights = self.weights**power
        scale = self.weights.sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True).clamp(min=1e-9)
        return SoftLabels(self.classes, weights * scale)

    def overruled(self, classes: Tensor | None) -> "SoftLabels":
        """Sure of `classes`, wherever that is not -1."""
        if classes is None:
            return self
        sure, first = (classes >= 0)[:, None], torch.arange(self.classes.shape[1], device=classes.device) == 0
        return SoftLabels(
            torch.where(sure, classes[:, None], self.classes), torch.where(sure, first, self.weights)
        )

    def pooled(self, groups: Tensor, shares: Tensor, class_count: int) -> "SoftLabels":
        """At the row that names each group, the sum of its members' labels times their `shares`."""
        classes, weights = torch.zeros_like(self.classes), torch.zeros_like(self.weights)
        for start in range(0, len(groups), _GROUPS_AT_ONCE):
            members = (groups >= start) & (groups < start + _GROUPS_AT_ONCE)
            codes = groups[members, None] * class_count + self.classes[members]
            pairs, place = codes.unique(return_inverse=True)
            totals = self.weights.new_zeros(len(pairs))
            totals.index_add_(0, place.flatten(), (self.weights[members] * shares[members, None]).flatten())
            order = totals.argsort(descending=True, stable=True)
            order = order[(pairs[order] // class_count).argsort(stable=True)]
            pairs, totals = pairs[order], totals[order]
            rows = pairs // class_count
            columns = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
            kept = columns < self.classes.shape[1]  # the likeliest classes of each group
            classes[rows[kept], columns[kept]] = pairs[kept] % class_count
            weights[rows[kept], columns[kept]] = totals[kept]
        return SoftLabels(classes, weights)
