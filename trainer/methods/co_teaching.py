"""Co-teaching: each of two networks learns the images that the other finds easy.

Han et al., "Co-teaching: Robust Training of Deep Neural Networks with Extremely Noisy Labels", NeurIPS 2018.
"""

from typing import ClassVar

from torch import Tensor

from winnow.trainer.config import Weight
from winnow.trainer.methods.base import Batch, Output
from winnow.trainer.methods.divergences import cross_entropy, entropy
from winnow.trainer.methods.selection import KeepRateSettings
from winnow.trainer.methods.two_networks import SmallLossPair


class CoTeachingSettings(KeepRateSettings):
    key: ClassVar[str] = "co_teaching"

    pseudo_label_weight: Weight = 0.0
    """After warm-up, the images that one network drops teach its likeliest class to the other."""
    confidence_weight: Weight = 0.0
    """The weight of a confidence penalty, the negative entropy, on both networks."""


def pseudo_label_loss(logits: Tensor, teacher_logits: Tensor, kept: Tensor) -> Tensor:
    return (kept == 0) * cross_entropy(logits, teacher_logits.argmax(dim=1))


class CoTeaching(SmallLossPair):
    settings: CoTeachingSettings

    def forward(self, batch: Batch, inputs: None) -> Output:
        settings = self.settings
        features, logits = self.network(batch.views[0])
        peer_logits = self.peer(batch.views[0])[1]
        own, peers = cross_entropy(logits, batch.targets), cross_entropy(peer_logits, batch.targets)
        kept, peer_kept = self.small_loss_weights(peers, batch), self.small_loss_weights(own, batch)
        losses = {"classification": kept * own, "peer_classification": peer_kept * peers}
        if settings.pseudo_label_weight and not self.warming_up:
            losses["pseudo_label"] = settings.pseudo_label_weight * (
                pseudo_label_loss(logits, peer_logits, kept)
                + pseudo_label_loss(peer_logits, logits, peer_kept)
            )
        if settings.confidence_weight:
            losses["confidence"] = -settings.confidence_weight * (entropy(logits) + entropy(peer_logits))
        return Output(losses, features, logits)
