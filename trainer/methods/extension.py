"""A method that wraps another, as SNSCL, mixup and the weight average do."""

from typing import Any

from torch import Tensor

from winnow.trainer.config import MethodSettings
from winnow.trainer.methods.base import Batch, Method, Metrics, Needs, Output, Step
from winnow.trainer.models.network import Network


class Extension(Method):
    """It behaves as its base does, until a subclass overrides a hook."""

    def __init__(self, settings: MethodSettings, base: Method) -> None:
        super().__init__(settings, base.context)
        self.base = base
        self.traits = base.traits

    @property
    def network(self) -> Network:  # type: ignore[override]
        return self.base.network

    @property
    def delivered(self) -> Network:
        return self.base.delivered

    @property
    def needs(self) -> Needs:
        return self.base.needs

    def metrics(self) -> Metrics:
        return self.base.metrics()

    def state(self) -> dict[str, Any]:
        return self.base.state()

    def start(self) -> bool:
        return self.base.start()

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.base.begin_epoch(epoch)

    def prepare(self, batch: Batch, step: Step) -> Any:
        return self.base.prepare(batch, step)

    def forward(self, batch: Batch, inputs: Any) -> Output:
        return self.base(batch, inputs)

    def before_update(self) -> None:
        self.base.before_update()

    def after_update(self, shared: dict[str, Tensor]) -> None:
        self.base.after_update(shared)

    def end_epoch(self, epoch: int) -> None:
        self.base.end_epoch(epoch)
