"""Two Gaussians over per-sample losses: right labels have small losses, wrong ones large."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_BINS = 512
_ITERATIONS = 60
_MAX_LOSS = 30.0
_VARIANCE_FLOOR = 5e-4  # of the squared range
_SMALLEST_CLEAN_SHARE = 0.01
_CLASS_QUANTILE = 0.1


class Gaussians(NamedTuple):
    """The clean component comes first."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def log_densities(self, losses: Tensor) -> Tensor:
        distance = (losses[:, None] - self.means) ** 2 / self.variances
        return self.weights.log() - 0.5 * (distance + self.variances.log())

    def clean_probability(self, losses: Tensor) -> Tensor:
        # Far out, the wider Gaussian wins on both sides. A smaller loss must never look worse.
        losses = losses.clamp(max=_MAX_LOSS).clamp(min=self.means[0])
        inside, beyond = self.log_densities(losses.clamp(max=self.means[1])), self.log_densities(losses)
        return torch.minimum(inside[:, 0] - inside[:, 1], beyond[:, 0] - beyond[:, 1]).sigmoid()

    def is_bimodal(self, class_count: int) -> Tensor:
        """Whether these are two groups, not one skewed group, and the model disbelieves the second."""
        separation = (self.means[1] - self.means[0]) / self.variances.mean().sqrt()
        worse_than_guessing = self.means[1] > math.log(max(class_count, 8))
        is_apart = separation > torch.where(worse_than_guessing, 1.5, 2.0)
        return is_apart & (self.means[1] > math.log(3)) & (self.weights[0] > _SMALLEST_CLEAN_SHARE)


def fit_gaussians(losses: Tensor) -> Gaussians:
    """EM on a histogram, from a split at the mean: deterministic, and no slower for many samples."""
    known = losses.isfinite()
    losses = losses.nan_to_num(0).clamp(0, _MAX_LOSS)
    # A few huge losses would otherwise take the second Gaussian for themselves.
    coarse = _histogram(losses, known, losses.new_tensor(_MAX_LOSS)).cumsum(0)
    top = 1.5 * ((coarse < 0.99 * coarse[-1]).sum() + 1) * _MAX_LOSS / _BINS
    counts = _histogram(losses, known, top)
    centres = (torch.arange(_BINS, device=losses.device) + 0.5) * top / _BINS

    above = centres > (counts * centres).sum() / counts.sum().clamp(min=1)
    membership = torch.stack([~above, above], dim=1).float()
    for _ in range(_ITERATIONS):
        mass = membership * counts[:, None]
        totals = mass.sum(dim=0) + 1e-6
        means = centres @ mass / totals
        variances = ((centres[:, None] - means) ** 2 * mass).sum(dim=0) / totals + _VARIANCE_FLOOR * top**2
        fit = Gaussians(totals / totals.sum(), means, variances)
        membership = fit.log_densities(centres).softmax(dim=1)
    order = fit.means.argsort()
    return Gaussians(*(parameter[order] for parameter in fit))


def paper_reliability(losses: Tensor) -> Tensor:
    """The clean Gaussian's posterior, as in DivideMix and SNSCL. A label with no finite loss is trusted."""
    known = losses.isfinite()
    losses = torch.where(known, losses.clamp(max=_MAX_LOSS), torch.nan)
    lowest, highest = losses.nan_to_num(_MAX_LOSS).min(), losses.nan_to_num(0).max()
    # As in DivideMix's code. Unscaled, close losses fall within the variance floor, and all look alike.
    scaled = (losses - lowest) * (_MAX_LOSS / (highest - lowest))  # NaN if all are equal
    return torch.where(scaled.isfinite(), fit_gaussians(scaled).clean_probability(scaled), 1.0)


def reliability(losses: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """The same with guards: it doubts no label unless the losses form two groups, and no class as a whole."""
    losses = losses - _class_offsets(losses, labels, class_count)[labels]
    fit = fit_gaussians(losses)
    doubted = losses.isfinite() & fit.is_bimodal(class_count) & (losses > math.log(2))
    return torch.where(doubted, fit.clean_probability(losses), 1.0)


def _histogram(losses: Tensor, known: Tensor, top: Tensor) -> Tensor:
    bins = (losses * (_BINS / top)).long().clamp(max=_BINS - 1)
    return bins.new_zeros(_BINS).index_add_(0, bins, known.long()).float()


def _class_offsets(losses: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """How much worse a class's best losses are than usual. Rare and hard classes are not wrong as a whole."""
    bins = (losses.nan_to_num(0).clamp(0, _MAX_LOSS) * ((_BINS - 1) / _MAX_LOSS)).long()
    counts = bins.new_zeros(class_count * _BINS).index_add_(
        0, labels * _BINS + bins, losses.isfinite().long()
    )
    by_class = counts.view(class_count, _BINS).cumsum(dim=1)
    below = torch.cat([by_class, by_class.sum(dim=0, keepdim=True)])
    best = (below < _CLASS_QUANTILE * below[:, -1:]).sum(dim=1) * (_MAX_LOSS / (_BINS - 1))
    return (best[:-1] - best[-1]).relu()
