"""What each image really shows, given the model's evidence and the label it carries.

A label is taken to be the true class passed through a noisy channel. EM fits that channel together with the
sharpness of the evidence, so the same rule suits random, class-to-class and human noise, and clean data.
It works on each sample's few candidates, never on samples x classes or classes x classes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.noise_channel import GIVEN, NAMED, NO_CLASS, REST, NoiseChannel, totals
from winnow.trainer.audit.sparing import spare_hard_classes
from winnow.trainer.samples.mixture import reliability
from winnow.trainer.samples.table import SampleTable

_FIT_SAMPLES, _FIT_SAMPLES_A_CLASS = 50_000, 100  # the larger of the two is enough to fit the model
_ITERATIONS = 6
_ANCHOR_SHARE = 0.25
_GRID_SAMPLES = 8192
_CLOSE_FIT = 2.0  # in log-likelihood
_HARD_SPREAD, _EASY_SPREAD = 0.25, 0.55  # the lower quartile of the margins over the upper
_SUREST_MARGIN = 10.0  # on easy data, nothing else would stop the sharpness from growing
_FIRST_NO_CLASS_SHARE = 0.1


class Posterior(NamedTuple):
    classes: Tensor  # [samples, named]: the given label, then the candidates
    probabilities: Tensor  # [samples, named + 2]: those classes, all the other classes, and no class
    sharpness: float  # the factor that calibrates the evidence


class _RateEstimates(NamedTuple):
    """Once labels are partly memorised, the likelihood no longer tells how many are wrong. These do."""

    by_mixture: Tensor
    by_probe: Tensor  # zero if there was none

    def choose(self, by_anchors: Tensor) -> Tensor:
        # The mixture also counts the model's own mistakes, so it overrules a probe only as far as anchors do.
        with_probe = torch.maximum(self.by_probe, torch.minimum(self.by_mixture, by_anchors))
        # Without a probe, anchors catch the noise that leaves the losses in one group.
        return torch.where(self.by_probe > 0, with_probe, torch.maximum(self.by_mixture, by_anchors))


class _Model(NamedTuple):
    sharpness: Tensor
    bias: Tensor  # of each class, then of REST, which counts once for each class in it, and of NO_CLASS
    lean: Tensor  # of each column
    channel: NoiseChannel

    def prior(self, scores: Tensor, owners: Tensor) -> Tensor:
        # Much faster than `softmax` on rows this short.
        logits = self.sharpness * scores + self.bias[owners] - self.lean
        return _normalised((logits - logits.amax(dim=1, keepdim=True)).exp_())

    def posterior(self, classes: Tensor, scores: Tensor) -> Tensor:
        prior = self.prior(scores, _owners(classes, len(self.bias) - 2))
        return _normalised(prior * self.channel.likelihoods(classes))


def infer_true_classes(table: SampleTable, held_out: bool) -> Posterior:
    """`held_out` evidence never saw the labels it judges. Evidence from training did, and leans to them."""
    classes, scores = _candidates(table)
    probabilities = torch.zeros_like(scores)
    probabilities[:, GIVEN] = 1  # a label is trusted unless there is evidence against it
    estimates = None if held_out else _RateEstimates(_mixture_rate(table), table.settled.probed_noise_rate)
    fitted, others = _fair_sample(table)
    if not len(fitted) or not _beats_chance(classes[fitted], scores[fitted], table.class_count):
        return Posterior(classes, probabilities, 1.0)
    model, probabilities[fitted] = _fit(classes[fitted], scores[fitted], table.class_count, estimates)
    for rows in others.split(_FIT_SAMPLES):
        probabilities[rows] = model.posterior(classes[rows], scores[rows])
    return Posterior(classes, spare_hard_classes(probabilities, classes[:, GIVEN]), float(model.sharpness))


def _fair_sample(table: SampleTable) -> tuple[Tensor, Tensor]:
    """The rows to fit the model to, and the other rows that have evidence."""
    seen = table.seen.nonzero()[:, 0]
    share = max(_FIT_SAMPLES, _FIT_SAMPLES_A_CLASS * table.class_count) / max(1, len(seen))
    chosen = torch.from_numpy(keyed_rng("noise model").random(len(seen)) < share).to(seen.device)
    return seen[chosen], seen[~chosen]


def _candidates(table: SampleTable) -> tuple[Tensor, Tensor]:
    evidence = table.settled.evidence
    classes = torch.cat([table.labels[:, None].long(), evidence.classes[:-1].long()], dim=1)
    parts = (
        evidence.given[:, None],
        evidence.scores,
        evidence.rest[:, None],
        table.settled.no_class[:, None],
    )
    scores = torch.cat([part[:-1].float() for part in parts], dim=1)
    if table.class_count == classes.shape[1]:
        scores[:, REST] = 0  # there is no other class; `_fit` gives this column no weight
    return classes, scores


def _beats_chance(classes: Tensor, scores: Tensor, class_count: int) -> bool:
    """Evidence that knows nothing must not turn every label into a suspect."""
    predicted = classes.gather(1, scores[:, NAMED].argmax(dim=1, keepdim=True))[:, 0]
    labels = classes[:, GIVEN]
    expected = (
        labels.bincount(minlength=class_count) * predicted.bincount(minlength=class_count)
    ).sum() / len(labels)
    spread = (expected * (1 - expected / len(labels)) + 1).sqrt()
    return bool((predicted == labels).sum() > expected + 3 * spread)


def _fit(
    classes: Tensor, scores: Tensor, class_count: int, estimates: _RateEstimates | None
) -> tuple[_Model, Tensor]:
    """The model, and the posterior of these samples."""
    bias = scores.new_zeros(class_count + 2)
    bias[REST] = scores.new_tensor(class_count - classes.shape[1]).log()
    owners = _owners(classes, class_count)

    best, position = scores[:, NAMED].topk(2, dim=1)
    margins, predicted = best[:, 0] - best[:, 1], position[:, 0]
    channel, face_value = NoiseChannel(classes, class_count), F.one_hot(predicted, scores.shape[1]).float()
    max_rate = _anchor_noise_rate(margins, predicted)
    if estimates is None:
        frequency = channel.frequency[classes[:, GIVEN]]
        sharpness, rate = _first_guess(scores, bias[owners[0]], frequency, margins, max_rate)
    else:
        disagreement = (predicted != GIVEN).float().mean()
        rate = max_rate = torch.minimum(estimates.choose(max_rate), disagreement).clamp(min=1e-3)
        sharpness = scores.new_ones(())
    sharpest = _SUREST_MARGIN / margins.median().clamp(min=1e-3)
    sharpness = sharpness.clamp(max=sharpest)
    lean = scores.new_zeros(scores.shape[1])
    likelihoods = channel.fit(face_value, rate)
    # "No class" starts among the unlikely classes. From higher up, it would soak up the model's own doubt.
    gap = scores[:, NAMED].amin(dim=1) - scores[:, NO_CLASS]
    bias[NO_CLASS] = sharpness * gap.mean() + math.log(_FIRST_NO_CLASS_SHARE * class_count)

    def prior_and_posterior() -> tuple[Tensor, Tensor]:
        prior = _Model(sharpness, bias, lean, channel).prior(scores, owners)
        return prior, _normalised(prior * likelihoods)

    for _ in range(_ITERATIONS):
        for _ in range(2):
            prior, posterior = prior_and_posterior()
            sharpness = _sharpen(sharpness, scores, prior, posterior).clamp(max=sharpest)
            if estimates is not None:
                lean[GIVEN] = _lean(lean[GIVEN], posterior[:, GIVEN], rate)
            bias = _rebalance(bias, owners, channel.frequency, prior, posterior)
        likelihoods = channel.fit(posterior, max_rate)
    return _Model(sharpness, bias, lean, channel), prior_and_posterior()[1]


def _owners(classes: Tensor, class_count: int) -> Tensor:
    """Each column's place in the bias."""
    return torch.cat([classes, classes.new_tensor([class_count, class_count + 1]).expand(len(classes), 2)], 1)


