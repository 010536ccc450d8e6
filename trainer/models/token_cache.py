"""Batches of a frozen trunk's tokens in place of images, so that the trunk sees each image only once.

The trunk sees the central square. In training, a random half of its patches takes the place of a random crop.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from winnow.data_pipelines.index import Samples
from winnow.data_pipelines.loading.loader import Images, Loader
from winnow.data_pipelines.loading.order import Plan
from winnow.data_pipelines.loading.views import Framing
from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.models.feature_file import temporary_array
from winnow.trainer.models.int8 import Int8Blocks
from winnow.trainer.models.network import Network
from winnow.trainer.models.trunk import embedded
from winnow.trainer.runtime.device import autocast

KEPT_SHARE = 0.5
_PATTERNS = 4096  # of kept patches; an image's draw picks one


class TokenCache:
    """Tokens by sample id, in a temporary file: the first of `ids` that fit in half the free space."""

    def __init__(self, ids: NDArray[np.integer], sharers: int) -> None:
        self.room = shutil.disk_usage(tempfile.gettempdir()).free // (2 * sharers)  # in bytes
        self._ids = ids
        self._places = np.full(ids.max() + 1, -1)
        self._has = np.zeros(len(self._places), dtype=np.bool_)
        self._tokens: NDArray[np.float16] | None = None

    def has(self, ids: NDArray[np.integer]) -> NDArray[np.bool_]:
        return self._has[ids]

    def read(self, ids: NDArray[np.integer]) -> Tensor:
        assert self._tokens is not None
        return torch.from_numpy(self._tokens[self._places[ids]])

    def write(self, ids: NDArray[np.integer], tokens: Tensor) -> None:
        halves = _in_fp16(tokens).cpu().numpy()
        if self._tokens is None:
            fitting = self._ids[: max(1, self.room // (halves.itemsize * math.prod(halves.shape[1:])))]
            self._places[fitting] = np.arange(len(fitting))
            self._tokens = temporary_array((len(fitting), *halves.shape[1:]), np.float16)
        fits = self._places[ids] >= 0
        self._tokens[self._places[ids[fits]]], self._has[ids[fits]] = halves[fits], True


class TokenLoader:
    """Has a `Loader`'s batches, with the views [1, images, tokens, width]."""

    network: Network  # whose trunk it is; set once that has been built

    def __init__(
        self,
        pixels: Loader,
        framing: Framing,
        cache: TokenCache,
        device: torch.device,
        bf16: bool,
        int8: bool,
    ) -> None:
        self.decoder, self.cache = pixels.decoder, cache
        self._pixels, self._framing, self._device = pixels, framing, device
        self._bf16, self._int8 = bf16, int8

    def batches(
        self,
        samples: Samples,
        plan: Plan,
        framing: Framing,
        draws: Callable[[int], NDArray[np.float64]] | None = None,
        start: int = 0,
    ) -> Iterator[Images]:
        """With `draws`, only some patches are kept. `framing` is always the central square."""
        is_whole = self.cache.has(samples.id[plan.rows[start:]]).all()
        decoded = None if is_whole else self._pixels.batches(samples, plan, self._framing, start=start)
        for step in range(start, len(plan)):
            ids = samples.id[plan.rows[step]]
            if decoded is None:
                intact = np.ones(len(ids), dtype=np.bool_)
                images = Images.of_step(self.cache.read(ids)[None].to(self._device), plan, step, intact)
            else:
                images = self._through_trunk(next(decoded), ids)
            yield images if draws is None else images._replace(views=self._thinned(images.views, draws(step)))

    def _through_trunk(self, images: Images, ids: NDArray[np.integer]) -> Images:
        known = self.cache.has(ids)
        parts = [self.cache.read(ids[known])] if known.any() else []
        if not known.all():
            pixels, counts = images.views[0][torch.from_numpy(~known)], images.mask.cpu().numpy()[~known]
            with torch.no_grad(), autocast(self._device, self._bf16):
                tokens = self._trunk(embedded(self.network.model, self.network.normalised(pixels))).cpu()
            self.cache.write(ids[~known][counts], tokens[counts])  # a damaged image has a grey stand-in
            parts.append(_in_fp16(tokens))
        order = np.argsort(np.argsort(~known, kind="stable"))
        return images._replace(views=torch.cat(parts)[order][None].to(self._device))

    @cached_property
    def _trunk(self) -> nn.Module:
        """Made on first use, when a resumed run's weights are in place."""
        model: Any = self.network.model
        blocks = model.blocks[: self.network.trunk_depth]
        return Int8Blocks(blocks, self._bf16) if self._int8 else blocks

    def _thinned(self, views: Tensor, draws: NDArray[np.float64]) -> Tensor:
        kept = self._patterns[(draws[0, :, 0] * _PATTERNS).astype(int)]
        return views[:, torch.arange(len(kept), device=self._device)[:, None], kept]

    @cached_property
    def _patterns(self) -> Tensor:
        model: Any = self.network.model
        prefix, patches = model.num_prefix_tokens, model.patch_embed.num_patches
        chosen = keyed_rng("patches").random((_PATTERNS, patches)).argsort(axis=1)
        chosen = prefix + chosen[:, : max(1, round(KEPT_SHARE * patches))]
        always = np.broadcast_to(np.arange(prefix), (_PATTERNS, prefix))
        return torch.from_numpy(np.hstack([always, chosen])).to(self._device)


def tap_tokens(network: Network, depth: int, receive: Callable[[Tensor], None]) -> None:
    """From now on, `receive` is shown the tokens that leave the first `depth` blocks."""
    blocks: Any = network.model.blocks
    if isinstance(blocks, Int8Blocks):
        blocks.taps[depth] = receive
    else:
        blocks[depth].register_forward_pre_hook(lambda _, inputs: receive(inputs[0]))


def _in_fp16(tokens: Tensor) -> Tensor:
    return tokens.float().clamp(-6e4, 6e4).half()
