"""ResNet-18 with only its last stage trained, arranged so that many runs on the same images are cheap.

It computes what timm's model does with `model.frozen_stages=4`. Runs with one seed see the same crops, so the
frozen stages' outputs are remembered. The last stage's maps are 2 x 2 at 64 px, where over half of a
convolution's products are with padding, so those are left out.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128_digest

from winnow.trainer.config import ModelSettings
from winnow.trainer.models.network import build_network

NAME = "resnet18.tv_in1k"
REMEMBERED: dict[tuple[bytes, bool], Tensor] = {}  # 8 KB an image; outside the model, which each run copies


class SmallMapConvolution(nn.Module):
    """A padded 3 x 3 convolution, as one matrix product for each place in its kernel."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.stride = convolution.stride[0]
        matrices = convolution.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)
        self.matrices = nn.ParameterList(matrix.contiguous() for matrix in matrices)

    def forward(self, maps: Tensor) -> Tensor:
        maps, side = maps.permute(0, 2, 3, 1), maps.shape[-1] // self.stride
        total = torch.zeros(len(maps), side, side, self.matrices[0].shape[1])
        spans = [self._spans(offset, maps.shape[1]) for offset in (-1, 0, 1)]
        for (down, across), matrix in zip(product(spans, spans), self.matrices, strict=True):
            total[:, down[0], across[0]] += maps[:, down[1], across[1]].contiguous() @ matrix
        return total.permute(0, 3, 1, 2)

    def _spans(self, offset: int, size: int) -> tuple[slice, slice]:
        """The outputs whose input at this offset is no padding, and those inputs."""
        inside = [out for out in range(size // self.stride) if 0 <= out * self.stride + offset < size]
        first, last = inside[0], inside[-1]
        inputs = slice(first * self.stride + offset, last * self.stride + offset + 1, self.stride)
        return slice(first, last + 1), inputs


class LastStage(nn.Module):
    def __init__(self, resnet: Any) -> None:
        super().__init__()
        stem = [resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool]
        self.frozen = nn.Sequential(*stem, resnet.layer1, resnet.layer2, resnet.layer3).requires_grad_(False)
        for block in resnet.layer4:
            block.conv1, block.conv2 = SmallMapConvolution(block.conv1), SmallMapConvolution(block.conv2)
        self.trained = nn.Sequential(resnet.layer4, resnet.global_pool, resnet.fc)

    def forward(self, images: Tensor) -> Tensor:
        key = xxh3_128_digest(images.contiguous().numpy().data), torch.is_autocast_enabled("cpu")
        if key not in REMEMBERED:
            with torch.inference_mode(False), torch.no_grad():
                REMEMBERED[key] = self.frozen(images.contiguous(memory_format=torch.channels_last))
        return self.trained(REMEMBERED[key])


def last_stage(classes: int, seed: int) -> LastStage:
    torch.manual_seed(seed)
    return LastStage(build_network(ModelSettings(name=NAME), classes, 64).model)