def _normalised(weights: Tensor) -> Tensor:
    return weights.div_(weights.sum(dim=1, keepdim=True))


def _anchor_noise_rate(margins: Tensor, predicted: Tensor) -> Tensor:
    """How often labels disagree where the model is surest. Elsewhere the model may be at fault."""
    anchors = margins.topk(math.ceil(_ANCHOR_SHARE * len(margins))).indices
    return (predicted[anchors] != GIVEN).float().mean().clamp(1e-3, 0.9)


def _mixture_rate(table: SampleTable) -> Tensor:
    averaged = reliability(table.mean_loss, table.labels.long(), table.class_count)
    return 1 - torch.minimum(table.reliability().mean(), averaged.mean())


def _first_guess(
    scores: Tensor, bias: Tensor, frequency: Tensor, margins: Tensor, max_rate: Tensor
) -> tuple[Tensor, Tensor]:
    """A sharpness and a noise rate from a grid, because EM crawls where one can stand in for the other.

    Unsure evidence with few wrong labels can fit as well as sure evidence with many. If close calls are
    common, the images are hard, and the lowest rate that fits is taken. If not, the labels are to blame.
    """
    some = slice(None, None, -(-len(scores) // _GRID_SAMPLES))
    sharpnesses = torch.logspace(-3, 3, 19, base=2, device=scores.device)
    rates = max_rate * torch.linspace(0.05, 1, 20, device=scores.device)
    logits = sharpnesses[:, None, None] * scores[some, :NO_CLASS] + bias[:NO_CLASS]
    given = logits.softmax(dim=2)[..., GIVEN]
    flipped = (1 - given) * frequency[some] / (1 - frequency[some])
    fits, sharpest = given.lerp(flipped, rates[:, None, None]).log().sum(dim=2).max(dim=1)
    lowest = (fits >= fits.max() - _CLOSE_FIT).int().argmax()
    close, clear = margins[some].quantile(margins.new_tensor([0.25, 0.75]))
    decisive = ((close / clear.clamp(min=1e-9) - _HARD_SPREAD) / (_EASY_SPREAD - _HARD_SPREAD)).clamp(0, 1)
    chosen = (lowest + decisive * (len(rates) - 1 - lowest)).round().long()
    return sharpnesses[sharpest[chosen]], rates[chosen]


def _lean(lean: Tensor, clean: Tensor, rate: Tensor) -> Tensor:
    """One Newton step towards the head start of given labels that would hide `rate` wrong ones."""
    step = (clean.mean() - (1 - rate)) / (clean * (1 - clean)).mean().clamp(min=1e-6)
    return (lean + step.clamp(-1, 1)).clamp(min=0)


def _sharpen(sharpness: Tensor, scores: Tensor, prior: Tensor, posterior: Tensor) -> Tensor:
    """One guarded Newton step on the likelihood of the given labels."""

    def moments(weights: Tensor) -> tuple[Tensor, Tensor]:
        weighted = weights * scores
        means = weighted.sum(dim=1)
        return means.sum(), (weighted * scores).sum() - (means**2).sum()

    (prior_mean, prior_variance), (mean, variance) = moments(prior), moments(posterior)
    curvature = torch.maximum(prior_variance - variance, 0.1 * prior_variance) + 1 / sharpness**2
    return (sharpness + (mean - prior_mean) / curvature).clamp(sharpness / 2, sharpness * 2).clamp(1e-2, 1e2)


def _rebalance(bias: Tensor, owners: Tensor, frequency: Tensor, prior: Tensor, posterior: Tensor) -> Tensor:
    """Shift each class's bias until the evidence expects as many of its images as the posterior finds."""

    def log_counts(probabilities: Tensor) -> Tensor:
        counts = totals(owners, probabilities, len(bias))
        counts[:REST] += counts[REST] * frequency  # an even share would swamp a rare class's own count
        return counts.log1p()

    shifted = bias + log_counts(posterior) - log_counts(prior)
    # The classes in REST must stay level with the named ones, or being named would itself be evidence.
    shifted -= shifted[:REST].exp().mean().log()
    shifted[REST] = bias[REST]
    return shifted
