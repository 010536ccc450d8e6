"""Decoding by TorchCodec, which is nvJPEG on a GPU, for machines without DALI. It has run only on CPUs."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.loading.decoders import DecoderName
from winnow.data_pipelines.loading.decoders.pillow import PillowDecoder

_JPEG_MAGIC = b"\xff\xd8"
_CANVAS_PIXELS = 2**27


class TorchCodecDecoder:
    name: DecoderName = "torchcodec"

    def __init__(self, device: torch.device, threads: int) -> None:
        try:
            from torchcodec.decoders import decode_jpeg
        except (ImportError, OSError, RuntimeError) as error:  # each build links one version of CUDA
            raise WinnowError(
                f"TorchCodec does not load beside torch {torch.__version__} ({error}). "
                "Install it from the package index that torch came from."
            ) from error
        self._decode_jpeg = decode_jpeg
        self._device = device
        self._other_formats = PillowDecoder(device, threads)

    def __call__(
        self, images: Sequence[memoryview], boxes: NDArray[np.int32], size: int, bicubic: bool = False
    ) -> Tensor:
        if any(image[:2] != _JPEG_MAGIC for image in images):
            return self._other_formats(images, boxes, size, bicubic)
        encoded = [torch.frombuffer(bytearray(image), dtype=torch.uint8) for image in images]
        decoded = list(self._decode_jpeg(encoded, device=self._device))
        return crop_together(decoded, torch.from_numpy(boxes).to(self._device), size, bicubic)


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
