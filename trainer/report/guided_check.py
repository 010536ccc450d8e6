"""The share of wrong labels, from a reviewer's answers on a few images.

    p   (N,)  the audit's chance that each label is wrong
    y   (n,)  the answers: 1 where the label is wrong
    q   (N,)  p, recalibrated on the answers
    pi  (N,)  each image's chance of being asked about, in proportion to sqrt(p (1 - p))

    rate = (sum of q + sum over the answers of (y - q) / pi) / N

The second sum corrects the first, so a poor audit widens the interval and does not shift the estimate.
The images are a priority sample (Duffield, Lund and Thorup), which can stop after any number of answers.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.randomness import keyed_rng

ROUND = 100  # answers
# No label counts as surer than this, so errors that the audit cannot see are asked about too.
_LEAST_DOUBT = 0.01
_NEWTON_STEPS = 20
# Of the recalibration's intercept and slope, on the logit scale.
_PRIOR_MEAN, _PRIOR_DEVIATION = np.array([0.0, 1.0]), np.array([1.0, 0.3])
_Z = NormalDist().inv_cdf(0.975)

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    rate: float
    low: float  # of a 95% interval
    high: float


class GuidedCheck:
    """`order` lists the images to ask about."""

    def __init__(self, wrong_probability: NDArray[np.floating], seed: str) -> None:
        p = np.nan_to_num(wrong_probability.astype(np.float64), nan=0.5).clip(_LEAST_DOUBT, 1 - _LEAST_DOUBT)
        self._logit = np.log(p / (1 - p))
        self._weight = np.sqrt(p * (1 - p))
        self._rank = keyed_rng("guided check", seed).random(len(p)) / self._weight
        self.order = np.argsort(self._rank)

    def estimate(self, answers: Floats) -> Estimate:
        """`answers` follow `order`: 1 for a wrong label, 0 for a right one, and NaN for no answer."""
        is_answered = ~np.isnan(answers)
        asked, y = self.order[: len(answers)][is_answered], answers[is_answered]
        threshold = self._rank[self.order[len(answers)]] if len(answers) < len(self.order) else np.inf
        pi = np.minimum(self._weight * threshold, 1) * is_answered.mean()
        q = self._recalibrated(asked, y)
        residuals = (y - q[asked]) / pi[asked]
        total = q.sum() + residuals.sum()
        # Few answers may hold none of the rare surprises, so the variance is at least what q expects.
        variance = max(((1 - pi[asked]) * residuals**2).sum(), (q * (1 - q) * (1 / pi - 1)).sum())
        possible = y.sum() / len(q), 1 - (1 - y).sum() / len(q)
        rate = float(np.clip(total / len(q), *possible))
        return Estimate(rate, *_wilson_interval(rate, variance / len(q) ** 2).clip(*possible).tolist())

    def _recalibrated(self, asked: NDArray[np.intp], y: Floats) -> Floats:
        """A logistic regression of the answers on the audit's logits, drawn towards the audit."""
        x = np.stack([np.ones(len(asked)), self._logit[asked]], axis=1)
        precision, fit = _PRIOR_DEVIATION**-2, _PRIOR_MEAN
        # The likelihood's greatest curvature, with which no step can overshoot.
        curvature = x.T @ x / 4 + np.diag(precision)
        for _ in range(_NEWTON_STEPS):
            fit = fit + np.linalg.solve(
                curvature, x.T @ (y - _sigmoid(x @ fit)) - precision * (fit - _PRIOR_MEAN)
            )
        return _sigmoid(fit[0] + fit[1] * self._logit)


def _wilson_interval(rate: float, variance: float) -> Floats:
    """As for a random sample of the size that has this variance. It reaches further towards one half."""
    pull = _Z**2 * variance / max(rate * (1 - rate), np.sqrt(variance), 1e-12)  # z^2 over that size
    reach = np.sqrt(_Z**2 * variance + pull**2 / 4)
    return (rate + pull / 2 + np.array([-reach, reach])) / (1 + pull)


def _sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))
