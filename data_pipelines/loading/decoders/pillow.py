"""Decoding by Pillow, on the host. It works beside any build of torch."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock, Thread

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from winnow.data_pipelines.loading.decoders import DecoderName

_STORED_FORMATS = ("JPEG", "PNG", "WEBP")
_SETTING_THREADS = Lock()


def _keep_to_one_thread() -> None:
    """torch sets the count for the caller and for all threads to come, so another thread puts theirs back."""
    with _SETTING_THREADS:
        restore = Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(1)
        restore.start()
        restore.join()


class PillowDecoder:
    name: DecoderName = "pillow"

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._pool = ThreadPoolExecutor(threads, initializer=_keep_to_one_thread)

    def __call__(
        self, images: Sequence[memoryview], boxes: NDArray[np.int32], size: int, bicubic: bool = False
    ) -> Tensor:
        batch = torch.empty(len(boxes), len(images), size, size, 3, dtype=torch.uint8)

        def decode_and_crop(index: int) -> None:
            image = Image.open(io.BytesIO(images[index]), formats=_STORED_FORMATS)
            for view, (top, left, side, flipped) in enumerate(boxes[:, index].tolist()):
                crop = image.crop((left, top, left + side, top + side))
                # torch resizes faster than Pillow, and Pillow mirrors faster than torch.
                pixels = np.array(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flipped else crop)
                batch[view, index] = F.interpolate(
                    torch.from_numpy(pixels)[None].permute(0, 3, 1, 2),
                    (size, size),
                    mode="bicubic" if bicubic else "bilinear",
                    antialias=True,
                )[0].permute(1, 2, 0)

        list(self._pool.map(decode_and_crop, range(len(images))))
        return batch.to(self._device)
