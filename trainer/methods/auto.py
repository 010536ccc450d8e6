"""The default method: SNSCL on what the audit says that each image shows."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.trainer.audit.evidence import GIVEN, RIVALS
from winnow.trainer.audit.label_audit import audit_table
from winnow.trainer.audit.ridge import Ridge
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.audit.verdicts import Posterior
from winnow.trainer.config import MethodSettings, Recipe
from winnow.trainer.methods.base import Batch, Context, RunFacts
from winnow.trainer.methods.extension import Extension
from winnow.trainer.methods.label_smoothing import LabelSmoothing, LabelSmoothingSettings
from winnow.trainer.methods.snscl import SNSCL
from winnow.trainer.methods.snscl.correction import Correction
from winnow.trainer.methods.snscl.settings import SNSCLSettings
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.samples.sparse_rows import SparseRows

_CLASSIFIER_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)


class PosteriorCorrection(Correction):
    """Targets are the chances of each class. What is missing from one is the chance of no class at all."""

    def __init__(self, settings: SNSCLSettings, context: Context) -> None:
        super().__init__(settings, context.table)
        self.context = context
        self.beliefs = SparseRows(len(self.table), self.table.class_count)
        self.beliefs.given.fill_(1)

    def state(self) -> dict[str, Any]:
        return super().state() | {"beliefs": self.beliefs.state()}

    def targets(self, batch: Batch) -> Tensor:
        return self.beliefs.read(batch.rows, batch.labels)

    def update(self) -> None:
        """Training sees the labels that it judges, so its evidence is used only if there is no probe."""
        if self.context.probed is None:
            self.adopt(audit_table(self.table, False, self.context.ranks).posterior)

    def adopt(self, posterior: Posterior) -> None:
        scores, columns = posterior.probabilities[:, RIVALS].topk(self.beliefs.classes.shape[1], dim=1)
        self.reliability.copy_(posterior.probabilities[:, GIVEN])
        self.beliefs.given.copy_(posterior.probabilities[:, GIVEN])
        self.beliefs.classes.copy_(posterior.classes[:, 1:].gather(1, columns))
        self.beliefs.scores.copy_(scores)


class Auto(Extension):
    def __init__(self, snscl: SNSCLSettings, context: Context, pretrained: bool, smoothing: float) -> None:
        correction = PosteriorCorrection(snscl, context)
        # Without a probe the training losses judge the labels, and smoothing would blur them.
        base = LabelSmoothing(LabelSmoothingSettings(amount=smoothing if context.probed else 0.0), context)
        super().__init__(MethodSettings(), SNSCL(snscl, base, correction))
        self._adopt = correction.adopt
        self._pretrained = pretrained

    @classmethod
    def from_recipe(cls, recipe: Recipe, context: Context) -> Self:
        return cls(recipe.section(SNSCLSettings), context, recipe.model.has_weights, recipe.smoothing or 0.0)

    @classmethod
    def default_settings(cls, facts: RunFacts) -> dict[str, Any]:
        """The probe leaves a fitted head and few wrong labels, so training can start at once, faster."""
        if not (facts.pretrained and facts.has_probe):
            return {}
        scale, rates = math.sqrt(facts.batch_size / 64), {}
        if facts.optimizer == "sgd":
            head_factor = min(max(facts.class_count / 8 / 3, 1.0), 3.0)
            rates = {"optimizer.lr": 0.016 * scale, "optimizer.head_lr_factor": head_factor, "smoothing": 0.2}
        elif facts.tunes_top:
            rates = {"optimizer.lr": 1e-3 * min(scale, 1), "optimizer.head_lr_factor": 1.0}
            rates["optimizer.layer_decay"] = 0.3
        return {"warmup_epochs": 0} | rates

    def start(self) -> bool:
        probed, table = self.context.probed, self.context.table
        if probed:
            self._adopt(probed)
        # With no warm-up, the classifier is fitted even if the probe could not judge the labels.
        if not self._pretrained or (not probed and self.context.warmup_epochs):
            return False
        if self.context.has_trained_head:
            return True
        labels = SoftLabels(table.labels[:, None].long(), torch.ones_like(table.loss[:, None]))
        if probed:
            labels = probed.soft_labels(table.class_count)
            labels.classes[:, GIVEN] = table.labels  # the audit has one name for classes that look like one
        with self.context.training_features(self.network) as features:
            self._fit_classifier(features, labels)
        return True

    @torch.no_grad()
    def _fit_classifier(self, features: FeatureFile, labels: SoftLabels) -> None:
        """Ridge weights, with the penalty and scale that give their leave-one-out scores the least loss."""
        ranks, count = self.context.ranks, self.context.table.class_count
        learnt, penalties = ~self.context.held_out, labels.weights.new_tensor(_CLASSIFIER_PENALTIES)
        ridge = Ridge(features, learnt, penalties, ranks)
        moments = ridge.moments(labels, count + 1)
        scales = torch.logspace(0, 2, 21, device=ranks.device)
        losses, sample = scales.new_zeros(len(penalties), len(scales)), features.sample(learnt)
        for penalty in range(len(penalties)):
            ((rows, scores),) = ridge.held_out_scores(moments, penalty, labels, only=sample)
            targets, logits = labels.dense(rows, count + 1)[:, :-1], (scores + moments.means)[:, :-1]
            for place, scale in enumerate(scales):
                losses[penalty, place] = F.cross_entropy(scale * logits, targets, reduction="sum")
        penalty, place = divmod(int(ranks.sum(losses).argmin()), len(scales))
        scale, weights = scales[place], ridge.weights(moments, penalty)
        classifier = self.network.classifier
        classifier.weight.copy_(ranks.broadcast(scale * weights[:-1]))
        if classifier.bias is not None:
            classifier.bias.copy_(ranks.broadcast(scale * (moments.means - weights @ ridge.mean)[:-1]))
