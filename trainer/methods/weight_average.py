"""Deliver a moving average of the weights, whatever the method."""

import copy
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from trainer.config import MethodSettings
from trainer.methods.base import Extension, Method, follow
from trainer.models import Network


class WeightAverageSettings(MethodSettings):
    key: ClassVar[str] = "weight_average"

    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the average that each step keeps, such as 0.999. Zero delivers the trained weights."""


def early_momentum(momentum: float, steps: int) -> float:
    """At most about the last tenth of the steps so far count, so a short run is not tied to its start."""
    return min(momentum, steps / (steps + 9))


class WeightAverage(Extension):
    settings = WeightAverageSettings
    steps: Tensor

    def __init__(self, base: Method, momentum: float) -> None:
        super().__init__(base)
        self.momentum = momentum
        # Left in training mode, so that the engine shares its BatchNorm statistics between ranks.
        self.average = copy.deepcopy(self.network).requires_grad_(False)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    @property
    def delivered(self) -> Network:
        return self.average

    def start(self) -> None:
        super().start()
        self.average.load_state_dict(self.network.state_dict())

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self._steps = int(self.steps)  # the host's copy, so that no step waits to read it
        frozen = {name for name, parameter in self.network.named_parameters() if not parameter.requires_grad}
        sources, averages = self.network.state_dict(), self.average.state_dict()
        names = [
            name for name, tensor in sources.items() if tensor.is_floating_point() and name not in frozen
        ]
        self._averages, self._sources = [averages[name] for name in names], [sources[name] for name in names]

    def after_update(self, shared: Tensor | None) -> None:
        super().after_update(shared)
        follow(self._averages, self._sources, early_momentum(self.momentum, self._steps))
        self._steps += 1
        self.steps += 1
