"""The small pictures that copies are compared by: grey, above its two chroma planes at half the size."""

import torch
import torch.nn.functional as F
from torch import Tensor

THUMBNAIL_SIDE = 32
THUMBNAIL_SHAPE = (THUMBNAIL_SIDE * 3 // 2, THUMBNAIL_SIDE)

_LUMA = (0.299, 0.587, 0.114)
_CHROMA = ((-0.169, -0.331, 0.5), (0.5, -0.419, -0.081))  # JPEG's Cb and Cr
_NEUTRAL = 128


def thumbnails_of(images: Tensor) -> Tensor:
    """uint8 [images, *THUMBNAIL_SHAPE], from pixels of 0 to 255."""
    images = images.float()

    def plane(weights: tuple[float, ...], side: int) -> Tensor:
        mixed = (images * images.new_tensor(weights)[:, None, None]).sum(1, True)
        return F.interpolate(mixed, side, mode="bilinear", antialias=True)[:, 0]

    chroma = torch.cat([plane(weights, THUMBNAIL_SIDE // 2) for weights in _CHROMA], dim=2) + _NEUTRAL
    return torch.cat([plane(_LUMA, THUMBNAIL_SIDE), chroma], dim=1).round().clamp(0, 255).byte()


def grey_of(thumbnails: Tensor) -> Tensor:
    """[images, 1, side, side]."""
    return thumbnails[:, None, :THUMBNAIL_SIDE].float()


def colours_of(thumbnails: Tensor) -> Tensor:
    """[images, 3, side / 2, side / 2]: lightness, then two chroma planes that are zero for grey."""
    chroma = torch.stack(thumbnails[:, THUMBNAIL_SIDE:].chunk(2, dim=2), dim=1).float() - _NEUTRAL
    return torch.cat([F.avg_pool2d(grey_of(thumbnails), 2), chroma], dim=1)
