"""MLC: learn a corrected label from the features and the given one.

Zheng et al., "Meta Label Correction for Noisy Label Learning", AAAI 2021.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from winnow.trainer.config import Positive, Weight
from winnow.trainer.methods.base import Batch, Context, Output
from winnow.trainer.methods.divergences import cross_entropy, smooth
from winnow.trainer.methods.meta_learner import MetaLearner, MetaSettings, Teacher, Trusted

_LABEL_SIZE = 128
_HIDDEN_SIZE = 256
_INITIAL_DOUBT = 0.5  # with less, the softmax is too saturated to leave the given label in a short run
_DEVIATION_FLOOR = 0.1
_CLASSES_FOR_FULL_RATE = 80


class MLCSettings(MetaSettings):
    key: ClassVar[str] = "mlc"

    lr: Positive = 0.001
    """The learning rate of the teacher's own Adam, from 80 classes up. With fewer it falls in proportion."""
    trusted_weight: Weight = 0.3
    """The weight of the classifier's own loss on trusted images."""


class CorrectedLoss(Teacher):
    def __init__(self, feature_size: int, class_count: int) -> None:
        super().__init__()
        self.embed = nn.Linear(class_count, _LABEL_SIZE, bias=False)  # an embedding that takes soft labels
        self.hidden = nn.Sequential(
            nn.Linear(feature_size + _LABEL_SIZE, _HIDDEN_SIZE),
            nn.Tanh(),
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.Tanh(),
        )
        self.output = nn.Linear(_HIDDEN_SIZE, class_count, bias=False)
        nn.init.zeros_(self.output.weight)

    def state(self) -> dict[str, nn.Module]:
        return {"embed": self.embed, "hidden": self.hidden, "output": self.output}

    def corrected_labels(self, features: Tensor, targets: Tensor) -> Tensor:
        """They start at the given ones. From a random start, a short run ends before they mean anything."""
        # Their shared mean would drown what tells images apart.
        features = (features - features.mean(dim=0)) / (features.std(dim=0) + _DEVIATION_FLOOR)
        change = self.output(self.hidden(torch.cat([features, self.embed(targets)], dim=1)))
        change = change - change.mean(dim=0)  # the look-ahead would never notice whole classes drifting
        return (smooth(targets, _INITIAL_DOUBT).log() + change).softmax(dim=1)

    def forward(self, features: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, self.corrected_labels(features, targets))


class MLC(MetaLearner):
    settings: MLCSettings

    def __init__(self, settings: MLCSettings, context: Context) -> None:
        # Few classes have few trusted images, which a fast teacher would learn by heart.
        share = min(1, context.table.class_count / _CLASSES_FOR_FULL_RATE)
        super().__init__(settings.model_copy(update={"lr": share * settings.lr}), context)

    def new_teacher(self) -> Teacher:
        return CorrectedLoss(self.network.feature_size, self.context.table.class_count)

    def forward(self, batch: Batch, inputs: Trusted | None) -> Output:
        output = super().forward(batch, inputs)
        if inputs is not None and (weight := self.settings.trusted_weight):
            output.losses["trusted"] = weight * cross_entropy(self.network(inputs.images)[1], inputs.labels)
        return output
