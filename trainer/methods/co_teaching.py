"""Co-teaching (Han et al., 2018): each of two networks learns the images that the other finds easy."""

from typing import ClassVar

from trainer.methods.base import Batch, Output
from trainer.methods.divergences import cross_entropy
from trainer.methods.selection import KeepRateSettings
from trainer.methods.two_networks import SmallLossPair


class CoTeachingSettings(KeepRateSettings):
    key: ClassVar[str] = "co_teaching"


class CoTeaching(SmallLossPair):
    settings = CoTeachingSettings

    def forward(self, batch: Batch) -> Output:
        features, logits = self.network(batch.views[0])
        own = cross_entropy(logits, batch.targets)
        peers = cross_entropy(self.peer(batch.views[0])[1], batch.targets)
        losses = {
            "classification": self.small_loss_weights(peers, batch) * own,
            "peer_classification": self.small_loss_weights(own, batch) * peers,
        }
        return Output(losses, features, logits)
