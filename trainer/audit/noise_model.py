"""The probability model of labels: what each image shows, given its evidence and the label it carries.

    y       the image's true class: one of K classes, or none
    l       its given label
    z_c     the evidence for class c, in units of the median margin between an image's two best classes
    t       its typicality: its cosine to the nearest class mean, over the median of that in the set
    n_c     the number of training labels c, out of N; pi_c = n_c / N

What the image shows:

    q              = softmax(s z + log pi), over the classes and "none", whose pi is gamma
    P(y = c, t)    = (1 - omega) (q_c f(t) + kappa (f(t) + g(t)) / (N n_c^2))
    P(y = none, t) = (1 - omega) q_none f(t) + omega g(t)
    f, g           = Normal(1, sigma), Normal(tau, tau); each is level on the far side of its mean

The first term of "none" is a group of foreign images, and the second a lone stray. Then its label:

    P(l | y = c)    = (1 - rho) T[c, l] + rho softmax(min(a, s0 / 2, s) z + log pi)_l
    T[c, l]         = C[c, l] + (1 - sum of C[c]) ((1 - epsilon) [l = c] + epsilon pi_l)
    P(l | y = none) = pi_l

rho is the share of labels that are plausible guesses, which go wrong mostly on hard images. epsilon is the
share of random slips. C[c, l] is the share of class c that gets the label l if the two are a confused pair,
and otherwise zero. s, gamma, omega, rho and epsilon maximise the likelihood under the priors in `_prior`, in
turn with counting C. Those of s and omega are narrow. s0 is the s that the spread of the margins predicts,
and the centre of its prior. sigma is the spread of t in the set, and at least tau. a, kappa and tau are in
constants.py. The priors, the factor in s0 and the least counts of a pair are fixed in this module.

Each image has a few candidate classes, and one score for all the others. Nothing is samples x classes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Normal

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.constants import Constants
from winnow.trainer.audit.evidence import CANDIDATES, GIVEN, NONE, Evidence, Scale, totals

_FITTED_SAMPLES = 20_000  # plenty for five parameters; C is counted on all samples
_CHUNK = 100_000
_COUNTS = 3
_STEPS = 20  # of L-BFGS, after each count


class Parameters(NamedTuple):
    """As a logarithm or log-odds, so that any number is valid."""

    sharpness: Tensor  # s
    foreign: Tensor  # gamma
    strays: Tensor  # omega
    plausible: Tensor  # rho, as a share of its limit
    slips: Tensor  # epsilon


class _Terms(NamedTuple):
    """The parts of the formulas that no parameter changes, for some images."""

    scores: Tensor  # z
    log_shares: Tensor  # log pi of the candidates, and of all other classes together
    in_class: Tensor  # f(t)
    stray: Tensor  # g(t)
    unseen: Tensor  # the kappa term
    label_share: Tensor  # pi_l
    pairs: Tensor  # C[c, l]
    unpaired: Tensor  # 1 - sum of C[c]
    labelled: Tensor
    possible: Tensor | None  # the columns that a person has not ruled out


def _prior(expected_sharpness: float, device: torch.device) -> Normal:
    means_and_deviations = [(math.log(expected_sharpness), 0.4), (-3, 1.5), (-4.2, 0.25), (-1.5, 2), (-4, 2)]
    return Normal(*torch.tensor(means_and_deviations, dtype=torch.float64, device=device).T)


class NoiseModel:
    def __init__(
        self,
        evidence: Evidence,
        scale: Scale,
        weights: Tensor,
        sizes: Tensor,
        constants: Constants,
        known: Tensor | None = None,
    ) -> None:
        """`weights` count a group of copies once, and are zero where there is no label. `sizes` is n.

        `known` holds the true class where a person has said it, and -1 elsewhere.
        """
        self._classes = classes = evidence.classes
        self._weights, self._constants = weights.double(), constants
        self._sizes = sizes.double().clamp(min=1)
        self._shares = self._sizes / self._sizes.sum()
        self._pair_of = (classes * len(sizes) + classes[:, :1]).unique(return_inverse=True)[1]
        self._possible = None if known is None else _possible_columns(classes, known)

        # Gaussian scores would make s proportional to it. The factor is measured on clean sets.
        expected = 1.55 * (1 - 1 / len(sizes)) * scale.separation
        self._prior = _prior(expected, classes.device)
        self._slope = min(constants.plausibility, expected / 2)
        # Weak evidence cannot tell a plausible guess from its own errors.
        self._most_plausible = constants.most_plausible * min(max(scale.separation / 1.5 - 1, 0), 1)
        self._densities = _typicality_densities(evidence.typicality, scale, constants.stray_spread)
        # Scaled up to the usual margin, evidence that knows nothing would make every label look like a slip.
        self._scores = evidence.scores * (scale.can_tell / scale.margin)

        # From too many slips the fit descends safely. From too few it can end in a poor local maximum.
        disagreement = (
            self._weights @ (evidence.predicted != classes[:, GIVEN]).double() / self._weights.sum()
        )
        self.parameters = Parameters(*self._prior.mean)._replace(slips=disagreement.clamp(0.02, 0.9).logit())
        at_face_value = F.one_hot(self._scores[:, CANDIDATES].argmax(dim=1), classes.shape[1]).double()
        self._count_pairs(at_face_value)

    def fit(self) -> Tensor:
        """Returns the posterior, [samples, candidates + 2]."""
        rows = (self._weights > 0).nonzero()[:, 0]
        chosen = keyed_rng("noise model").permutation(len(rows))[:_FITTED_SAMPLES]
        rows = rows[torch.from_numpy(chosen).to(rows.device)]
        for _ in range(_COUNTS):
            self._maximise(rows)
            posterior, not_guessed = self._infer()
            self._count_pairs(not_guessed)
        return posterior

    def losses(self) -> Tensor:
        """-log P(y = l) before the label is seen."""
        chances = (self._true_class(self.parameters, terms) for terms in self._chunks())
        return torch.cat([(part.sum(dim=1) / part[:, GIVEN]).log().float() for part in chances])

    def _row_chunks(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self._classes), device=self._classes.device).split(_CHUNK)

    def _chunks(self) -> Iterator[_Terms]:
        return map(self._terms, self._row_chunks())

    def _terms(self, rows: Tensor) -> _Terms:
        classes = self._classes[rows]
        in_class, stray = self._densities[rows].split(1, dim=1)
        unseen = self._constants.unseen_variety / (self._sizes.sum() * self._sizes[classes] ** 2)
        # Each class that is no candidate is taken to be of the usual size.
        shares = F.pad(self._shares[classes], (0, 1), value=1 - classes.shape[1] / len(self._shares))
        return _Terms(
            scores=self._scores[rows].double(),
            log_shares=shares.log(),
            in_class=in_class,
            stray=stray,
            unseen=F.pad((in_class + stray) * unseen, (0, 2)),
            label_share=shares[:, :1],
            pairs=self._pairs[rows],
            unpaired=1 - self._paired[classes],
            labelled=self._weights[rows, None] > 0,
            possible=None if self._possible is None else self._possible[rows],
        )

    def _true_class(self, at: Parameters, terms: _Terms) -> Tensor:
        """P(y, t) for each column."""
        log_shares = torch.cat([terms.log_shares, F.logsigmoid(at.foreign).expand_as(terms.stray)], dim=1)
        q = (at.sharpness.exp() * terms.scores + log_shares).softmax(dim=1)
        omega = at.strays.sigmoid()
        lone = F.pad(omega * terms.stray, (q.shape[1] - 1, 0))
        return (1 - omega) * (terms.in_class * q + terms.unseen) + lone

    def _label(self, at: Parameters, terms: _Terms) -> tuple[Tensor, Tensor]:
        """P(l | y) for each column, and the part of that for the candidates that comes from T."""
        rho, epsilon = self._most_plausible * at.plausible.sigmoid(), at.slips.sigmoid()
        slip = epsilon * terms.label_share
        is_given = torch.arange(terms.pairs.shape[1], device=slip.device) == GIVEN
        not_guessed = (1 - rho) * (terms.pairs + terms.unpaired * ((1 - epsilon) * is_given + slip))

        slope = at.sharpness.exp().clamp(max=self._slope)  # a guess is never surer than the truth
        guess = rho * (slope * terms.scores[:, :NONE] + terms.log_shares).softmax(dim=1)[:, :1]
        likelihoods = torch.cat([not_guessed + guess, (1 - rho) * slip + guess, terms.label_share], dim=1)
        return torch.where(terms.labelled, likelihoods, 1.0), not_guessed

    def _joint(self, at: Parameters, terms: _Terms) -> tuple[Tensor, Tensor]:
        true_class = self._true_class(at, terms)
        if terms.possible is not None:
            true_class = (true_class + 1e-30) * terms.possible
        likelihoods, not_guessed = self._label(at, terms)
        return true_class * likelihoods, true_class[:, CANDIDATES] * not_guessed

    @torch.enable_grad()
    def _maximise(self, rows: Tensor) -> None:
        vector = torch.stack(self.parameters).requires_grad_()
        terms, weights = self._terms(rows), self._weights[rows]
        optimizer = torch.optim.LBFGS(
            [vector], max_iter=_STEPS, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            likelihoods = self._joint(Parameters(*vector.clamp(-20, 20)), terms)[0].sum(dim=1)
            value = -(weights @ likelihoods.log() + self._prior.log_prob(vector).sum()) / weights.sum().sqrt()
            value.backward()
            return value

        optimizer.step(loss)
        self.parameters = Parameters(*vector.detach())

    def _infer(self) -> tuple[Tensor, Tensor]:
        posteriors, parts = [], []
        for terms in self._chunks():
            joint, not_guessed = self._joint(self.parameters, terms)
            total = joint.sum(dim=1, keepdim=True)
            posteriors.append((joint / total).float())
            parts.append(not_guessed / total)
        return torch.cat(posteriors), torch.cat(parts)

    def _count_pairs(self, beliefs: Tensor) -> None:
        """C. An image is left out of its own C, or every error of the evidence would pass for a pair."""
        constants, weighted = self._constants, beliefs * self._weights[:, None]
        by_pair = totals(self._pair_of, weighted, int(self._pair_of.max()) + 1)
        by_class = totals(self._classes, weighted, len(self._shares))
        self._pairs, self._paired = torch.empty_like(weighted), torch.zeros_like(by_class)
        for rows in self._row_chunks():
            classes, own = self._classes[rows], beliefs[rows] * (self._weights[rows, None] > 0)
            of_pair, of_class = by_pair[self._pair_of[rows]], by_class[classes]
            of_label = self._sizes[classes[:, :1]]
            needed = (constants.pair_share * of_class).clamp(
                constants.look_alike_share * of_label, (constants.label_share * of_label).clamp(min=4.5)
            )
            is_pair = of_pair > needed.clamp(min=2.5)
            is_pair[:, GIVEN] = False
            self._pairs[rows] = is_pair * (of_pair - own).relu() / ((of_class - own).relu() + 1)
            self._paired.index_add_(
                0, classes.flatten(), (is_pair * weighted[rows] / (of_class + 1)).flatten()
            )


def _typicality_densities(typicality: Tensor, scale: Scale, tau: float) -> Tensor:
    """[samples, 2]: t's density within the classes, and for a stray. Both are level past their means."""
    t = (typicality.double() / scale.typicality).clamp(0 if scale.can_tell else 1, 1)
    sigma = max(tau, scale.typicality_spread)
    return torch.stack([Normal(1.0, sigma).log_prob(t), Normal(tau, tau).log_prob(t.clamp(min=tau))], 1).exp()


def _possible_columns(classes: Tensor, known: Tensor) -> Tensor:
    is_known = classes == known[:, None]
    columns = torch.cat([is_known, ~is_known.any(dim=1, keepdim=True)], dim=1)
    return F.pad(columns, (0, 1)) | (known < 0)[:, None]
