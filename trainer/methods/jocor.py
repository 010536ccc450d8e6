"""JoCoR: two networks learn the images on which they are right and agree.

Wei et al., "Combating Noisy Labels by Agreement: A Joint Training Method with Co-Regularization", CVPR 2020.
"""

from typing import ClassVar

from torch import Tensor

from winnow.trainer.config import Share
from winnow.trainer.methods.base import Batch, Output
from winnow.trainer.methods.divergences import cross_entropy, symmetric_kl
from winnow.trainer.methods.selection import KeepRateSettings
from winnow.trainer.methods.two_networks import SmallLossPair


class JoCoRSettings(KeepRateSettings):
    key: ClassVar[str] = "jocor"

    agreement: Share = 0.1
    """Lambda: the share of the loss that asks the two networks to agree."""


def joint_loss(logits: Tensor, peer_logits: Tensor, targets: Tensor, agreement: float) -> Tensor:
    supervised = cross_entropy(logits, targets) + cross_entropy(peer_logits, targets)
    return (1 - agreement) * supervised + agreement * symmetric_kl(logits, peer_logits)


class JoCoR(SmallLossPair):
    settings: JoCoRSettings

    def forward(self, batch: Batch, inputs: None) -> Output:
        features, logits = self.network(batch.views[0])
        agreement = self.settings.agreement
        joint = joint_loss(logits, self.peer(batch.views[0])[1], batch.targets, agreement)
        return Output({"classification": self.small_loss_weights(joint, batch) * joint}, features, logits)
