"""What MW-Net and MLC share: a small teacher network that shapes the loss, and learns from trusted images."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from data_pipelines.errors import WinnowError
from data_pipelines.index import Samples, Split
from data_pipelines.order import sequential_plan
from data_pipelines.randomness import keyed_rng
from data_pipelines.views import DRAWS_PER_VIEW
from trainer.config import Count, MethodSettings, Positive
from trainer.hardware import autocast
from trainer.methods.base import Batch, Draws, Method, Output, Setup
from trainer.methods.divergences import cross_entropy
from trainer.optimizer import learning_rate_factors


class MetaSettings(MethodSettings):
    lr: Positive = 0.001
    """The learning rate of the teacher's own Adam."""
    trusted_images: Count = 2048
    """The most trusted images that an epoch draws and keeps decoded on the device."""


class MetaLearner(Method):
    """A subclass supplies `teacher`: detached features, logits and targets in, each image's loss out."""

    settings: ClassVar[type[MetaSettings]]
    mixable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.options = setup.recipe.section(self.settings)
        self.network = setup.new_network()
        # Hidden from the main optimizer, which would teach it to make the training loss small.
        self.teacher = self.new_teacher().requires_grad_(False)
        self._optimizer = torch.optim.Adam(self.teacher.parameters(), self.options.lr, fused=True)
        factors = learning_rate_factors(self.network, setup.recipe.optimizer)
        self._factors = {name: factors[p] for name, p in self.network.named_parameters() if p in factors}

    def new_teacher(self) -> nn.Module:
        raise NotImplementedError

    @classmethod
    def check(cls, splits: dict[Split, Samples]) -> None:
        if not len(splits["trusted"]):
            raise WinnowError(
                "This method learns from a few images whose labels are known to be right, and the data has "
                "none. Put about five for each class in a trusted/ folder beside train/, or pack them with "
                "`winnow pack --trusted SOURCE`."
            )

    @property
    def footprint(self) -> int:
        return 4  # the batch, its backward pass, the trusted batch, and the second backward pass

    @property
    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        return [self._optimizer]

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        if not self.warming_up:
            self._trusted_images, self._trusted_labels = decode_trusted(
                self.setup, epoch, self.options.trusted_images
            )

    def begin_step(self, lr: float) -> None:
        self._lr = lr

    def prepare(self, batch: Batch, draws: Draws) -> Batch:
        if not self.warming_up:
            chosen = (draws.uniform("trusted") * len(self._trusted_labels)).long()
            self._update_teacher(
                self.teacher_gradients(batch, self._trusted_images[chosen], self._trusted_labels[chosen])
            )
        return batch

    def forward(self, batch: Batch) -> Output:
        features, logits = self.network(batch.views[0])
        if self.warming_up:
            return Output({"classification": cross_entropy(logits, batch.targets)}, features, logits)
        with autocast(logits.device, False):
            losses = self.teacher(features.detach(), logits, batch.targets)
        return Output({"classification": losses}, features, logits)

    def teacher_gradients(self, batch: Batch, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Of the loss on trusted images, through one imagined step of SGD on the batch."""
        teacher = {name: p.detach().requires_grad_() for name, p in self.teacher.named_parameters()}
        weights = {name: self.network.get_parameter(name).detach().requires_grad_() for name in self._factors}
        features, logits = self._run_with(weights, batch.views[0])
        losses = functional_call(self.teacher, teacher, (features.detach(), logits, batch.targets))
        loss = (losses * batch.mask).sum() / batch.mask.sum().clamp(min=1)
        slopes = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        stepped = {
            name: weights[name] - self._lr * factor * slopes[name] for name, factor in self._factors.items()
        }
        trusted_loss = cross_entropy(self._run_with(stepped, images)[1], labels).mean()
        return torch.autograd.grad(trusted_loss, list(teacher.values()))

    def _run_with(self, weights: dict[str, Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
        """On copies of BatchNorm's statistics. Fused attention has no second derivative."""
        buffers = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        with autocast(images.device, self.setup.passes.bf16), sdpa_kernel(SDPBackend.MATH):
            return functional_call(self.network, weights | buffers, (images,))

    def _update_teacher(self, gradients: tuple[Tensor, ...]) -> None:
        ranks = self.setup.ranks
        mean = ranks.sum(torch.cat([gradient.flatten() for gradient in gradients])) / ranks.world_size
        parts = mean.split([gradient.numel() for gradient in gradients])
        for parameter, part in zip(self.teacher.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)
        self._optimizer.found_inf = (~mean.isfinite().all()).float()  # type: ignore[attr-defined]
        self._optimizer.step()
        self._optimizer.zero_grad()


def decode_trusted(setup: Setup, epoch: int, limit: int) -> tuple[Tensor, Tensor]:
    """An epoch's trusted images and labels, the same on every rank. Held whole, so no step waits for them."""
    recipe, passes, trusted = setup.recipe, setup.passes, setup.splits["trusted"]
    rng = keyed_rng("trusted", recipe.seed, epoch)
    samples = trusted[np.sort(rng.permutation(len(trusted))[:limit])]
    plan = sequential_plan(len(samples), min(passes.batch_size, len(samples)), 0, 1)
    draws = rng.random((len(plan), 1, plan.rows.shape[1], DRAWS_PER_VIEW))
    framing = replace(passes.framing, zoom=recipe.data.zoom, flip=recipe.data.flip)
    batches = list(passes.loader.batches(samples, plan, framing, lambda step: draws[step]))
    rows = torch.cat([images.rows[images.mask] for images in batches])
    if not len(rows):
        raise WinnowError("Every trusted image is damaged. Restore the shards named above.")
    labels = torch.tensor(samples.label, dtype=torch.long, device=rows.device)[rows]
    return torch.cat([images.views[0][images.mask] for images in batches]), labels
