"""What methods that train two networks side by side share. The first network is the one delivered."""

from typing import ClassVar

import torch
from torch import Tensor

from trainer.methods.base import Batch, Method, Setup
from trainer.methods.selection import KeepRateSettings, keep_rate, mean_weights, small_losses


class TwoNetworks(Method):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network, self.peer = setup.new_network(), setup.new_network()

    @property
    def footprint(self) -> int:
        return 2


class SmallLossPair(TwoNetworks):
    """Two networks that learn only from the images with the smallest losses."""

    settings: ClassVar[type[KeepRateSettings]]
    mixable = True
    keep_rate: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # A tensor, so that a new rate compiles nothing anew.
        self.register_buffer("keep_rate", torch.ones(()), persistent=False)

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.keep_rate.fill_(keep_rate(self.setup, self.setup.recipe.section(self.settings), epoch))

    def small_loss_weights(self, losses: Tensor, batch: Batch) -> Tensor:
        ranks = self.setup.ranks
        return mean_weights(small_losses(losses, batch.mask, self.keep_rate, ranks), batch.mask, ranks)
