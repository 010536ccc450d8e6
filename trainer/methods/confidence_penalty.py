"""The confidence penalty (Pereyra et al., 2017): cross-entropy, less the prediction's entropy."""

from typing import ClassVar

from torch import Tensor

from trainer.config import MethodSettings, Weight
from trainer.methods.base import Batch, CrossEntropy
from trainer.methods.divergences import entropy


class ConfidencePenaltySettings(MethodSettings):
    key: ClassVar[str] = "confidence_penalty"

    weight: Weight = 0.1
    """Beta: the weight of the negative entropy."""


class ConfidencePenalty(CrossEntropy):
    settings = ConfidencePenaltySettings

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        weight = self.setup.recipe.section(ConfidencePenaltySettings).weight
        return super().losses(logits, batch) | {"confidence": -weight * entropy(logits)}
