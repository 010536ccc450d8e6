"""The whole audit of a set of labels: rounds of the probe and the noise model, and findings about classes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.trainer.audit.class_findings import Halves, double_classes, same_classes
from winnow.trainer.audit.class_means import Nearness, nearness
from winnow.trainer.audit.constants import DEFAULTS, Constants
from winnow.trainer.audit.evidence import CANDIDATES, GIVEN, REST, Evidence, measure_scale, totals
from winnow.trainer.audit.features import Features
from winnow.trainer.audit.folds import deal_folds
from winnow.trainer.audit.noise_model import NoiseModel
from winnow.trainer.audit.probe import Probe, kernel_features
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.audit.trained_evidence import evidence_of
from winnow.trainer.audit.variants import named_by_a_member, without_variants
from winnow.trainer.audit.verdicts import SUSPECT_BELOW, Posterior
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.telemetry.console import shown

TRAINING, NOT_JUDGED = 0, -1

_ROUNDS, _ROUNDS_IF_LARGE, _LARGE = 5, 3, 50_000  # the last rounds help only classes with few images
_FEWEST_DOUBTS, _LEAST_DOUBTED_SHARE = 3, 0.01
# The probe cannot learn how another set's images differ, so its own confusions there would pass for pairs.
_WHOLE_CLASSES_ONLY = {"pair_share": 0.9, "label_share": math.inf}


class Samples(NamedTuple):
    """A value for each row of the features."""

    labels: Tensor  # -1 for none
    sets: Tensor  # TRAINING, NOT_JUDGED, or a higher number for a set that is judged but not learnt
    groups: Tensor  # copies share a number
    known: Tensor | None = None  # the true class where a person has said it, and else -1
    together: Tensor | None = None  # wider groups to hold out whole, such as patients; copies share one

    def renamed(self, names: Tensor) -> "Samples":
        """With each class replaced by its entry in `names`."""
        with_none = F.pad(names, (0, 1), value=-1)
        return self._replace(
            labels=with_none[self.labels], known=None if self.known is None else with_none[self.known]
        )


class Audit(NamedTuple):
    posterior: Posterior
    can_judge: bool
    same_classes: list[list[int]] = []  # noqa: RUF012 (never changed)
    double_classes: list[Halves] = []  # noqa: RUF012


def audit_features(
    features: Features, samples: Samples, count: int, ranks: Ranks, constants: Constants = DEFAULTS
) -> Audit:
    """Every rank takes part, and gets the same answer. Each round learns the last one's posterior."""
    rows, labels = torch.arange(len(features), device=ranks.device), samples.labels
    teaching = (samples.sets == TRAINING) & (labels >= 0)
    groups = named_by_a_member(
        without_variants(features, samples.groups, labels, teaching, count, ranks), teaching
    )
    shares, fitted = _shares(groups, teaching), teaching & (groups == rows)
    if fitted.sum() < 2:
        classes = (labels.clamp(min=0)[:, None] + torch.arange(min(count, 5), device=labels.device)) % count
        return Audit(_unjudged(classes, labels), can_judge=False)

    lifted, basis = kernel_features(features, groups, rows[fitted], ranks, constants)

    def pooled(beliefs: SoftLabels) -> SoftLabels:
        return beliefs.pooled(groups, shares, count + 1)

    with lifted:
        given, together = pooled(_as_given(samples)), samples.together
        near = nearness(features, groups, given, count, ranks)
        folds = None if together is None else deal_folds(together, groups, labels, fitted, near.nearest)
        probe = Probe(lifted, basis, groups, fitted, ranks, constants, folds)
        first = Evidence(*probe.scores(given, labels, count, corrected=False), near.to_nearest)
        names = ranks.broadcast(same_classes(features, rows[fitted], first.take(fitted), count))
        if len(names.unique()) < count:
            samples = samples.renamed(names)
            scores = probe.scores(pooled(_as_given(samples)), samples.labels, count, corrected=False)
            first = Evidence(*scores, near.to_nearest)

        evidence, judge = first, _Judge(samples, groups, count, ranks, constants)
        posterior, can_judge = judge.posterior(evidence)
        rounds = _ROUNDS if fitted.sum() < _LARGE else _ROUNDS_IF_LARGE
        for _ in shown(range(rounds - 1 if can_judge else 0), "judging labels", ranks.is_leader):
            beliefs = posterior.soft_labels(count).softened(constants.softening)
            near = nearness(features, groups, pooled(beliefs), count, ranks)
            beliefs = _with_misfiled_moved(beliefs, first, near, fitted, count, constants).overruled(
                samples.known
            )
            scores = probe.scores(pooled(beliefs), samples.labels, count, corrected=True)
            evidence = Evidence(*scores, near.to_nearest)
            posterior, _ = judge.posterior(evidence)

    posterior = judge.with_other_sets(posterior, evidence)
    if not can_judge:
        return Audit(posterior, can_judge)
    trusted = fitted & (posterior.probabilities[:, GIVEN] >= SUSPECT_BELOW)
    alike = [(names == name).nonzero()[:, 0].tolist() for name in (names.bincount() > 1).nonzero()[:, 0]]
    return Audit(
        posterior, can_judge, alike, list(double_classes(features, rows[trusted], samples.labels[trusted]))
    )


