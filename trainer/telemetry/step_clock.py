"""Where a rank's time goes, by its device's clock. Reading it never waits for the device."""

import time
from collections import deque
from typing import Any

import torch
from torch import nn


class _HostEvent:
    """What a CUDA event is to a GPU."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


class _Stopwatch:
    """A GPU starts and stops it on reaching that point of its queue, which may be long after the host did."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._spans: deque[list[Any]] = deque()

    def start(self) -> None:
        self._spans.append([self._now()] * 2)

    def stop(self) -> None:
        if self._spans:
            self._spans[-1][1] = self._now()

    def take_finished(self) -> float:
        seconds = 0.0
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            seconds += start.elapsed_time(end) / 1000
        return seconds

    def _now(self) -> torch.cuda.Event | _HostEvent:
        if self._on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return _HostEvent()


class StepClock:
    """Waiting for data counts only while the device has nothing to do.

    Whole steps take equally long on all ranks, and so hide a straggler. A rank's own compute ends with the
    gradient of the first layer, after which the ranks exchange gradients.
    """

    def __init__(self, network: nn.Module) -> None:
        first_layer = next(parameter for parameter in network.parameters() if parameter.requires_grad)
        self._wait, self._compute, self._own = (_Stopwatch(first_layer.is_cuda) for _ in range(3))
        first_layer.register_post_accumulate_grad_hook(lambda _: self._own.stop())

    def ask_for_data(self) -> None:
        self._wait.start()

    def start_step(self) -> tuple[float, float, float]:
        """Returns the seconds of waiting, compute and own compute that the device has finished meanwhile."""
        self._wait.stop()
        seconds = self._wait.take_finished(), self._compute.take_finished(), self._own.take_finished()
        self._compute.start()
        self._own.start()
        return seconds

    def end_step(self) -> None:
        self._compute.stop()
