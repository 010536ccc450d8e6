"""What methods that train two networks side by side share. The first network is the one delivered."""

from typing import Any

import torch
from torch import Tensor

from winnow.trainer.config import MethodSettings
from winnow.trainer.methods.base import Batch, Context, Method, Needs, Traits
from winnow.trainer.methods.selection import KeepRateSettings, keep_rate, mean_weights, small_losses


class TwoNetworks(Method):
    def __init__(self, settings: MethodSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.network, self.peer = context.new_network(), context.new_network()

    @property
    def needs(self) -> Needs:
        return Needs(forward_passes=2)

    def state(self) -> dict[str, Any]:
        return super().state() | {"peer": self.peer.model}


class SmallLossPair(TwoNetworks):
    """Two networks that learn only from the images with the smallest losses."""

    settings: KeepRateSettings
    traits = Traits(mixable=True)
    keep_rate: Tensor

    def __init__(self, settings: KeepRateSettings, context: Context) -> None:
        super().__init__(settings, context)
        # A tensor, so that a new rate compiles nothing anew.
        self.register_buffer("keep_rate", torch.ones(()), persistent=False)

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.keep_rate.fill_(keep_rate(self.context, self.settings, epoch))

    def small_loss_weights(self, losses: Tensor, batch: Batch) -> Tensor:
        ranks = self.context.ranks
        return mean_weights(small_losses(losses, batch.mask, self.keep_rate, ranks), batch.mask, ranks)
