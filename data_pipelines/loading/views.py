"""Crop boxes: which square of an image each view shows."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_USUAL_SHORT_SIDE = 256
DRAWS_PER_VIEW = 4
# Draws that give the central crop, unflipped.
CENTRAL = np.full((1, 1, DRAWS_PER_VIEW), 0.5)


def short_side_for(size: int, crop_share: float) -> int:
    """The short side to shrink images to, so that a crop is not enlarged."""
    return max(_USUAL_SHORT_SIDE, math.ceil(size / crop_share))


def timm_crop_share(size: int, crop_share: float) -> float:
    """The nearest share that timm crops centrally: it resizes to floor(size / share), then cuts margins."""
    margin = round(size * (1 / crop_share - 1) / 2)
    return math.floor(10_000 * size / (size + 2 * margin)) / 10_000


@dataclass(frozen=True)
class Framing:
    size: int  # of the decoded square, in pixels
    crop_share: float  # of the image's short side
    zoom: float = 0.0  # the crop's side varies by up to this share
    flip: bool = False
    bicubic: bool = False  # or else bilinear

    def boxes(
        self, width: NDArray[np.int32], height: NDArray[np.int32], draws: NDArray[np.float64]
    ) -> NDArray[np.int32]:
        """[views, images, (top, left, side, flipped)], from uniform draws of shape [views, images, 4]."""
        zoom, down, across, mirror = np.moveaxis(draws, -1, 0)
        short_side = np.minimum(width, height)
        side = np.rint(short_side * self.crop_share * (1 + self.zoom * (2 * zoom - 1))).clip(1, short_side)
        top, left = np.floor(down * (height - side + 1)), np.floor(across * (width - side + 1))
        flipped = np.broadcast_to(self.flip & (mirror < 0.5), side.shape)
        return np.stack([top, left, side, flipped], axis=-1).astype(np.int32)
