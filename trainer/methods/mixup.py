"""Mixup: train on blends of two images and of their targets.

Zhang et al., "mixup: Beyond Empirical Risk Minimization", ICLR 2018.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor, nn

from winnow.trainer.config import MethodSettings, Weight
from winnow.trainer.methods.base import Batch, Method, Needs, Output, Step
from winnow.trainer.methods.extension import Extension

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

    def forward(self, mask: Tensor, step: Step) -> Tensor:
        shares = self.quantiles[(step.uniform("mixup") * _QUANTILES).long()]
        return torch.where(partners(mask), shares, 1.0)


class Inputs(NamedTuple):
    blends: Batch
    of_base: Any


class Mixup(Extension):
    """The base method sees only blends. Scores and features come from one more pass, on the unmixed view."""

    settings: MixupSettings

    def __init__(self, settings: MixupSettings, base: Method) -> None:
        super().__init__(settings, base)
        self.own_shares = OwnShares(settings.alpha)

    @property
    def needs(self) -> Needs:
        return self.base.needs._replace(forward_passes=self.base.needs.forward_passes + 1)

    def prepare(self, batch: Batch, step: Step) -> Inputs:
        shares = self.own_shares(batch.mask, step)
        blends = batch._replace(
            views=blend(batch.views[0], shares)[None], targets=blend(batch.targets, shares)
        )
        return Inputs(blends, self.base.prepare(blends, step))

    def forward(self, batch: Batch, inputs: Inputs) -> Output:
        output = self.base(inputs.blends, inputs.of_base)
        features, logits = self.network(batch.views[0])  # has a backward pass only if SNSCL uses the features
        return output._replace(features=features, logits=logits)
