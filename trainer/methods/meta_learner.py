"""What MW-Net and MLC share: a small teacher network that shapes the loss, and learns from trusted images."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from winnow.trainer.config import Count, MethodSettings, Positive
from winnow.trainer.methods.base import Batch, Context, Method, Needs, Output, Step, Traits
from winnow.trainer.methods.divergences import cross_entropy
from winnow.trainer.models.optimizer import learning_rate_factors
from winnow.trainer.runtime.device import autocast


class MetaSettings(MethodSettings):
    lr: Positive = 0.001
    """The learning rate of the teacher's own Adam."""
    trusted_images: Count = 2048
    """The most trusted images that an epoch draws and keeps decoded on the device."""
    per_class_from_val: Count = 5
    """Without a trusted split, it trusts this many of each class: reviewed ones, and up to half of `val`."""
    look_ahead: Literal["classifier", "network"] = "classifier"
    """What the imagined step moves. The papers move the whole network, at over twice the cost."""


class Trusted(NamedTuple):
    images: Tensor
    labels: Tensor


class Teacher(nn.Module):
    """Detached features, logits and targets in; each image's loss out."""

    def state(self) -> dict[str, nn.Module]:
        raise NotImplementedError

    def constrain(self) -> None:
        """After each of its updates."""


class MetaLearner(Method):
    settings: MetaSettings
    traits = Traits(mixable=True, needs_trusted=True)

    def __init__(self, settings: MetaSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.network = context.new_network()
        # Hidden from the main optimizer, which would teach it to make the training loss small.
        self.teacher = self.new_teacher().requires_grad_(False)
        self._optimizer = torch.optim.Adam(self.teacher.parameters(), self.settings.lr, fused=True)
        factors = learning_rate_factors(self.network, context.head_lr_factor)
        part = self.network if self.settings.look_ahead == "network" else self.network.classifier
        moved = factors.keys() & set(part.parameters())
        self._factors = {name: factors[p] for name, p in self.network.named_parameters() if p in moved}

    def new_teacher(self) -> Teacher:
        raise NotImplementedError

    @property
    def needs(self) -> Needs:
        # The batch and the trusted batch, and for a whole network's look-ahead both backward passes.
        passes = 4 if self.settings.look_ahead == "network" else 2
        return Needs(forward_passes=passes, optimizers=[self._optimizer])

    def state(self) -> dict[str, Any]:
        return super().state() | {"teacher": self.teacher.state()}

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        if not self.warming_up:
            count = self.settings.trusted_images
            self._trusted_images, self._trusted_labels = self.context.trusted_images(epoch, count)

    def prepare(self, batch: Batch, step: Step) -> Trusted | None:
        if self.warming_up:
            return None
        chosen = (step.uniform("trusted") * len(self._trusted_labels)).long()
        trusted = Trusted(self._trusted_images[chosen], self._trusted_labels[chosen])
        self._update_teacher(self.teacher_gradients(batch, *trusted, step.lr))
        return trusted

    def forward(self, batch: Batch, inputs: Trusted | None) -> Output:
        features, logits = self.network(batch.views[0])
        if self.warming_up:
            return Output({"classification": cross_entropy(logits, batch.targets)}, features, logits)
        with autocast(logits.device, False):
            losses = self.teacher(features.detach(), logits, batch.targets)
        return Output({"classification": losses}, features, logits)

    def teacher_gradients(
        self, batch: Batch, images: Tensor, labels: Tensor, lr: float
    ) -> tuple[Tensor, ...]:
        """Of the loss on trusted images, through one imagined step of SGD on the batch."""
        teacher = {name: p.detach().requires_grad_() for name, p in self.teacher.named_parameters()}
        weights = {name: p.detach() for name, p in self.network.named_parameters()}
        moved = {name: weights[name].requires_grad_() for name in self._factors}
        features, logits = self._run_with(weights, batch.views[0])
        losses = functional_call(self.teacher, teacher, (features.detach(), logits, batch.targets))
        loss = (losses * batch.mask).sum() / batch.mask.sum().clamp(min=1)
        slopes = torch.autograd.grad(loss, moved, create_graph=True, materialize_grads=True)
        stepped = {name: weights[name] - lr * factor * slopes[name] for name, factor in self._factors.items()}
        trusted_loss = cross_entropy(
            _without_shift(self._run_with(weights | stepped, images)[1]), labels
        ).mean()
        return torch.autograd.grad(trusted_loss, list(teacher.values()))

    def _run_with(self, weights: dict[str, Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
        """On copies of BatchNorm's statistics. Fused attention has no second derivative."""
        buffers = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        with autocast(images.device, self.context.bf16), sdpa_kernel(SDPBackend.MATH):
            # Tied, a layer that has two names would be swapped twice, and not get its own weights back.
            return functional_call(self.network, weights | buffers, (images,), tie_weights=False)

    def _update_teacher(self, gradients: tuple[Tensor, ...]) -> None:
        ranks = self.context.ranks
        mean = ranks.sum(torch.cat([gradient.flatten() for gradient in gradients])) / ranks.world_size
        parts = mean.split([gradient.numel() for gradient in gradients])
        for parameter, part in zip(self.teacher.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)
        self._optimizer.found_inf = (~mean.isfinite().all()).float()  # type: ignore[attr-defined]
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.teacher.constrain()


def _without_shift(logits: Tensor) -> Tensor:
    """The same values, but no gradient for a change that moves every image's logits alike.

    Pooled features share a large mean, so a step mostly shifts whole classes. The teacher would learn to undo
    the classifier's passing bias, which wrong labels do as well as right ones.
    """
    mean = logits.mean(dim=0)
    return logits - mean + mean.detach()
