"""SNSCL: label correction and a contrastive loss, added to any base method.

"Combating Noisy Labels with Stochastic Noise-Tolerated Supervised Contrastive Learning". Equation numbers in
this package are that paper's.
"""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from winnow.data_pipelines.loading.augment import STRONG_DRAWS, strong_augment
from winnow.trainer.methods.base import Batch, Method, Metrics, Needs, Output, Step
from winnow.trainer.methods.extension import Extension
from winnow.trainer.methods.snscl.correction import Correction, MixtureCorrection
from winnow.trainer.methods.snscl.loss import contrastive_loss
from winnow.trainer.methods.snscl.queue import ClassQueue
from winnow.trainer.methods.snscl.settings import SNSCLSettings
from winnow.trainer.methods.snscl.stochastic import Embedder


class Inputs(NamedTuple):
    targets: Tensor  # corrected
    admitted: Tensor  # whether each image's key may enter the queue
    feature_noise: Tensor  # [images, 2, features]: Equation 7's epsilon, for the query and the key
    strong_draws: Tensor | None
    of_base: Any


class SNSCL(Extension):
    settings: SNSCLSettings
    contrasting: Tensor

    def __init__(self, settings: SNSCLSettings, base: Method, correction: Correction | None = None) -> None:
        super().__init__(settings, base)
        table = self.context.table
        self.correction = correction or MixtureCorrection(settings, table)
        self.queue = ClassQueue(table.class_count, settings.queue_size, settings.projection_size)
        self.embedder = Embedder(self.network.feature_size, settings)
        self.key_embedder = copy.deepcopy(self.embedder).requires_grad_(False)
        self.key_network = (
            copy.deepcopy(self.network).requires_grad_(False) if settings.momentum_backbone else None
        )
        # A tensor, so that the end of warm-up compiles nothing anew.
        self.register_buffer("contrasting", torch.zeros(()), persistent=False)
        self._correct, self._push = self.context.compiled(correct), self.context.compiled(self.queue.push)

    @property
    def needs(self) -> Needs:
        views = 2 if self.key_network or self.settings.augmentation == "strong" else 1
        return self.base.needs._replace(views=max(self.base.needs.views, views))

    def metrics(self) -> Metrics:
        return Metrics(self.correction.reliability, float(self.queue.filled.float().mean()))

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "correction": self.correction.state(),
            "queue": self.queue.state(),
            "embedder": self.embedder.state(),
            "key_embedder": self.key_embedder.state(),
            "key_network": self.key_network.model if self.key_network else {},
        }

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.contrasting.fill_(not self.warming_up)

    def prepare(self, batch: Batch, step: Step) -> Inputs:
        settings = self.settings
        targets, admitted = self._correct(batch, self.correction, settings, step.uniform("admission"))
        return Inputs(
            targets,
            admitted,
            step.normal("stochastic", 2, self.network.feature_size),
            step.uniform("query_augmentation", STRONG_DRAWS) if settings.augmentation == "strong" else None,
            self.base.prepare(batch._replace(targets=targets), step),
        )

    def forward(self, batch: Batch, inputs: Inputs) -> Output:
        settings = self.settings
        output = self.base(batch._replace(targets=inputs.targets), inputs.of_base)
        features = output.features
        if inputs.strong_draws is not None:
            features, _ = self.network(strong_augment(batch.views[1], inputs.strong_draws))
        query_noise, key_noise = inputs.feature_noise.unbind(dim=1)
        queries, kl = self.embedder(features, query_noise)
        with torch.no_grad():
            key_features = self.key_network(batch.views[1])[0] if self.key_network else output.features
            keys, _ = self.key_embedder(key_features, key_noise)

        # A target's sum is the chance that its image belongs to any class.
        classes, in_distribution = inputs.targets.argmax(dim=1), inputs.targets.sum(dim=1)
        contrast = contrastive_loss(
            queries, classes, self.queue.keys, self.queue.filled, settings.temperature
        )
        losses = {
            "contrastive": self.contrasting * settings.contrastive_weight * in_distribution * contrast,
            "kl": self.contrasting * settings.kl_weight * kl,
        }
        admitted = inputs.admitted & (self.contrasting > 0) & keys.isfinite().all(dim=1)
        shared = {"keys": keys, "key_classes": classes, "keys_admitted": admitted}
        return output._replace(losses=output.losses | losses, shared=(output.shared or {}) | shared)

    def after_update(self, shared: dict[str, Tensor]) -> None:
        self._push(shared["keys"], shared["key_classes"], shared["keys_admitted"])
        follow(self.key_embedder.parameters(), self.embedder.parameters(), self.settings.key_momentum)
        if self.key_network:
            follow(self.key_network.parameters(), self.network.parameters(), self.settings.key_momentum)
        super().after_update(shared)

    def end_epoch(self, epoch: int) -> None:
        super().end_epoch(epoch)
        if epoch + 1 >= self.context.warmup_epochs:
            self.correction.update()


def correct(
    batch: Batch, correction: Correction, settings: SNSCLSettings, draws: Tensor
) -> tuple[Tensor, Tensor]:
    """Each image's target, and whether its key may enter the queue."""
    targets = correction.targets(batch) if settings.correct_labels else batch.targets
    is_chosen = draws < correction.weights(batch.rows)
    return targets, batch.mask & is_chosen if settings.weighted_queue else batch.mask


@torch.no_grad()
def follow(averages: Iterable[Tensor], sources: Iterable[Tensor], momentum: float) -> None:
    """Move a momentum copy a step towards its source."""
    torch._foreach_lerp_(list(averages), list(sources), 1 - momentum)
