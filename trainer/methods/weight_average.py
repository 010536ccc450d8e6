"""Deliver a moving average of the weights, whatever the method."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from timm.utils import ModelEmaV3
from torch import Tensor

from winnow.trainer.config import MethodSettings
from winnow.trainer.methods.base import Method
from winnow.trainer.methods.extension import Extension
from winnow.trainer.models.network import Network


class WeightAverageSettings(MethodSettings):
    key: ClassVar[str] = "weight_average"

    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the average that each step keeps, such as 0.999. Zero delivers the trained weights."""


def early_momentum(momentum: float, steps: int) -> float:
    """At most about the last tenth of the steps so far count, so a short run is not tied to its start."""
    return min(momentum, steps / (steps + 9))


class WeightAverage(Extension):
    settings: WeightAverageSettings
    steps: Tensor

    def __init__(self, settings: WeightAverageSettings, base: Method) -> None:
        super().__init__(settings, base)
        # A submodule, so it is in training mode and the engine shares its BatchNorm statistics between ranks.
        self.average = ModelEmaV3(self.network).requires_grad_(False)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    @property
    def delivered(self) -> Network:
        return self.average.module

    def state(self) -> dict[str, Any]:
        return super().state() | {"average": self.delivered.model, "average_steps": self.steps}

    def start(self) -> bool:
        is_fitted = super().start()
        self.average.set(self.network)
        return is_fitted

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self._steps = int(self.steps)  # the host's copy, so that no step waits to read it

    def after_update(self, shared: dict[str, Tensor]) -> None:
        super().after_update(shared)
        self.average.decay = early_momentum(self.settings.momentum, self._steps)
        self.average.update(self.network)
        self._steps += 1
        self.steps += 1
