"""Label smoothing: a share of each label is spread over all classes.

Lukasik et al., "Does Label Smoothing Mitigate Label Noise?", ICML 2020.
"""

from typing import ClassVar

from torch import Tensor

from winnow.trainer.config import MethodSettings, Share
from winnow.trainer.methods.base import Batch, CrossEntropy
from winnow.trainer.methods.divergences import cross_entropy, smooth


class LabelSmoothingSettings(MethodSettings):
    key: ClassVar[str] = "label_smoothing"

    amount: Share = 0.1
    """The share of each label that is spread over all classes."""


class LabelSmoothing(CrossEntropy):
    settings: LabelSmoothingSettings

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        amount = self.settings.amount
        return {"classification": cross_entropy(logits, smooth(batch.targets, amount))}
