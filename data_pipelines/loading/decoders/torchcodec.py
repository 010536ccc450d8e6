"""Decoding by torchvision, for machines without DALI."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image, decode_jpeg

from winnow.data_pipelines.loading.decoders import DecoderName

_JPEG_MAGIC = b"\xff\xd8"
_CANVAS_PIXELS = 2**27

# The bytes are only read, and the torchvision version is capped before these decoders go.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)
warnings.filterwarnings("ignore", ".*TorchCodec")


class TorchvisionDecoder:
    name: DecoderName = "torchvision"

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))

    def __call__(
        self, images: Sequence[memoryview], boxes: NDArray[np.int32], size: int, bicubic: bool = False
    ) -> Tensor:
        encoded = [torch.frombuffer(image, dtype=torch.uint8) for image in images]
        if self._device.type == "cuda" and all(image[:2] == _JPEG_MAGIC for image in images):
            decoded = decode_jpeg(encoded, ImageReadMode.RGB, self._device)
            return crop_together(decoded, torch.from_numpy(boxes).to(self._device), size, bicubic)

        batch = torch.empty(len(boxes), len(images), size, size, 3, dtype=torch.uint8)

        def decode_and_crop(index: int) -> None:
            image = decode_image(encoded[index], ImageReadMode.RGB)
            for view, (top, left, side, flipped) in enumerate(boxes[:, index].tolist()):
                crop = image[None, :, top : top + side, left : left + side]
                resized = F.interpolate(
                    crop, (size, size), mode="bicubic" if bicubic else "bilinear", antialias=True
                )[0]
                batch[view, index] = (resized.flip(2) if flipped else resized).permute(1, 2, 0)

        list(self._pool.map(decode_and_crop, range(len(images))))
        return batch.to(self._device)


def crop_together(images: list[Tensor], boxes: Tensor, size: int, bicubic: bool = False) -> Tensor:
    """Crop, resize and mirror images of any sizes as two batched matrix products."""
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    if len(images) > 1 and len(images) * height * width > _CANVAS_PIXELS:
        half = len(images) // 2
        parts = (slice(None, half), slice(half, None))
        return torch.cat(
            [crop_together(images[part], boxes[:, part], size, bicubic) for part in parts], dim=1
        )
    canvas = images[0].new_zeros(len(images), 3, height, width)
    for place, image in zip(canvas, images, strict=True):
        place[:, : image.shape[1], : image.shape[2]] = image
    pixels = canvas.half() if canvas.is_cuda else canvas.float()
    views = []
    for top, left, side, flipped in boxes.transpose(1, 2):
        down = _filter(top, side, size, height, bicubic)
        across = _filter(left, side, size, width, bicubic)
        across = torch.where(flipped[:, None, None] > 0, across.flip(1), across)
        views.append(torch.einsum("byh,bchw,bxw->byxc", down.to(pixels), pixels, across.to(pixels)))
    return torch.stack(views).round().clamp(0, 255).to(torch.uint8)


def _filter(start: Tensor, side: Tensor, size: int, extent: int, bicubic: bool) -> Tensor:
    """[images, size, extent]: the antialiased weight of each source pixel in each output pixel."""
    start, side = start[:, None, None], side[:, None, None]
    source = torch.arange(extent, device=start.device) + 0.5 - start
    centre = (torch.arange(size, device=start.device)[:, None] + 0.5) * side / size
    distance = (source - centre).abs() / (side / size).clamp(min=1)
    weights = (_keys_cubic(distance) if bicubic else (1 - distance).relu()) * ((source > 0) & (source < side))
    return weights / weights.sum(dim=2, keepdim=True)


def _keys_cubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, -0.5 * (x - 1) * (2 - x).relu() ** 2)
