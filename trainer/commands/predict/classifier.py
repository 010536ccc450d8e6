"""A finished run's model, applied to images."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from winnow.data_pipelines.images import PreparedImage
from winnow.data_pipelines.index import image_digest
from winnow.data_pipelines.loading.decoders import make_decoder
from winnow.data_pipelines.loading.views import CENTRAL, Framing, short_side_for, timm_crop_share
from winnow.data_pipelines.prefetch import map_ahead
from winnow.data_pipelines.sources.base import Entry
from winnow.trainer.commands.predict.inputs import Inputs, LeftOut
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.models.int8 import is_close_call, with_int8
from winnow.trainer.models.network import Network
from winnow.trainer.models.weights import load_delivered_network
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.device import autocast, inference_batch_size, use_bf16, use_int8
from winnow.trainer.runtime.ranks import Ranks

_IMAGES_PER_TASK = 16
_DETAIL = 3  # times the size that the model sees


@dataclass(frozen=True)
class Ranking:
    entries: list[Entry]  # those that could be read
    digests: list[int]  # of their images, as an index has them
    classes: NDArray[np.int64]  # [entries, k], the likeliest first
    probabilities: NDArray[np.float32]  # [entries, k]
    left_out: LeftOut


class Classifier:
    def __init__(self, run: RunFolder, own_model: nn.Module | None = None) -> None:
        self.info, ranks = run.read_info(), Ranks.current()
        self._device, self._cores = ranks.device, ranks.cores
        self._network = load_delivered_network(run, own_model).to(self._device).eval()
        self._network.to(memory_format=torch.channels_last)
        self._decoder = make_decoder(None, self._device, ranks.decoding_threads)
        # A run's bf16 suited the machine that trained it, but fp32 suits any.
        is_fp32 = run.read_config().get("runtime", {}).get("precision") == "fp32"
        runtime = RuntimeSettings(precision="fp32" if is_fp32 else None)
        self._bf16 = use_bf16(runtime, self._device)
        # A user's module may hold adapters or hooks, which int8's copy of its blocks would leave out.
        in_int8 = own_model is None and use_int8(runtime, self._device)
        self._fast = with_int8(self._network, self._bf16) if in_int8 else self._network

    def match_export(self) -> None:
        """Crop as timm does, and shrink images less than `pack` did, whose JPEG changes close answers."""
        share = timm_crop_share(self.info.image_size, self.info.crop_share)
        info = self.info = self.info.model_copy(update={"crop_share": share})
        if (info.short_side or info.image_size) >= info.image_size:  # or the model learnt from blurred images
            side = short_side_for(_DETAIL * info.image_size, info.crop_share)
            self.info = info.model_copy(update={"short_side": max(side, info.short_side or 0)})

    def rank(self, inputs: Inputs, top_k: int) -> Ranking:
        """Each image's `top_k` likeliest classes, or all if there are fewer."""
        inputs.check(self.info)
        size = min(inference_batch_size(self.info.image_size, self._device), len(inputs.entries))
        shape = len(inputs.entries), min(top_k, len(self.info.classes))
        classes, probabilities = np.empty(shape, np.int64), np.empty(shape, np.float32)
        entries: list[Entry] = []
        digests: list[int] = []
        left_out: LeftOut = []

        def usable() -> Iterator[PreparedImage]:
            for entry, image in zip(inputs.entries, self._read_ahead(inputs, size), strict=True):
                if isinstance(image, str):
                    left_out.append((entry.key, image))
                else:
                    entries.append(entry)
                    digests.append(image_digest(image.content))
                    yield image

        for rows, logits in self._logits(usable(), size):
            top = logits.softmax(dim=1).topk(shape[1])
            classes[rows], probabilities[rows] = top.indices.cpu().numpy(), top.values.cpu().numpy()
        return Ranking(entries, digests, classes[: len(entries)], probabilities[: len(entries)], left_out)

    def _logits(self, images: Iterator[PreparedImage], size: int) -> Iterator[tuple[list[int], Tensor]]:
        """Positions and their logits. A close call in int8 comes again later, in floating point."""
        close: dict[int, Tensor] = {}
        done = 0
        while batch := list(islice(images, size)):
            pixels = self._pixels(batch, size)
            features, logits = self._apply(self._fast, pixels)
            rows, done = list(range(done, done + len(batch))), done + len(batch)
            yield rows, logits
            if self._fast is not self._network:
                doubted = is_close_call(features, logits, self._network.classifier).tolist()
                close |= {rows[at]: pixels[at].clone() for at in range(len(rows)) if doubted[at]}
            if len(close) >= size:
                yield self._again(close)
                close = {}
        if close:
            yield self._again(close)

    def _again(self, pixels: dict[int, Tensor]) -> tuple[list[int], Tensor]:
        return list(pixels), self._apply(self._network, torch.stack(list(pixels.values())))[1]

    def _apply(self, network: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(), autocast(self._device, self._bf16):
            return network(pixels.permute(0, 3, 1, 2))

    def _read_ahead(self, inputs: Inputs, batch_size: int) -> Iterator[PreparedImage | str]:
        entries = inputs.entries
        tasks = (entries[at : at + _IMAGES_PER_TASK] for at in range(0, len(entries), _IMAGES_PER_TASK))
        depth = batch_size // _IMAGES_PER_TASK + self._cores
        results = map_ahead(lambda task: inputs.read(task, self.info), tasks, depth, self._cores)
        with closing(results), tqdm(desc="predicting", total=len(entries), leave=False, disable=None) as bar:
            for images in results:
                yield from images
                bar.update(len(images))

    def _pixels(self, images: list[PreparedImage], batch_size: int) -> Tensor:
        padded = list(islice(cycle(images), batch_size))  # DALI starts anew for each length
        width, height = np.array([(image.width, image.height) for image in padded]).T
        info = self.info
        boxes = Framing(info.image_size, info.crop_share).boxes(width, height, CENTRAL)
        pixels = self._decoder(
            [memoryview(each.content) for each in padded], boxes, info.image_size, info.bicubic
        )
        return pixels[0, : len(images)]
