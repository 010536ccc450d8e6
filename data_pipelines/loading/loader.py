"""From a plan to decoded batches on the device."""

import io
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from winnow.data_pipelines.index import Dataset, Samples
from winnow.data_pipelines.loading.decoders import Decoder
from winnow.data_pipelines.loading.order import BLOCK, Plan
from winnow.data_pipelines.loading.reader import ShardReader
from winnow.data_pipelines.loading.views import CENTRAL, Framing
from winnow.data_pipelines.prefetch import map_ahead

log = logging.getLogger("winnow")

_STAND_IN_SIDE = 16
_WINDOW_BYTES = 512 * 1024 * 1024


class Images(NamedTuple):
    views: Tensor  # uint8 [views, images, 3, size, size], each view channels_last
    rows: Tensor  # positions in the `Samples` that was read
    mask: Tensor  # False for padding and damaged images
    count: int  # type: ignore[assignment]  # of images that the mask keeps
    damaged: int
    scored: Tensor  # the mask, less the images that the plan has drawn before

    @classmethod
    def of_step(cls, views: Tensor, plan: Plan, step: int, intact: NDArray[np.bool_]) -> "Images":
        kept = plan.counted[step] & intact
        first = plan.counted[step] if plan.again is None else plan.counted[step] & ~plan.again[step]
        mask, scored = torch.from_numpy(np.stack([kept, first & intact])).to(views.device)
        rows = torch.from_numpy(plan.rows[step].astype(np.int64)).to(views.device)
        return cls(views, rows, mask, int(kept.sum()), int((first & ~intact).sum()), scored)


def encoded_steps(
    reader: ShardReader, samples: Samples, plan: Plan, start: int = 0
) -> Iterator[tuple[int, list[memoryview | None]]]:
    """Each step's encoded images, read a window of steps ahead."""
    lanes = plan.rows.shape[1]
    step_bytes = lanes * samples.size[:: max(1, len(samples) // 1000)].mean()
    window = int(np.clip(_WINDOW_BYTES // step_bytes, 1, BLOCK))
    spans = [
        range(max(first, start), min(first + window, len(plan))) for first in range(0, len(plan), window)
    ]
    spans = [span for span in spans if span]
    windows = map_ahead(lambda span: reader.read(samples[plan.rows[span].ravel()]), spans, depth=1)
    for span, images in zip(spans, windows, strict=True):
        for position, step in enumerate(span):
            yield step, images[position * lanes : (position + 1) * lanes]


class Loader:
    def __init__(self, dataset: Dataset, decoder: Decoder, device: torch.device) -> None:
        self.dataset = dataset
        self.reader = ShardReader(dataset)
        self.decoder = decoder
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._reported: set[int] = set()
        stand_in = io.BytesIO()
        Image.new("RGB", (_STAND_IN_SIDE, _STAND_IN_SIDE), "grey").save(stand_in, "JPEG")
        self._stand_in = memoryview(stand_in.getvalue())

    def batches(
        self,
        samples: Samples,
        plan: Plan,
        framing: Framing,
        draws: Callable[[int], NDArray[np.float64]] = lambda step: CENTRAL,
        start: int = 0,
    ) -> Iterator[Images]:
        """The plan's steps from `start` on. `draws` places a step's crops."""

        def decode(encoded: tuple[int, list[memoryview | None]]) -> Images:
            step, images = encoded
            batch = samples[plan.rows[step]]
            intact = np.array([image is not None for image in images])
            self._name_damaged(batch[~intact])
            width, height = (np.where(intact, side, _STAND_IN_SIDE) for side in (batch.width, batch.height))
            views = self.decoder(
                [self._stand_in if image is None else image for image in images],
                framing.boxes(width, height, draws(step)),
                framing.size,
                framing.bicubic,
            )
            return Images.of_step(views.permute(0, 1, 4, 2, 3), plan, step, intact)

        steps = encoded_steps(self.reader, samples, plan, start)
        if self._stream is None:
            # On a CPU, decoding beside the model would only fight it for the same cores.
            return map(decode, steps)
        return self._decode_beside_compute(decode, steps, self._stream)

    def _decode_beside_compute(
        self,
        decode: Callable[[tuple[int, list[memoryview | None]]], Images],
        steps: Iterator[tuple[int, list[memoryview | None]]],
        stream: torch.cuda.Stream,
    ) -> Iterator[Images]:
        def decode_on_stream(encoded: tuple[int, list[memoryview | None]]) -> Images:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                batch = decode(encoded)
            stream.synchronize()  # holds up this thread alone
            return batch

        for batch in map_ahead(decode_on_stream, steps, depth=3):
            for tensor in (batch.views, batch.rows, batch.mask, batch.scored):
                tensor.record_stream(torch.cuda.current_stream())
            yield batch

    def _name_damaged(self, damaged: Samples) -> None:
        for sample, shard in zip(damaged.id.tolist(), damaged.shard.tolist(), strict=True):
            if sample not in self._reported:
                self._reported.add(sample)
                key, path = self.dataset.keys[sample].as_py(), self.dataset.shard_path(shard)
                log.warning("Damaged image, left out: %s in %s", key, path)
