"""SFT: drop the images whose prediction strays from their label.

Wei et al., "Self-Filtering: A Noise-Aware Sample Selection for Label Noise with Confidence Penalization",
ECCV 2022.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from winnow.trainer.config import MethodSettings, Share, Weight
from winnow.trainer.methods.base import Batch, Context, CrossEntropy, Output, Step
from winnow.trainer.methods.divergences import cross_entropy
from winnow.trainer.methods.selection import mean_weights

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
    settings: SFTSettings
    history: Tensor  # predicted classes, oldest first

    def __init__(self, settings: SFTSettings, context: Context) -> None:
        super().__init__(settings, context)
        shape = (len(context.table), self.settings.memory)
        self.register_buffer("history", torch.full(shape, _NOT_YET, dtype=torch.int32))

    def state(self) -> dict[str, Any]:
        return super().state() | {"history": self.history}

    def prepare(self, batch: Batch, step: Step) -> Tensor:
        # A label that SNSCL has corrected is the network's own prediction, and would always pass.
        return is_steady(self.history[batch.rows], batch.labels)

    def forward(self, batch: Batch, steady: Tensor) -> Output:
        settings = self.settings
        features, logits = self.network(batch.views[0])
        classification = cross_entropy(logits, batch.targets)
        if self.warming_up:
            penalty = settings.warmup_weight * runner_up_penalty(logits, settings.margin)
        else:
            weights = mean_weights(steady, batch.mask, self.context.ranks)
            classification = weights * classification
            penalty = weights * (
                settings.weight * unlikely_class_penalty(logits, batch.targets, settings.margin)
            )
        return Output({"classification": classification, "confidence": penalty}, features, logits)

    def end_epoch(self, epoch: int) -> None:
        self.history.copy_(torch.cat([self.history[:, 1:], self.context.table.predicted[:, None]], dim=1))
