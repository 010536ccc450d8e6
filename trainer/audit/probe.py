"""Evidence on every label from frozen features, each judged by a model that never saw that label."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.noise_channel import GIVEN, NAMED, NO_CLASS
from winnow.trainer.audit.noise_model import Posterior, infer_true_classes
from winnow.trainer.audit.ridge import Ridge, SoftLabels, feature_mean, whitened
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.samples.table import SampleTable

_ROUNDS = 4
_LANDMARKS = (1024, 2048)  # the fewest and the most; between them, four a class
_KERNEL_SHARPNESS = 2.0
_KERNEL_PENALTY = 2.0
# Ridge shrinks a small class's scores, but they are also noisier, so they are only partly stretched again.
_STRETCH = 0.5
_PRIOR_WEIGHT = 0.75


def probe(features: FeatureFile, table: SampleTable, ranks: Ranks, weight: float = 1.0) -> Posterior:
    """Fill the table with evidence worth `weight` epochs. Each round learns the last one's corrections."""
    classes = table.class_count
    labels = SoftLabels(table.labels[:, None].long(), torch.ones(len(table), 1, device=ranks.device))
    sharpness = 4 * math.log(classes + 1)
    with _kernel_features(features, table, ranks) as lifted:
        ridge = Ridge(lifted, ranks, _KERNEL_PENALTY)
        for _ in range(_ROUNDS):
            # One more class stands for no class. It starts empty, and gathers what nothing else explains.
            fit = ridge.fit(labels, classes + 1)
            sizes = (fit.shares * classes).clamp(min=1e-3)
            sizes[-1].clamp_(min=1)
            prior = F.pad(_PRIOR_WEIGHT * sizes[:-1].log(), (0, 1))
            table.clear()
            for rows, scores in ridge.held_out_scores(fit, labels):
                logits = scores * (sharpness / sizes**_STRETCH) + prior
                no_class = logits[:, -1] - logits[:, :-1].logsumexp(dim=1)
                table.record(
                    rows, torch.ones_like(rows, dtype=torch.bool), logits[:, :-1], None, weight, no_class
                )
            table.settle(ranks)
            posterior = infer_true_classes(table, held_out=True)
            ranks.broadcast(posterior.probabilities)  # a GPU's sums differ in their last bits
            sharpness *= posterior.sharpness
            labels = soft_labels(posterior, classes)
    table.settled.probed_noise_rate.copy_(1 - posterior.probabilities[:, GIVEN].mean())
    return posterior


def soft_labels(posterior: Posterior, class_count: int) -> SoftLabels:
    return SoftLabels(
        F.pad(posterior.classes, (0, 1), value=class_count),
        torch.cat([posterior.probabilities[:, NAMED], posterior.probabilities[:, NO_CLASS, None]], dim=1),
    )


def _kernel_features(features: FeatureFile, table: SampleTable, ranks: Ranks) -> FeatureFile:
    """Nystrom features of a Gaussian kernel: a linear model on them also heeds near neighbours."""
    mean, _ = feature_mean(features, ranks)
    count = min(len(table), max(_LANDMARKS[0], min(4 * table.class_count, _LANDMARKS[1])))
    rows = np.flatnonzero(keyed_rng("landmarks").permutation(len(table)) < count)
    landmarks = F.normalize(features.gather(rows, ranks) - mean, dim=1)

    def kernel(directions: Tensor) -> Tensor:
        return (_KERNEL_SHARPNESS * (directions @ landmarks.T - 1)).exp()

    # The diagonal is a little over one, because copies of an image make landmarks coincide.
    factor = torch.linalg.cholesky(kernel(landmarks).double().fill_diagonal_(1.01), upper=True).float()

    return features.mapped(lambda chunk: whitened(kernel(F.normalize(chunk - mean, dim=1)), factor), count)
