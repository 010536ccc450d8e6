"""The default method: a probe on frozen features first, then SNSCL on what each image most likely shows."""

import math
from itertools import islice
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.trainer.audit.noise_channel import GIVEN, OTHERS
from winnow.trainer.audit.noise_model import Posterior, infer_true_classes
from winnow.trainer.audit.probe import probe, soft_labels
from winnow.trainer.audit.ridge import Ridge
from winnow.trainer.config import MethodSettings, Positive, Recipe
from winnow.trainer.methods.base import Batch, Context, CrossEntropy, Probe, RunFacts
from winnow.trainer.methods.extension import Extension
from winnow.trainer.methods.snscl import SNSCL
from winnow.trainer.methods.snscl.correction import Correction
from winnow.trainer.methods.snscl.settings import SNSCLSettings
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.samples.sparse_rows import SparseRows

_CLASSIFIER_PENALTY = 1.0


class AutoSettings(MethodSettings):
    key: ClassVar[str] = "auto"

    probe_weight: Positive = 2.0
    """The probe's evidence counts as this many epochs."""


class PosteriorCorrection(Correction):
    """Targets are the chances of each class. What is missing from one is the chance of no class at all."""

    def __init__(self, settings: SNSCLSettings, context: Context) -> None:
        super().__init__(settings, context.table)
        self.ranks = context.ranks
        self.beliefs = SparseRows(len(self.table), self.table.class_count)
        self.beliefs.given.fill_(1)

    def state(self) -> dict[str, Any]:
        return super().state() | {"beliefs": self.beliefs.state()}

    def targets(self, batch: Batch) -> Tensor:
        return self.beliefs.read(batch.rows, batch.labels)

    def update(self) -> None:
        self.adopt(infer_true_classes(self.table, held_out=False))

    def adopt(self, posterior: Posterior) -> None:
        probabilities = self.ranks.broadcast(posterior.probabilities)  # GPUs' sums differ in their last bits
        self.reliability.copy_(probabilities[:, GIVEN])
        self.beliefs.given.copy_(probabilities[:, GIVEN])
        self.beliefs.classes.copy_(posterior.classes[:, 1:])
        self.beliefs.scores.copy_(probabilities[:, OTHERS])


class Auto(Extension):
    settings: AutoSettings

    def __init__(
        self, settings: AutoSettings, snscl: SNSCLSettings, context: Context, pretrained: bool
    ) -> None:
        correction = PosteriorCorrection(snscl, context)
        super().__init__(settings, SNSCL(snscl, CrossEntropy(MethodSettings(), context), correction))
        self._adopt = correction.adopt
        self._pretrained = pretrained

    @classmethod
    def from_recipe(cls, recipe: Recipe, context: Context) -> Self:
        return cls(
            recipe.section(AutoSettings), recipe.section(SNSCLSettings), context, recipe.model.has_weights
        )

    @classmethod
    def default_settings(cls, facts: RunFacts) -> dict[str, Any]:
        """The probe leaves a fitted head and few wrong labels, so training can start at once, faster."""
        if not facts.pretrained:
            return {}
        rates = {
            "optimizer.lr": 0.008 * math.sqrt(facts.batch_size / 64),
            "optimizer.head_lr_factor": min(max(facts.class_count / 8 / 3, 1.0), 3.0),
        }
        return {"warmup_epochs": 0} | (rates if facts.optimizer == "sgd" else {})

    def start(self) -> Probe | None:
        if not self._pretrained:
            return None  # random features know nothing, so warm-up takes the probe's place
        table = self.context.table
        with self.context.training_features(self.network) as features:
            posterior = probe(features, table, self.context.ranks, self.settings.probe_weight)
            self._start_classifier(features, posterior)
        self._adopt(posterior)
        return Probe(float(table.settled.probed_noise_rate))

    @torch.no_grad()
    def _start_classifier(self, features: FeatureFile, posterior: Posterior) -> None:
        """Ridge weights, scaled so that their held-out scores are as sure as they deserve to be."""
        ranks, count = self.context.ranks, self.context.table.class_count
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
