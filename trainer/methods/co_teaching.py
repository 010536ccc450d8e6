"""Co-teaching: each of two networks learns the images that the other finds easy.

Han et al., "Co-teaching: Robust Training of Deep Neural Networks with Extremely Noisy Labels", NeurIPS 2018.
"""

from typing import ClassVar

from winnow.trainer.methods.base import Batch, Output
from winnow.trainer.methods.divergences import cross_entropy
from winnow.trainer.methods.selection import KeepRateSettings
from winnow.trainer.methods.two_networks import SmallLossPair


class CoTeachingSettings(KeepRateSettings):
    key: ClassVar[str] = "co_teaching"


class CoTeaching(SmallLossPair):
    settings: CoTeachingSettings

    def forward(self, batch: Batch, inputs: None) -> Output:
        features, logits = self.network(batch.views[0])
        own = cross_entropy(logits, batch.targets)
        peers = cross_entropy(self.peer(batch.views[0])[1], batch.targets)
        losses = {
            "classification": self.small_loss_weights(peers, batch) * own,
            "peer_classification": self.small_loss_weights(own, batch) * peers,
        }
        return Output(losses, features, logits)
