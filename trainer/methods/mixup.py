"""Mixup (Zhang et al., 2018): train on blends of two images and of their targets."""

from typing import ClassVar

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor, nn

from trainer.config import MethodSettings, Weight
from trainer.methods.base import Batch, Draws, Extension, Method, Output

_QUANTILES = 1024


class MixupSettings(MethodSettings):
    key: ClassVar[str] = "mixup"

    alpha: Weight = 0.0
    """Blends are drawn from Beta(alpha, alpha): 0.2 is mild, 4 strong. Zero turns mixup off."""


def partners(values: Tensor) -> Tensor:
    """Neighbours swap places: a batch is in random order already, and a pair stays on one rank."""
    return values[(torch.arange(len(values), device=values.device) ^ 1).clamp(max=len(values) - 1)]


def blend(values: Tensor, own_shares: Tensor) -> Tensor:
    shares = own_shares.view(-1, *[1] * (values.dim() - 1))
    return shares * values + (1 - shares) * partners(values)


class OwnShares(nn.Module):
    """max(x, 1 - x) for x from Beta(alpha, alpha), so that a blend is mostly its own image."""

    quantiles: Tensor

    def __init__(self, alpha: float) -> None:
        super().__init__()
        # A table turns keyed uniform draws into Beta ones; torch's own sampler takes no generator.
        upper_half = 0.5 + (np.arange(_QUANTILES) + 0.5) / (2 * _QUANTILES)
        self.register_buffer(
            "quantiles", torch.tensor(betaincinv(alpha, alpha, upper_half)).float(), persistent=False
        )

    def forward(self, mask: Tensor, draws: Draws) -> Tensor:
        shares = self.quantiles[(draws.uniform("mixup") * _QUANTILES).long()]
        return torch.where(partners(mask), shares, 1.0)


class Mixup(Extension):
    """The base method sees only blends. Scores and features come from one more pass, on the unmixed view."""

    settings = MixupSettings

    def __init__(self, base: Method, alpha: float) -> None:
        super().__init__(base)
        self.own_shares = OwnShares(alpha)

    @property
    def footprint(self) -> int:
        return self.base.footprint + 1

    def prepare(self, batch: Batch, draws: Draws) -> Batch:
        shares = self.own_shares(batch.mask, draws)
        blends = batch._replace(
            views=blend(batch.views[0], shares)[None], targets=blend(batch.targets, shares)
        )
        blends = super().prepare(blends, draws)
        return batch._replace(
            extra=blends.extra | {"mixed_views": blends.views, "mixed_targets": blends.targets}
        )

    def forward(self, batch: Batch) -> Output:
        output = self.base(
            batch._replace(views=batch.extra["mixed_views"], targets=batch.extra["mixed_targets"])
        )
        features, logits = self.network(batch.views[0])  # has a backward pass only if SNSCL uses the features
        return output._replace(features=features, logits=logits)
