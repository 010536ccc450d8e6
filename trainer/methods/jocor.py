"""JoCoR (Wei et al., 2020): two networks learn the images on which they are right and agree."""

from typing import ClassVar

from torch import Tensor

from trainer.config import Share
from trainer.methods.base import Batch, Output
from trainer.methods.divergences import cross_entropy, symmetric_kl
from trainer.methods.selection import KeepRateSettings
from trainer.methods.two_networks import SmallLossPair


class JoCoRSettings(KeepRateSettings):
    key: ClassVar[str] = "jocor"

    agreement: Share = 0.1
    """Lambda: the share of the loss that asks the two networks to agree."""


def joint_loss(logits: Tensor, peer_logits: Tensor, targets: Tensor, agreement: float) -> Tensor:
    supervised = cross_entropy(logits, targets) + cross_entropy(peer_logits, targets)
    return (1 - agreement) * supervised + agreement * symmetric_kl(logits, peer_logits)


class JoCoR(SmallLossPair):
    settings = JoCoRSettings

    def forward(self, batch: Batch) -> Output:
        features, logits = self.network(batch.views[0])
        agreement = self.setup.recipe.section(JoCoRSettings).agreement
        joint = joint_loss(logits, self.peer(batch.views[0])[1], batch.targets, agreement)
        return Output({"classification": self.small_loss_weights(joint, batch) * joint}, features, logits)
