"""How long a rank computes by itself. Whole steps take equally long on all ranks, and so hide a straggler."""

import time
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn


class _HostEvent:
    """What a CUDA event is to a GPU."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


class OwnComputeClock:
    """Times each step up to the gradient of the first layer, after which the ranks exchange gradients."""

    def __init__(self, network: nn.Module) -> None:
        first_layer = next(parameter for parameter in network.parameters() if parameter.requires_grad)
        first_layer.register_post_accumulate_grad_hook(self._note_gradient)
        self._on_gpu = first_layer.is_cuda
        self._spans: deque[list[Any]] = deque()

    def start_step(self) -> float:
        """Returns the seconds of earlier steps that the device has finished, without waiting for it."""
        seconds = 0.0
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            seconds += start.elapsed_time(end) / 1000
        self._spans.append([self._now()] * 2)
        return seconds

    def _note_gradient(self, parameter: Tensor) -> None:
        if self._spans:
            self._spans[-1][1] = self._now()

    def _now(self) -> torch.cuda.Event | _HostEvent:
        if self._on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return _HostEvent()
