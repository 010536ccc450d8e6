"""Strong augmentation of a decoded batch. It draws nothing itself, so it compiles and repeats exactly."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

STRONG_DRAWS = 11


def strong_augment(images: Tensor, draws: Tensor) -> Tensor:
    """Warp, recolour and cut out. Pixels are 0 to 255; `draws` is uniform, [images, STRONG_DRAWS]."""
    warp, colour, cut = draws.split([4, 5, 2], dim=1)
    with torch.autocast(images.device.type, enabled=False):
        augmented = _cut_out(_recolour(_warp(images.float(), 2 * warp - 1), colour), cut)
    return augmented.contiguous(memory_format=torch.channels_last)


def _warp(images: Tensor, amounts: Tensor) -> Tensor:
    turn, shear, across, down = amounts.unbind(dim=1)
    cos, sin = (turn * math.radians(20)).cos(), (turn * math.radians(20)).sin()
    matrix = torch.stack([cos, 0.2 * shear - sin, 0.2 * across, sin, cos, 0.2 * down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrix, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _recolour(images: Tensor, draws: Tensor) -> Tensor:
    brightness, contrast, saturation, to_grey, gamma = draws[:, :, None, None, None].unbind(dim=1)
    grey = images.mean(dim=1, keepdim=True)
    images = torch.lerp(grey, images, torch.where(to_grey < 0.1, 0.0, 0.5 + saturation))
    images = torch.lerp(grey.mean(dim=(2, 3), keepdim=True), images, 0.5 + contrast) * (
        0.6 + 0.8 * brightness
    )
    return 255 * (images / 255).clamp(0, 1) ** (0.7 + 0.6 * gamma)


def _cut_out(images: Tensor, centres: Tensor) -> Tensor:
    position = torch.linspace(0, 1, images.shape[-1], device=images.device)
    rows, columns = ((position - centres[:, :, None]).abs() < 0.2).unbind(dim=1)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 127)
