"""DivideMix: each of two networks says which labels the other may trust.

Li et al., "DivideMix: Learning with Noisy Labels as Semi-supervised Learning", ICLR 2020.
"""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from winnow.trainer.config import Count, MethodSettings, Positive, Share, Weight
from winnow.trainer.methods.base import Batch, Context, Needs, Output, Step, Traits
from winnow.trainer.methods.divergences import cross_entropy, entropy
from winnow.trainer.methods.mixup import OwnShares, blend
from winnow.trainer.methods.selection import mean_weights
from winnow.trainer.methods.two_networks import TwoNetworks
from winnow.trainer.models.network import Network
from winnow.trainer.runtime.ranks import Ranks


class DivideMixSettings(MethodSettings):
    key: ClassVar[str] = "dividemix"

    threshold: Share = 0.5
    """Tau: an image whose label is no more reliable than this counts as unlabelled."""
    temperature: Positive = 0.5
    """T: sharpens the targets."""
    alpha: Positive = 0.5
    """Blends are drawn from Beta(alpha, alpha)."""
    unlabelled_weight: Weight = 25.0
    """Lambda u: the weight of the squared error on unlabelled images."""
    ramp_epochs: Count = 16
    """That weight rises from zero over this many epochs after the warm-up."""
    prior_weight: Weight = 1.0
    """Lambda r: pulls a batch's mean prediction towards equal classes. Lower it for unbalanced data."""
    warmup_penalty: Weight = 0.0
    """The weight of a confidence penalty during warm-up. Use 1 for class-to-class noise."""


def co_refine(targets: Tensor, own_guess: Tensor, trust: Tensor) -> Tensor:
    return torch.lerp(own_guess, targets, trust[:, None])


def sharpen(probabilities: Tensor, temperature: float) -> Tensor:
    return (probabilities.log() / temperature).softmax(dim=1)


def squared_error(logits: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(logits.softmax(dim=1), targets, reduction="none").mean(dim=1)


def prior_penalty(probabilities: Tensor, mask: Tensor, ranks: Ranks) -> Tensor:
    """KL from equal classes to the mean prediction of all ranks. Each image carries its own gradient."""
    totals = ranks.sum((probabilities.detach() * mask[:, None]).sum(dim=0)) + 1e-8
    ratios = totals.mean() / totals
    tangent = -(probabilities * ratios).sum(dim=1)
    return ratios.log().mean() + tangent - tangent.detach()


class Inputs(NamedTuple):
    trust: Tensor  # [images, 2]
    own_shares: Tensor  # of each blend


class DivideMix(TwoNetworks):
    settings: DivideMixSettings
    traits = Traits(columns=("peer_loss",))
    trust: Tensor  # [samples, 2]: for each network, the reliability that the other one gives
    unlabelled_weight: Tensor

    def __init__(self, settings: DivideMixSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.own_shares = OwnShares(self.settings.alpha)
        self.register_buffer("trust", torch.ones(len(context.table), 2), persistent=False)
        self.register_buffer("unlabelled_weight", torch.zeros(()), persistent=False)

    @property
    def needs(self) -> Needs:
        return Needs(views=1 if self.warming_up else 2, forward_passes=5)

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        if self.warming_up:
            return
        table, settings = self.context.table, self.settings
        self.trust[:, 0] = table.reliability("peer_loss")
        self.trust[:, 1] = table.reliability()
        since = epoch + 0.5 - self.context.warmup_epochs
        self.unlabelled_weight.fill_(settings.unlabelled_weight * min(1.0, since / settings.ramp_epochs))

    def prepare(self, batch: Batch, step: Step) -> Inputs:
        return Inputs(self.trust[batch.rows], self.own_shares(batch.mask, step))

    def forward(self, batch: Batch, inputs: Inputs) -> Output:
        features, logits = self.network(batch.views[0])  # after warm-up, only SNSCL uses its gradient
        with torch.set_grad_enabled(self.warming_up):
            _, peer_logits = self.peer(batch.views[0])
        if self.warming_up:
            own, peers = self._warmup_losses(logits, batch), self._warmup_losses(peer_logits, batch)
        else:
            guess, peer_guess = _guess(self.network, logits, batch), _guess(self.peer, peer_logits, batch)
            co_guess = (guess + peer_guess) / 2
            trust, peer_trust = inputs.trust.unbind(dim=1)
            own = self._mixmatch_losses(self.network, batch, inputs.own_shares, trust, guess, co_guess)
            peers = self._mixmatch_losses(
                self.peer, batch, inputs.own_shares, peer_trust, peer_guess, co_guess
            )
        losses = {name: own[name] + peers[name] for name in own}
        return Output(losses, features, logits, cross_entropy(peer_logits, batch.labels)[:, None])

    def _warmup_losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        penalty = -self.settings.warmup_penalty * entropy(logits)
        return {"classification": cross_entropy(logits, batch.targets) + penalty}

    def _mixmatch_losses(
        self, network: Network, batch: Batch, shares: Tensor, trust: Tensor, guess: Tensor, co_guess: Tensor
    ) -> dict[str, Tensor]:
        settings, ranks = self.settings, self.context.ranks
        labelled = trust > settings.threshold
        targets = torch.where(labelled[:, None], co_refine(batch.targets, guess, trust), co_guess)
        targets = blend(sharpen(targets, settings.temperature), shares)
        first, second = network(torch.cat([blend(view, shares) for view in batch.views[:2]]))[1].chunk(2)
        supervised = (cross_entropy(first, targets) + cross_entropy(second, targets)) / 2
        unsupervised = (squared_error(first, targets) + squared_error(second, targets)) / 2
        predicted = (first.softmax(dim=1) + second.softmax(dim=1)) / 2
        return {
            "classification": mean_weights(labelled, batch.mask, ranks) * supervised,
            "unlabelled": self.unlabelled_weight * mean_weights(~labelled, batch.mask, ranks) * unsupervised,
            "prior": settings.prior_weight * prior_penalty(predicted, batch.mask, ranks),
        }


@torch.no_grad()
def _guess(network: Network, first_logits: Tensor, batch: Batch) -> Tensor:
    """A network's mean prediction over the two views."""
    return (first_logits.softmax(dim=1) + network(batch.views[1])[1].softmax(dim=1)) / 2
