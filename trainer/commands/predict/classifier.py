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
from winnow.data_pipelines.loading.views import CENTRAL, Framing
from winnow.data_pipelines.prefetch import map_ahead
from winnow.data_pipelines.sources.base import Entry
from winnow.trainer.commands.predict.inputs import Inputs, LeftOut
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.models.weights import load_delivered_network
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.device import autocast, inference_batch_size, use_bf16
from winnow.trainer.runtime.ranks import Ranks

_IMAGES_PER_TASK = 16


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
        self._bf16 = use_bf16(RuntimeSettings(), self._device)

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

        images, done = usable(), 0
        while batch := list(islice(images, size)):
            top = self._probabilities(batch, size).topk(shape[1])
            rows, done = slice(done, done + len(batch)), done + len(batch)
            classes[rows], probabilities[rows] = top.indices.cpu().numpy(), top.values.cpu().numpy()
        return Ranking(entries, digests, classes[:done], probabilities[:done], left_out)

    def _read_ahead(self, inputs: Inputs, batch_size: int) -> Iterator[PreparedImage | str]:
        entries = inputs.entries
        tasks = (entries[at : at + _IMAGES_PER_TASK] for at in range(0, len(entries), _IMAGES_PER_TASK))
        depth = batch_size // _IMAGES_PER_TASK + self._cores
        results = map_ahead(lambda task: inputs.read(task, self.info), tasks, depth, self._cores)
        with closing(results), tqdm(desc="predicting", total=len(entries), leave=False, disable=None) as bar:
            for images in results:
                yield from images
                bar.update(len(images))

    def _probabilities(self, images: list[PreparedImage], batch_size: int) -> Tensor:
        padded = list(islice(cycle(images), batch_size))  # DALI starts anew for each length
        width, height = np.array([(image.width, image.height) for image in padded]).T
        boxes = Framing(self.info.image_size, self.info.crop_share).boxes(width, height, CENTRAL)
        pixels = self._decoder([memoryview(image.content) for image in padded], boxes, self.info.image_size)
        with torch.inference_mode(), autocast(self._device, self._bf16):
            return self._network(pixels[0, : len(images)].permute(0, 3, 1, 2))[1].softmax(dim=1)
