"""What a training method is to the loop."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from data_pipelines.index import Samples, Split
from data_pipelines.randomness import keyed_seed
from trainer.config import MethodSettings, Recipe, resolved
from trainer.methods.divergences import cross_entropy
from trainer.models import Network, build_network
from trainer.passes import Passes
from trainer.ranks import Ranks
from trainer.table import SampleTable


@dataclass(frozen=True)
class Setup:
    """What a method is built from."""

    recipe: Recipe
    splits: dict[Split, Samples]
    table: SampleTable
    ranks: Ranks
    passes: Passes

    @property
    def class_count(self) -> int:
        return self.table.class_count

    def new_network(self) -> Network:
        return build_network(self.recipe.model, self.class_count, resolved(self.recipe.data.image_size))

    def is_warmup(self, epoch: int) -> bool:
        return epoch < resolved(self.recipe.warmup_epochs)


class Batch(NamedTuple):
    views: Tensor  # [views, images, 3, size, size], pixels from 0 to 255
    rows: Tensor  # of the table
    mask: Tensor  # False for padding and damaged images
    labels: Tensor  # as given
    targets: Tensor  # [images, classes]: what to learn; the labels, unless SNSCL corrected them
    extra: dict[str, Tensor]  # what `prepare` adds


class Output(NamedTuple):
    losses: dict[str, Tensor]  # weighted terms, a value for each image; the engine masks and sums them
    features: Tensor  # these two come from an unmixed weak view
    logits: Tensor
    columns: Tensor | None = None  # [images, len(Method.columns)], kept in the table
    shared: Tensor | None = None  # [images, any]: gathered from all ranks for `after_update`


class Draws:
    """Random numbers for one step. A slot of the global batch gets the same ones on any number of ranks."""

    def __init__(self, key: tuple[int, ...], lanes: Tensor, batch_size: int) -> None:
        self._key = key
        self._lanes = lanes % batch_size
        self._batch_size = batch_size

    def uniform(self, name: str, *shape: int) -> Tensor:
        return self._empty(shape).uniform_(generator=self._generator(name))[self._lanes]

    def normal(self, name: str, *shape: int) -> Tensor:
        return self._empty(shape).normal_(generator=self._generator(name))[self._lanes]

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(self._batch_size, *shape, device=self._lanes.device)

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self._lanes.device).manual_seed(keyed_seed(name, *self._key))


class Method(nn.Module):
    """The loop calls these hooks in the order they are written. Parameters and buffers are checkpointed.

    From `prepare` to `after_update` nothing may make the host wait for the device: no `.item()`, and no
    shape that depends on data. `forward` is compiled, and runs under autocast.
    """

    settings: ClassVar[type[MethodSettings] | None] = None
    columns: ClassVar[tuple[str, ...]] = ()
    doubt_means_no_class: ClassVar[bool] = False  # whether it learns flat predictions for images of no class
    mixable: ClassVar[bool] = False  # whether its losses make sense on images that mixup has blended
    network: Network  # the one that is trained and scored

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.warming_up = setup.is_warmup(0)

    @classmethod
    def check(cls, splits: dict[Split, Samples]) -> None:
        """Refuse data that the method cannot train on, before the run begins."""

    @property
    def delivered(self) -> Network:
        """The network that is evaluated and saved."""
        return self.network

    @property
    def views(self) -> int:
        """How many crops of each image this epoch needs."""
        return 1

    @property
    def footprint(self) -> int:
        """The most forward passes whose activations a step holds at once. It sizes the micro-batch."""
        return 1

    @property
    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        """Optimizers that the method steps itself. The engine creates and checkpoints their state."""
        return []

    def start(self) -> None:
        """Once, before the first epoch of a new run."""

    def begin_epoch(self, epoch: int) -> None:
        """Called again on resuming, so it may only derive things from saved state. Epochs count from 0."""
        self.warming_up = self.setup.is_warmup(epoch)

    def begin_step(self, lr: float) -> None:
        """`lr` is the backbone's learning rate in this step."""

    def prepare(self, batch: Batch, draws: Draws) -> Batch:
        """Add rows of per-sample state, and random draws."""
        return batch

    def forward(self, batch: Batch) -> Output:
        raise NotImplementedError

    def before_update(self) -> None:
        """Between the backward pass and the optimizer. Gradients are already averaged over ranks."""

    def after_update(self, shared: Tensor | None) -> None:
        """`shared` is `Output.shared` for the whole global batch, the same on every rank."""

    def end_epoch(self, epoch: int) -> None:
        """The table now holds this epoch's scores."""

    def clean_probabilities(self) -> Tensor:
        """The method's current belief in each given label."""
        return self.setup.table.reliability()


class CrossEntropy(Method):
    """Plain training. A method that only changes the loss overrides `losses`."""

    mixable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = setup.new_network()

    def forward(self, batch: Batch) -> Output:
        features, logits = self.network(batch.views[0])
        return Output(self.losses(logits, batch), features, logits)

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"classification": cross_entropy(logits, batch.targets)}


class Extension(Method):
    """A method that adds to another, and passes every hook on to it."""

    def __init__(self, base: Method) -> None:
        super().__init__(base.setup)
        self.base = base

    @property
    def network(self) -> Network:  # type: ignore[override]
        return self.base.network

    @property
    def views(self) -> int:
        return self.base.views

    @property
    def delivered(self) -> Network:
        return self.base.delivered

    @property
    def footprint(self) -> int:
        return self.base.footprint

    @property
    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        return self.base.own_optimizers

    def start(self) -> None:
        self.base.start()

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.base.begin_epoch(epoch)

    def begin_step(self, lr: float) -> None:
        self.base.begin_step(lr)

    def prepare(self, batch: Batch, draws: Draws) -> Batch:
        return self.base.prepare(batch, draws)

    def forward(self, batch: Batch) -> Output:
        return self.base(batch)

    def before_update(self) -> None:
        self.base.before_update()

    def after_update(self, shared: Tensor | None) -> None:
        self.base.after_update(shared)

    def end_epoch(self, epoch: int) -> None:
        self.base.end_epoch(epoch)

    def clean_probabilities(self) -> Tensor:
        return self.base.clean_probabilities()


@torch.no_grad()
def follow(averages: Iterable[Tensor], sources: Iterable[Tensor], momentum: float) -> None:
    """Move a momentum copy a step towards its source."""
    torch._foreach_lerp_(list(averages), list(sources), 1 - momentum)
