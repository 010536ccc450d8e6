"""Peer loss: cross-entropy, less that of images paired with unrelated labels.

Liu and Guo, "Peer Loss Functions: Learning from Noisy Labels without Knowing Noise Rates", ICML 2020.
"""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from winnow.trainer.config import MethodSettings
from winnow.trainer.methods.base import Batch, Context, CrossEntropy

_PROBABILITY_FLOOR = 1e-8  # without one, the loss falls without bound


class PeerLossSettings(MethodSettings):
    key: ClassVar[str] = "peer_loss"

    weight: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Alpha: the weight of the peer term."""


def peer_term(logits: Tensor, label_shares: Tensor) -> Tensor:
    """The cross-entropy against another sample's label, as its expectation in place of one random draw."""
    return -(label_shares * (logits.softmax(dim=1) + _PROBABILITY_FLOOR).log()).sum(dim=1)


class PeerLoss(CrossEntropy):
    settings: PeerLossSettings
    label_shares: Tensor

    def __init__(self, settings: PeerLossSettings, context: Context) -> None:
        super().__init__(settings, context)
        counts = torch.bincount(context.table.labels, minlength=context.table.class_count)
        self.register_buffer("label_shares", counts / counts.sum(), persistent=False)

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self.warming_up:
            return super().losses(logits, batch)
        weight = self.settings.weight
        return super().losses(logits, batch) | {"peer": -weight * peer_term(logits, self.label_shares)}
