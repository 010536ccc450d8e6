"""Self-filtering (Wei et al., 2022): drop the images whose prediction strays from their label."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from trainer.config import MethodSettings, Share, Weight
from trainer.methods.base import Batch, CrossEntropy, Draws, Setup
from trainer.methods.divergences import cross_entropy
from trainer.methods.selection import mean_weights

_NOT_YET = -1


class SFTSettings(MethodSettings):
    key: ClassVar[str] = "sft"

    memory: Annotated[int, Field(ge=2)] = 3
    """Epochs of predictions to remember."""
    margin: Share = 0.2
    """A class with less than this share of the label's probability is pulled up."""
    warmup_weight: Weight = 1.0
    """The weight of the penalty on confidence during warm-up."""
    weight: Weight = 0.1
    """The weight of the penalty on confidence afterwards."""


def is_steady(history: Tensor, classes: Tensor) -> Tensor:
    """Whether the latest prediction is right, and none that is remembered turned from right to wrong."""
    right = history == classes[:, None]
    fluctuated = (right[:, :-1] & ~right[:, 1:]).any(dim=1)
    return (right[:, -1] & ~fluctuated) | (history[:, -1] == _NOT_YET)


def runner_up_penalty(logits: Tensor, margin: float) -> Tensor:
    """Pull the second most likely class up, when it is far behind the first."""
    first, second = logits.log_softmax(dim=1).topk(2, dim=1).values.unbind(dim=1)
    return -(margin - (second - first).detach().exp()).relu() * second


def unlikely_class_penalty(logits: Tensor, targets: Tensor, margin: float) -> Tensor:
    """Pull up every class that is far behind the label."""
    probabilities = logits.detach().softmax(dim=1)
    labelled = (probabilities * targets).sum(dim=1, keepdim=True).clamp(min=1e-12)
    return cross_entropy(logits, (margin - probabilities / labelled).relu()) / (logits.shape[1] - 1)


class SFT(CrossEntropy):
    settings = SFTSettings
    history: Tensor  # predicted classes, oldest first; not right-or-wrong, because SNSCL changes labels

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.options = setup.recipe.section(SFTSettings)
        shape = (len(setup.table), self.options.memory)
        self.register_buffer("history", torch.full(shape, _NOT_YET, dtype=torch.int32))

    def prepare(self, batch: Batch, draws: Draws) -> Batch:
        steady = is_steady(self.history[batch.rows], batch.targets.argmax(dim=1))
        return batch._replace(extra=batch.extra | {"steady": steady})

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        options = self.options
        if self.warming_up:
            penalty = options.warmup_weight * runner_up_penalty(logits, options.margin)
            return super().losses(logits, batch) | {"confidence": penalty}
        weights = mean_weights(batch.extra["steady"], batch.mask, self.setup.ranks)
        penalty = options.weight * unlikely_class_penalty(logits, batch.targets, options.margin)
        return {
            "classification": weights * cross_entropy(logits, batch.targets),
            "confidence": weights * penalty,
        }

    def end_epoch(self, epoch: int) -> None:
        self.history.copy_(torch.cat([self.history[:, 1:], self.setup.table.predicted[:, None]], dim=1))
