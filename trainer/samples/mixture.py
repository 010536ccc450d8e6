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
_RAMP_WIDTH = 0.2
_SUREST_SHARE = 0.1
_CLEAR_LEAD = 0.3  # a model that has learnt little is wrong on its surest images too
_FADE = 0.3  # nats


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

    def bimodality(self, class_count: int) -> Tensor:
        """From 0 to 1: how far these are two groups, and the model disbelieves the second."""
        separation = (self.means[1] - self.means[0]) / self.variances.mean().sqrt()
        needed = 2 - 0.5 * _ramp(self.means[1], math.log(max(class_count, 8)))  # less if worse than guessing
        disbelief = _ramp(self.means[1], math.log(3))
        return _ramp(separation, needed) * disbelief * _ramp(self.weights[0], _SMALLEST_CLEAN_SHARE)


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


def reliability(losses: Tensor, labels: Tensor, class_count: int, contradicted: float = 0.0) -> Tensor:
    """The same with guards: it doubts no class as a whole, and only as many labels as the evidence allows.

    There are two signs of wrong labels: a second group of losses, and `contradicted_share`. It doubts at most
    twice the share that the stronger sign shows, and at least the share `contradicted`.
    """
    losses = losses - _class_offsets(losses, labels, class_count)[labels]
    fit, losses = fit_gaussians(losses), torch.where(losses.isfinite(), losses, torch.nan)
    allowed = 2 * max(float(fit.bimodality(class_count) * fit.weights[1]), contradicted)
    by_mixture = torch.where(losses > _cut(losses, allowed), fit.clean_probability(losses), 1.0)
    excess = losses - _cut(losses, contradicted)
    return torch.where(excess > 0, torch.minimum(by_mixture, (-excess / _FADE).sigmoid()), by_mixture)


def contradicted_share(leads: Tensor, disagrees: Tensor) -> float:
    """Of the images that the model is surest of, the share whose label it clearly contradicts.

    A model's own mistakes fall on hard images, but wrong labels fall on easy ones too. `leads` is the
    likeliest class's probability less the next one's. Memorising makes this an underestimate of the noise.
    """
    if not len(leads):
        return 0.0
    leads, rows = leads.topk(math.ceil(_SUREST_SHARE * len(leads)))
    return float((disagrees[rows] & (leads > _CLEAR_LEAD)).float().mean())


def _cut(losses: Tensor, share: float) -> Tensor:
    """The loss that `share` of the known ones exceed. A label that gets over 50% is never beyond it."""
    known = losses[~losses.isnan()]
    trusted = len(known) - round(share * len(known))
    lowest = losses.new_tensor(math.log(2))
    return known.kthvalue(trusted).values.maximum(lowest) if trusted > 0 else lowest


def _ramp(value: Tensor, start: Tensor | float) -> Tensor:
    """0 up to `start`, and 1 from a little above it."""
    return ((value / start - 1) / _RAMP_WIDTH).clamp(0, 1)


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