def audit_table(table: SampleTable, flattens_strays: bool, ranks: Ranks) -> Audit:
    """From training's own mean log-probabilities, for a run that has no probe."""
    samples = Samples(
        table.labels.long(),
        torch.where(table.seen, TRAINING, NOT_JUDGED),
        torch.arange(len(table), device=ranks.device),
    )
    return audit_evidence(evidence_of(table, flattens_strays), samples, table.class_count, ranks)


def audit_evidence(evidence: Evidence, samples: Samples, count: int, ranks: Ranks) -> Audit:
    """From a model that was trained on these very labels. Each image counts as a group of its own."""
    judge = _Judge(samples, samples.groups, count, ranks, DEFAULTS)
    posterior, can_tell = judge.posterior(evidence)
    # A model that has memorised every label agrees with them all, as it would on clean data.
    # A few doubts are no proof that it has not.
    doubts = posterior.probabilities[samples.labels >= 0, GIVEN] < SUSPECT_BELOW
    has_doubts = int(doubts.sum()) >= max(_FEWEST_DOUBTS, _LEAST_DOUBTED_SHARE * len(doubts))
    return Audit(judge.with_other_sets(posterior, evidence), can_tell and has_doubts)


class _Judge:
    """Fits the noise model to one set of samples at a time."""

    def __init__(
        self, samples: Samples, groups: Tensor, count: int, ranks: Ranks, constants: Constants
    ) -> None:
        self._samples, self._groups, self._ranks, self._constants = samples, groups, ranks, constants
        self._teaching = _shares(groups, (samples.sets == TRAINING) & (samples.labels >= 0))
        self._sizes = totals(samples.labels.clamp(min=0), self._teaching, count)

    def posterior(self, evidence: Evidence, number: int = TRAINING) -> tuple[Posterior, bool]:
        """Judges the set of that number. Also says whether the evidence beats chance."""
        samples, ranks, labels = self._samples, self._ranks, self._samples.labels
        posterior, can_tell = _unjudged(evidence.classes, labels), False
        # Nothing is known of a class that has no training image.
        members = (samples.sets == number) & ((labels < 0) | (self._sizes[labels] > 0))
        weights = _shares(self._groups, members & (labels >= 0))[members]
        if weights.any():
            scale = measure_scale(evidence, self._teaching, len(self._sizes))
            known = None if samples.known is None else samples.known[members]
            constants = (
                self._constants if number == TRAINING else self._constants._replace(**_WHOLE_CLASSES_ONLY)
            )
            model = NoiseModel(evidence.take(members), scale, weights, self._sizes, constants, known)
            posterior.probabilities[members], can_tell = model.fit(), scale.can_tell
            posterior.loss[members] = torch.where(weights > 0, model.losses(), torch.nan)
        # GPUs' sums differ in their last bits, and the ranks must go on alike.
        ranks.broadcast(posterior.probabilities)
        return posterior, bool(ranks.broadcast(torch.tensor(int(can_tell), device=ranks.device)))

    def with_other_sets(self, posterior: Posterior, evidence: Evidence) -> Posterior:
        """Each gets a fit of its own, because test labels are often far cleaner."""
        sets = self._samples.sets
        for number in sets[sets > TRAINING].unique().tolist():
            for column, judged in zip(posterior, self.posterior(evidence, number)[0], strict=True):
                column[sets == number] = judged[sets == number]
        return posterior


def _with_misfiled_moved(
    beliefs: SoftLabels, evidence: Evidence, near: Nearness, fitted: Tensor, count: int, constants: Constants
) -> SoftLabels:
    """Move images that are typical of another class and far from their own, for the next round to judge.

    The kernel would otherwise learn a batch of them as one more part of the class that it was misfiled in.
    `evidence` is the first round's, or each move would draw in more of a class that has many varieties.
    """
    at_home = (fitted & (near.to_nearest == near.to_likeliest)).float()
    usual = totals(near.nearest, at_home * near.to_nearest, count) / totals(near.nearest, at_home, count)
    is_nearest = evidence.classes == near.nearest[:, None]
    moved = (
        (near.to_nearest - near.to_likeliest > constants.misfiled_gap)
        & (near.to_nearest > constants.misfiled_typicality * usual[near.nearest])
        & ((is_nearest * evidence.scores[:, CANDIDATES]).sum(dim=1) > constants.misfiled_score)
    )
    return beliefs.overruled(torch.where(moved, near.nearest, -1))


def _as_given(samples: Samples) -> SoftLabels:
    # Spare columns leave room for the different labels of a group of copies.
    classes = samples.labels.clamp(min=0)[:, None].repeat(1, 4)
    return SoftLabels(classes, F.one_hot(samples.labels * 0, 4).float()).overruled(samples.known)


def _unjudged(classes: Tensor, labels: Tensor) -> Posterior:
    """A label is trusted, and an image that has none is of no class in particular."""
    columns = classes.shape[1] + 2
    probabilities = F.one_hot(torch.where(labels >= 0, GIVEN, columns + REST), columns).float()
    return Posterior(classes, probabilities, torch.full_like(probabilities[:, 0], torch.nan))


def _shares(groups: Tensor, members: Tensor) -> Tensor:
    """For each of `members`, one over the number of them in its group. Zero for other rows."""
    return members / groups[members].bincount(minlength=len(groups))[groups].clamp(min=1)
