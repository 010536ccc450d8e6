"""Evidence on every label from frozen features, by a classifier that saw neither that label nor its copies'.

The classifier is a ridge regression on Nystrom features of a Gaussian kernel. A group of copies is one row of
it, so leaving a row out leaves the group out. One more class stands for images of no class.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.constants import DEFAULTS, Constants
from winnow.trainer.audit.evidence import CANDIDATES
from winnow.trainer.audit.features import Features, own_chunks, read_rows, with_progress
from winnow.trainer.audit.folds import FoldedRidge
from winnow.trainer.audit.products import dot_products
from winnow.trainer.audit.ridge import Moments, Ridge
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.runtime.ranks import Ranks

_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)
# Corrected labels need no more than 1. Under 0.3, the probe would learn the last round's errors by heart.
_IF_CORRECTED = (0.3, 1.0)
_LEAD_NEEDED = 0.01  # by the lower of those: the probe had a hand in the targets, which flatters a close fit
_LANDMARKS = 2048
_CANDIDATES = 8


def kernel_features(
    features: Features, groups: Tensor, fitted_rows: Tensor, ranks: Ranks, constants: Constants
) -> tuple[FeatureFile, Tensor]:
    """This rank's rows' similarities to some landmarks, and the matrix that makes Nystrom features of them.

    Each row gets those of the row that names its group.
    """
    chosen = keyed_rng("landmarks").permutation(len(fitted_rows))[:_LANDMARKS]
    landmarks = read_rows(features, fitted_rows[torch.from_numpy(chosen).to(ranks.device)])
    mean = landmarks.mean(dim=0)
    landmarks = F.normalize(landmarks - mean, dim=1)

    def kernel(directions: Tensor) -> Tensor:
        return dot_products(directions, landmarks).sub_(1).mul_(constants.kernel_sharpness).exp_()

    # The diagonal is a little over one, because look-alike landmarks would make the matrix singular.
    factor = torch.linalg.cholesky(kernel(landmarks).double().fill_diagonal_(1.01), upper=True)
    lifted = FeatureFile(len(landmarks), ranks.device)
    for rows, chunk in own_chunks(features, groups, ranks, "preparing the probe"):
        lifted.append(rows, kernel(F.normalize(chunk - mean, dim=1)))
    return lifted, torch.linalg.inv(factor)


class Probe:
    """Its targets are pooled: each group's are at the row that names it."""

    def __init__(
        self,
        lifted: FeatureFile,
        basis: Tensor,
        groups: Tensor,
        fitted: Tensor,
        ranks: Ranks,
        constants: Constants,
        folds: Tensor | None = None,
    ) -> None:
        self._stretch = constants.small_class_stretch
        self._groups, self._ranks = groups, ranks
        fit = (lifted, fitted, torch.tensor(_PENALTIES, device=ranks.device), ranks, basis)
        self._ridge = Ridge(*fit) if folds is None else FoldedRidge(*fit, folds)
        self._sample, self._if_corrected = lifted.sample(fitted), set(_IF_CORRECTED)

    def scores(
        self, targets: SoftLabels, labels: Tensor, count: int, corrected: bool
    ) -> tuple[Tensor, Tensor]:
        """Each image's label and its best rivals, and their scores in the columns of a posterior.

        The penalty is the one whose held-out scores correlate best with `targets`. For `corrected` labels it
        is chosen once, and is never more than it was for the given ones.
        """
        moments = self._ridge.moments(targets, count + 1)
        choices = sorted(self._if_corrected if corrected else _PENALTIES)
        correlations = {each: self._correlation(moments, each, targets) for each in choices}
        lead = _LEAD_NEEDED if corrected else 0
        penalty = max(choices, key=lambda each: correlations[each] - lead * (each < choices[-1]))
        self._if_corrected = {penalty} if corrected else {min(each, penalty) for each in _IF_CORRECTED}

        stretch = F.pad((moments.means[:-1] * count).clamp(min=1e-3) ** -self._stretch, (0, 1), value=1.0)
        # The score of an image outside a class lies this far below the class's mean target.
        floors = max(0, correlations[penalty]) ** 2 * moments.means
        width = min(count, _CANDIDATES)
        classes, scores = labels.new_zeros(len(labels), width), stretch.new_zeros(len(labels), width + 2)
        held_out = self._ridge.held_out_scores(moments, _PENALTIES.index(penalty), targets, self._groups)
        for rows, dense in with_progress(held_out, "scoring images", len(labels), self._ranks):
            classes[rows], scores[rows] = _candidates(dense.add_(floors).mul_(stretch), labels[rows], width)
        return self._ranks.merge(classes), self._ranks.merge(scores)

    def _correlation(self, moments: Moments, penalty: float, targets: SoftLabels) -> float:
        """Of the held-out scores with the targets, in a sample of the fitted rows."""
        ((rows, scores),) = self._ridge.held_out_scores(
            moments, _PENALTIES.index(penalty), targets, only=self._sample
        )
        wanted = targets.dense(rows, len(moments.means)) - moments.means
        sums = torch.stack([(scores * wanted).sum(), scores.square().sum(), wanted.square().sum()])
        product, *squares = self._ranks.sum(sums).tolist()
        return product / (math.sqrt(math.prod(squares)) + 1e-9)


def agrees_with_probe(features: Features, labels: Tensor, count: int, ranks: Ranks) -> Tensor:
    """Whether each label is the best class by a probe on all the other labels."""
    rows = torch.arange(len(labels), device=labels.device)
    return best_classes(features, rows, labels, rows >= 0, count, ranks) == labels


def best_classes(
    features: Features, rows: Tensor, labels: Tensor, fitted: Tensor, count: int, ranks: Ranks
) -> Tensor:
    """For each of `rows`, by a probe on the others that are `fitted`. `labels` too has one for each."""
    given = SoftLabels(labels.clamp(min=0)[:, None], fitted[:, None].float())
    lifted, basis = kernel_features(features, rows, rows[fitted], ranks, DEFAULTS)
    with lifted:
        probe = Probe(lifted, basis, torch.arange(len(rows), device=rows.device), fitted, ranks, DEFAULTS)
        classes, scores = probe.scores(given, labels, count, corrected=False)
    return classes.gather(1, scores[:, CANDIDATES].argmax(dim=1, keepdim=True))[:, 0]


def _candidates(scores: Tensor, labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The label and its best rivals; their scores, the mean of the other classes', and that of no class."""
    of_classes = scores[:, :-1]
    first = torch.where(labels >= 0, labels, of_classes.argmax(dim=1))
    classes = of_classes.scatter(1, first[:, None], torch.inf).topk(width, dim=1).indices
    chosen = of_classes.gather(1, classes)
    others = of_classes.shape[1] - width
    rest = (of_classes.sum(dim=1) - chosen.sum(dim=1)) / others if others else chosen.amin(dim=1)
    return classes, torch.cat([chosen, rest[:, None], scores[:, -1:]], dim=1)
