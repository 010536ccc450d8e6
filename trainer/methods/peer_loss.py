"""Peer loss: cross-entropy, less that of images paired with unrelated labels.

Liu and Guo, "Peer Loss Functions: Learning from Noisy Labels without Knowing Noise Rates", ICML 2020.
"""

from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from winnow.trainer.config import MethodSettings, Positive, Recipe
from winnow.trainer.methods.base import Batch, Context, CrossEntropy


class PeerLossSettings(MethodSettings):
    key: ClassVar[str] = "peer_loss"

    weight: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Alpha: the weight of the peer term."""
    floor: Positive = 0.05
    """Added to each probability before its logarithm, in both terms."""


def bounded_cross_entropy(logits: Tensor, targets: Tensor, floor: float) -> Tensor:
    """Unbounded, the peer term falls for ever, and a wrong label keeps its full pull however unlikely."""
    return -(targets * (logits.softmax(dim=1) + floor).log()).sum(dim=1)


class PeerLoss(CrossEntropy):
    settings: PeerLossSettings
    label_shares: Tensor

    def __init__(self, settings: PeerLossSettings, context: Context) -> None:
        super().__init__(settings, context)
        counts = torch.bincount(context.table.labels, minlength=context.table.class_count)
        self.register_buffer("label_shares", counts / counts.sum(), persistent=False)

    @classmethod
    def from_recipe(cls, recipe: Recipe, context: Context) -> Self:
        method = super().from_recipe(recipe, context)
        if recipe.data.balance_classes:  # a peer is another sample of the batch
            is_drawn = method.label_shares > 0
            method.label_shares.copy_(is_drawn / is_drawn.sum())
        return method

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self.warming_up:
            return super().losses(logits, batch)
        weight, floor = self.settings.weight, self.settings.floor
        return {
            "classification": bounded_cross_entropy(logits, batch.targets, floor),
            # Against another sample's label, as its expectation in place of one random draw.
            "peer": -weight * bounded_cross_entropy(logits, self.label_shares, floor),
        }
