"""Symmetric cross-entropy: cross-entropy plus its reverse.

Wang et al., "Symmetric Cross Entropy for Robust Learning with Noisy Labels", ICCV 2019.
"""

from typing import ClassVar

from torch import Tensor

from winnow.trainer.config import MethodSettings, Weight
from winnow.trainer.methods.base import Batch, CrossEntropy
from winnow.trainer.methods.divergences import cross_entropy

_TARGET_FLOOR = 1e-4


class SYMSettings(MethodSettings):
    key: ClassVar[str] = "sym"

    forward_weight: Weight = 0.1
    """Alpha: the weight of cross-entropy."""
    reverse_weight: Weight = 1.0
    """Beta: the weight of reverse cross-entropy."""


def reverse_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -(logits.softmax(dim=1) * targets.clamp(min=_TARGET_FLOOR).log()).sum(dim=1)


class SYM(CrossEntropy):
    settings: SYMSettings

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self.warming_up:
            return super().losses(logits, batch)
        settings = self.settings
        return {
            "classification": settings.forward_weight * cross_entropy(logits, batch.targets),
            "reverse": settings.reverse_weight * reverse_cross_entropy(logits, batch.targets),
        }
