"""Generalised cross-entropy: a loss between cross-entropy and the mean absolute error.

Zhang and Sabuncu, "Generalized Cross Entropy Loss for Training Deep Neural Networks with Noisy Labels",
NeurIPS 2018.
"""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from winnow.trainer.config import MethodSettings
from winnow.trainer.methods.base import Batch, CrossEntropy


class GCESettings(MethodSettings):
    key: ClassVar[str] = "gce"

    q: Annotated[float, Field(gt=0, le=1)] = 0.7
    """Near 0 the loss is cross-entropy; at 1 it is the mean absolute error."""


def generalised_cross_entropy(logits: Tensor, targets: Tensor, q: float) -> Tensor:
    """(1 - p^q) / q, averaged over a soft target's classes."""
    powers = (q * logits.log_softmax(dim=1)).exp()  # `p ** q` has no finite gradient at zero
    return (targets * (1 - powers)).sum(dim=1) / q


class GCE(CrossEntropy):
    settings: GCESettings

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self.warming_up:  # the gradient shrinks with p^q, so a new head over many classes barely moves
            return super().losses(logits, batch)
        q = self.settings.q
        return {"classification": generalised_cross_entropy(logits, batch.targets, q)}
