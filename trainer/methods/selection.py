"""Choosing samples over the batch of all ranks, with masks in place of shapes that depend on data."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from winnow.trainer.config import MethodSettings
from winnow.trainer.methods.base import Context
from winnow.trainer.runtime.ranks import Ranks


class KeepRateSettings(MethodSettings):
    keep_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of labels that are right. Null: the mixture's estimate, renewed each epoch."""


def keep_rate(context: Context, settings: KeepRateSettings, epoch: int) -> float:
    """It falls from 1 to the share of right labels over the warm-up."""
    right = settings.keep_rate or float(context.ranks.broadcast(context.table.reliability().mean()))
    warmup = context.warmup_epochs
    return 1 - (1 - right) * (epoch / warmup if epoch < warmup else 1)


def small_losses(losses: Tensor, mask: Tensor, rate: Tensor, ranks: Ranks) -> Tensor:
    """Which of this rank's images are among the `rate` of all ranks' images with the smallest loss."""
    # A sum of rows that are zero on other ranks is an all-gather that compiles into the graph.
    everyone = losses.new_zeros(ranks.world_size, 2, len(losses))
    everyone[ranks.rank] = torch.stack([torch.where(mask, losses.detach(), torch.inf), mask.to(losses.dtype)])
    all_losses, all_masks = ranks.sum(everyone).unbind(dim=1)
    places = all_losses.flatten().argsort(stable=True).argsort().view_as(all_losses)[ranks.rank]
    return mask & (places < (rate * all_masks.sum()).round().clamp(min=1))


def mean_weights(chosen: Tensor, mask: Tensor, ranks: Ranks) -> Tensor:
    """Weights that turn the engine's mean over the whole batch into a mean over the chosen images."""
    chosen = chosen & mask
    counts = ranks.sum(torch.stack([mask.sum(), chosen.sum()]))
    return chosen * (counts[0] / counts[1].clamp(min=1))
