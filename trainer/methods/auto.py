"""The default method: a probe on frozen features first, then SNSCL on what each image most likely shows."""

from itertools import islice
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.audit.feature_file import FeatureFile
from trainer.audit.noise_channel import GIVEN, OTHERS
from trainer.audit.noise_model import Posterior, infer_true_classes
from trainer.audit.probe import extract_features, probe, soft_labels
from trainer.audit.ridge import Ridge
from trainer.config import MethodSettings, Positive
from trainer.methods.base import Batch, CrossEntropy, Setup
from trainer.methods.snscl import SNSCL
from trainer.methods.snscl.correction import Correction
from trainer.sparse_rows import SparseRows

_CLASSIFIER_PENALTY = 1.0


class AutoSettings(MethodSettings):
    key: ClassVar[str] = "auto"

    probe_weight: Positive = 2.0
    """The probe's evidence counts as this many epochs."""


class PosteriorCorrection(Correction):
    """Targets are the chances of each class. What is missing from one is the chance of no class at all."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.beliefs = SparseRows(len(setup.table), setup.class_count)
        self.beliefs.given.fill_(1)

    def targets(self, batch: Batch) -> Tensor:
        return self.beliefs.read(batch.rows, batch.labels)

    def update(self) -> None:
        self.adopt(infer_true_classes(self.setup.table, held_out=False))

    def adopt(self, posterior: Posterior) -> None:
        probabilities = self.setup.ranks.broadcast(
            posterior.probabilities
        )  # a GPU's sums differ in their last bits
        self.reliability.copy_(probabilities[:, GIVEN])
        self.beliefs.given.copy_(probabilities[:, GIVEN])
        self.beliefs.classes.copy_(posterior.classes[:, 1:])
        self.beliefs.scores.copy_(probabilities[:, OTHERS])


class Auto(SNSCL):
    settings = AutoSettings
    correction: PosteriorCorrection

    def __init__(self, setup: Setup) -> None:
        super().__init__(CrossEntropy(setup), PosteriorCorrection(setup))

    def start(self) -> None:
        setup, model = self.setup, self.setup.recipe.model
        if not (model.pretrained or model.weights):
            return  # random features know nothing; warm-up takes the probe's place
        weight = setup.recipe.section(AutoSettings).probe_weight
        with extract_features(setup.passes, self.network, setup.splits["train"]) as features:
            posterior = probe(features, setup.table, setup.ranks, weight)
            self._start_classifier(features, posterior)
        self.correction.adopt(posterior)

    @torch.no_grad()
    def _start_classifier(self, features: FeatureFile, posterior: Posterior) -> None:
        """Ridge weights, scaled so that their held-out scores are as sure as they deserve to be."""
        ranks, count = self.setup.ranks, self.setup.class_count
        labels = soft_labels(posterior, count)
        ridge = Ridge(features, ranks, _CLASSIFIER_PENALTY)
        fit = ridge.fit(labels, count + 1)
        scales = torch.logspace(0, 2, 21, device=ranks.device)
        losses = torch.zeros_like(scales)
        for rows, scores in islice(ridge.held_out_scores(fit, labels), 1):
            targets, logits = labels.dense(rows, count + 1)[:, :-1], (scores + fit.shares)[:, :-1]
            losses += torch.stack([F.cross_entropy(scale * logits, targets) for scale in scales])
        scale = scales[ranks.sum(losses).argmin()]
        classifier = self.network.classifier
        classifier.weight.copy_(ranks.broadcast(scale * fit.weights[:-1]))
        if classifier.bias is not None:
            classifier.bias.copy_(ranks.broadcast(scale * (fit.shares - fit.weights @ ridge.mean)[:-1]))
