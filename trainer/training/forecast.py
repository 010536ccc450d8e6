"""How long a run will take, from timing a few images through each of its parts on this machine."""

import copy
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from winnow.trainer.config import resolved
from winnow.trainer.models.int8 import Int8Blocks
from winnow.trainer.models.network import Network, create_model
from winnow.trainer.models.token_cache import KEPT_SHARE, TokenLoader
from winnow.trainer.models.trunk import is_plain_transformer
from winnow.trainer.runtime.device import autocast
from winnow.trainer.training.feature_pass import shares_trunk
from winnow.trainer.training.job import Job

log = logging.getLogger("winnow")

_TIMED_ON_A_CPU, _TIMED_ON_A_GPU = 8, 32  # images


def announce_duration(job: Job, unread: int) -> None:
    """`unread` images still need the audit's features. A resumed run's progress bar says it instead."""
    if job.ranks.is_leader and not job.resumes:
        # Training would take fewer images at once, so it must not fail for the sake of an estimate.
        with torch.random.fork_rng(devices=[]), suppress(torch.OutOfMemoryError):
            log.info("This will take %s.", in_words(_seconds(job, unread)))


def in_words(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 1.5:
        return "about a minute" if minutes > 0.75 else "less than a minute"
    return f"about {minutes:.0f} minutes" if minutes < 100 else f"about {minutes / 60:.1f} hours"


def _seconds(job: Job, unread: int) -> float:
    recipe, data, ranks = job.recipe, job.data, job.ranks
    size, epochs = resolved(recipe.data.image_size), resolved(recipe.epochs)
    if job.own_model:
        network = copy.copy(job.own_model).new_network().to(ranks.device)
    else:
        network = Network(_blank(job, resolved(recipe.model.name), size), recipe.model.frozen_stages or 0)
    model: Any = network.to(ranks.device, memory_format=torch.channels_last).model  # type: ignore[call-overload]
    seconds, whole = 0.0, _images(job, size)
    if unread:
        seconds += unread * _frozen_pass(job, resolved(recipe.audit.model), resolved(recipe.audit.image_size))
    thinned = whole
    if isinstance(job.passes.loader, TokenLoader):
        whole, images = _tokens(job, model), len(data.everything)
        not_kept = max(0, images - job.passes.loader.cache.room // whole[0].half().nbytes)
        # Outside the audit's pass, each rank computes the tokens for itself.
        again = (images - unread * shares_trunk(job)) * ranks.world_size + epochs * not_kept
        seconds += again and again * _frozen_pass(job, resolved(recipe.model.name), size)
        thinned = whole[:, : math.ceil(KEPT_SHARE * whole.shape[1])]

    with torch.no_grad():
        evaluating = _timed(job, network.eval(), whole)
    training = _timed(job, lambda inputs: network.train()(inputs)[1].sum().backward(), thinned)
    learnt = len(data.train) * (1 - resolved(recipe.data.held_out_share))
    evaluated = len(data.train) + (epochs + 1) * len(data.validation)
    evaluated += (math.ceil(epochs / recipe.test_every) + 1) * len(data.splits["test"])
    return (seconds + epochs * learnt * training + evaluated * evaluating) / ranks.world_size


def _frozen_pass(job: Job, name: str, size: int) -> float:
    """Seconds an image. A transformer's blocks are alike, so one of them is timed."""
    model: Any = _blank(job, name, size)
    with torch.no_grad():
        if not is_plain_transformer(model):
            return _timed(job, model.eval(), _images(job, size))
        block = model.blocks[:1]
        if job.int8:
            block = Int8Blocks(block, job.passes.bf16)
        return len(model.blocks) * _timed(job, block, _tokens(job, model))


def _blank(job: Job, name: str, size: int) -> nn.Module:
    """Its values do not change its speed, and random ones take seconds to draw."""
    with torch.device("meta"):
        model = create_model(name, len(job.data.classes), size)
    model.to_empty(device=job.ranks.device)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().zero_()
    return model


def _count(job: Job) -> int:
    most = _TIMED_ON_A_GPU if job.ranks.on_gpu else _TIMED_ON_A_CPU
    return min(most, max(2, job.recipe.runtime.device_batch_size or most))


def _images(job: Job, size: int) -> Tensor:
    return torch.zeros(_count(job), size, size, 3, device=job.ranks.device).permute(0, 3, 1, 2)


def _tokens(job: Job, model: Any) -> Tensor:
    shape = (_count(job), model.num_prefix_tokens + model.patch_embed.num_patches, model.embed_dim)
    return torch.zeros(shape, device=job.ranks.device)


def _timed(job: Job, work: Callable[[Tensor], object], inputs: Tensor) -> float:
    """Seconds an image, the second time: the first call chooses kernels."""
    for _ in range(2):
        started = time.perf_counter()
        with autocast(job.ranks.device, job.passes.bf16):
            work(inputs)
        if job.ranks.on_gpu:
            torch.cuda.synchronize()
    return (time.perf_counter() - started) / len(inputs)
