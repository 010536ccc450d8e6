"""The confidence penalty: cross-entropy, less the prediction's entropy.

Pereyra et al., "Regularizing Neural Networks by Penalizing Confident Output Distributions", 2017.
"""

from typing import ClassVar

from torch import Tensor

from winnow.trainer.config import MethodSettings, Weight
from winnow.trainer.methods.base import Batch, CrossEntropy
from winnow.trainer.methods.divergences import entropy


class ConfidencePenaltySettings(MethodSettings):
    key: ClassVar[str] = "confidence_penalty"

    weight: Weight = 0.1
    """Beta: the weight of the negative entropy."""


class ConfidencePenalty(CrossEntropy):
    settings: ConfidencePenaltySettings

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        weight = self.settings.weight
        return super().losses(logits, batch) | {"confidence": -weight * entropy(logits)}
