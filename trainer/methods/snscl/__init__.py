"""SNSCL: stochastic noise-tolerated supervised contrastive learning, added to any base method."""

import copy
from typing import ClassVar

import torch
from torch import Tensor

from data_pipelines.augment import STRONG_DRAWS, strong_augment
from trainer.config import MethodSettings
from trainer.methods.base import Batch, Draws, Extension, Method, Output, follow
from trainer.methods.snscl.correction import Correction, MixtureCorrection
from trainer.methods.snscl.loss import contrastive_loss
from trainer.methods.snscl.queue import ClassQueue
from trainer.methods.snscl.settings import SNSCLSettings
from trainer.methods.snscl.stochastic import Embedder


class SNSCL(Extension):
    settings: ClassVar[type[MethodSettings]] = SNSCLSettings
    contrasting: Tensor

    def __init__(self, base: Method, correction: Correction | None = None) -> None:
        super().__init__(base)
        self.options = options = self.setup.recipe.section(SNSCLSettings)
        self.correction = correction or MixtureCorrection(self.setup)
        self.queue = ClassQueue(self.setup.class_count, options.queue_size, options.projection_size)
        self.embedder = Embedder(self.network.feature_size, options)
        self.key_embedder = copy.deepcopy(self.embedder).requires_grad_(False)
        self.key_network = (
            copy.deepcopy(self.network).requires_grad_(False) if options.momentum_backbone else None
        )
        # A tensor, so that the end of warm-up compiles nothing anew.
        self.register_buffer("contrasting", torch.zeros(()), persistent=False)

    @property
    def views(self) -> int:
        return max(self.base.views, 2 if self.key_network or self.options.augmentation == "strong" else 1)

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.contrasting.fill_(not self.setup.is_warmup(epoch))

    def prepare(self, batch: Batch, draws: Draws) -> Batch:
        admitted = batch.mask
        if self.options.weighted_queue:
            admitted = admitted & (draws.uniform("admission") < self.correction.weights(batch.rows))
        extra = {
            "admitted": admitted,
            "feature_noise": draws.normal("stochastic", 2, self.network.feature_size),
        }
        if self.options.augmentation == "strong":
            extra["query_augmentation"] = draws.uniform("query_augmentation", STRONG_DRAWS)
        targets = self.correction.targets(batch) if self.options.correct_labels else batch.targets
        return super().prepare(batch._replace(targets=targets, extra=batch.extra | extra), draws)

    def forward(self, batch: Batch) -> Output:
        output = self.base(batch)
        features = output.features
        if self.options.augmentation == "strong":
            features, _ = self.network(strong_augment(batch.views[1], batch.extra["query_augmentation"]))
        query_noise, key_noise = batch.extra["feature_noise"].unbind(dim=1)
        queries, kl = self.embedder(features, query_noise)
        with torch.no_grad():
            key_features = self.key_network(batch.views[1])[0] if self.key_network else output.features
            keys, _ = self.key_embedder(key_features, key_noise)

        # Targets that sum to less than one are that much less sure to belong to any class.
        classes, certainty = batch.targets.argmax(dim=1), batch.targets.sum(dim=1)
        contrast = contrastive_loss(
            queries, classes, self.queue.keys, self.queue.filled, self.options.temperature
        )
        losses = {
            "contrastive": self.contrasting * self.options.contrastive_weight * certainty * contrast,
            "kl": self.contrasting * self.options.kl_weight * kl,
        }
        admitted = batch.extra["admitted"] & (self.contrasting > 0) & keys.isfinite().all(dim=1)
        shared = torch.cat([keys, classes[:, None], admitted[:, None]], dim=1)
        if output.shared is not None:
            shared = torch.cat([shared, output.shared], dim=1)
        return output._replace(losses=output.losses | losses, shared=shared)

    def after_update(self, shared: Tensor | None) -> None:
        assert shared is not None
        width = self.options.projection_size
        self.queue.push(shared[:, :width], shared[:, width].long(), shared[:, width + 1] > 0)
        follow(self.key_embedder.parameters(), self.embedder.parameters(), self.options.key_momentum)
        if self.key_network:
            follow(self.key_network.parameters(), self.network.parameters(), self.options.key_momentum)
        super().after_update(shared[:, width + 2 :] if shared.shape[1] > width + 2 else None)

    def end_epoch(self, epoch: int) -> None:
        super().end_epoch(epoch)
        if not self.setup.is_warmup(epoch + 1):
            self.correction.update()

    def clean_probabilities(self) -> Tensor:
        return self.correction.reliability
