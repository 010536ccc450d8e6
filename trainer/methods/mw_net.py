"""MW-Net: learn how much each image counts, as a function of its loss.

Shu et al., "Meta-Weight-Net: Learning an Explicit Mapping for Sample Weighting", NeurIPS 2019.
"""

from typing import ClassVar

from torch import Tensor, nn

from winnow.trainer.methods.divergences import cross_entropy
from winnow.trainer.methods.meta_learner import MetaLearner, MetaSettings, Teacher

_HIDDEN_SIZE = 100


class MWNetSettings(MetaSettings):
    key: ClassVar[str] = "mw_net"


class WeightedLoss(Teacher):
    def __init__(self) -> None:
        super().__init__()
        hidden, output = nn.Linear(1, _HIDDEN_SIZE), nn.Linear(_HIDDEN_SIZE, 1)
        hidden.weight.data.abs_()
        nn.init.zeros_(output.weight)  # every image starts with the same weight
        self.weigh = nn.Sequential(hidden, nn.ReLU(), output, nn.Sigmoid())

    def constrain(self) -> None:
        """A larger loss never weighs more. A teacher that starts out that way may never come back."""
        self.weigh.get_parameter("0.weight").clamp_(min=0)
        self.weigh.get_parameter("2.weight").clamp_(max=0)

    def state(self) -> dict[str, nn.Module]:
        return {"weigh": self.weigh}

    def forward(self, features: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        losses = cross_entropy(logits, targets)
        weights = self.weigh(losses.detach()[:, None])[:, 0]
        # Otherwise the teacher only learns that a larger step helps, and gives every image full weight.
        return weights / (weights.mean() + 1e-8) * losses


class MWNet(MetaLearner):
    settings: MWNetSettings

    def new_teacher(self) -> Teacher:
        return WeightedLoss()
