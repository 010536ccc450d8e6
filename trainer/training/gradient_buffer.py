"""Averages gradients over the ranks in one flat buffer, through DeepSpeed's engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class GradientBuffer:
    """Left to itself, DeepSpeed copies each gradient into a buffer and out again with a kernel of its own."""

    def __init__(self, parameters: Sequence[Tensor], deepspeed: Any) -> None:
        self._deepspeed = deepspeed
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = parameters[0].new_empty(sum(sizes), dtype=deepspeed.communication_data_type)
        # A list is copied in a few kernels only if both sides have the same strides.
        self._parts = [
            part.as_strided(parameter.shape, parameter.stride())
            for parameter, part in zip(parameters, self._flat.split(sizes), strict=True)
        ]

    def average(self, gradients: list[Tensor]) -> None:
        torch._foreach_copy_(self._parts, gradients)
        self._deepspeed.buffered_allreduce_fallback(grads=[self._flat])
        torch._foreach_copy_(gradients, self._parts)
