"""What a training method is to the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Self, get_type_hints

import torch
from torch import Tensor, nn

from winnow.data_pipelines.randomness import keyed_seed
from winnow.trainer.audit.verdicts import Posterior
from winnow.trainer.config import MethodSettings, Recipe
from winnow.trainer.methods.divergences import cross_entropy
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.models.network import Network
from winnow.trainer.runtime.compiling import Compiler
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.samples.table import SampleTable


@dataclass(frozen=True)
class Context:
    """What a method may use of its run."""

    table: SampleTable
    ranks: Ranks
    warmup_epochs: int
    head_lr_factor: float
    bf16: bool
    probed: Posterior | None  # what the audit's probe says that each training image shows, if it can tell
    new_network: Callable[[], Network]
    training_features: Callable[[Network], FeatureFile]
    trusted_images: Callable[[int, int], tuple[Tensor, Tensor]]  # (epoch, how many) to images and labels
    held_out: Tensor  # the rows of the table that nothing may learn from
    has_trained_head: bool = False  # from an earlier run, for every class
    compiled: Compiler = field(default_factory=Compiler)  # compiles a function, if the run compiles


class Traits(NamedTuple):
    """What must be known of a method before it is built."""

    columns: tuple[str, ...] = ()  # per-sample values that it adds to the table
    mixable: bool = False  # its losses make sense on images that mixup has blended
    needs_trusted: bool = False  # it cannot train without a trusted split
    flattens_strays: bool = False  # it learns a flat prediction for an image of no class


class Needs(NamedTuple):
    """What the engine must provide for the current epoch."""

    views: int = 1  # crops of each image
    forward_passes: int = 1  # the most whose activations a step holds at once; this sizes the micro-batch
    optimizers: Sequence[torch.optim.Optimizer] = ()  # that the method steps; the engine saves their state


class RunFacts(NamedTuple):
    """What a method's default settings may depend on."""

    pretrained: bool
    has_probe: bool
    class_count: int
    batch_size: int
    optimizer: str
    tunes_top: bool  # only the last blocks of a transformer are trained


class Metrics(NamedTuple):
    reliability: Tensor  # how far the method trusts each given label, from 0 to 1
    queue_fill: float | None = None  # the share of its queue that holds keys, if it has a queue


class Batch(NamedTuple):
    views: Tensor  # [views, images, 3, size, size], pixels from 0 to 255
    rows: Tensor  # of the table
    mask: Tensor  # False for padding and damaged images
    labels: Tensor  # as given
    targets: Tensor  # [images, classes]: what to learn; the labels, unless an extension changed them


class Output(NamedTuple):
    losses: dict[str, Tensor]  # weighted terms, a value for each image; the engine masks and sums them
    features: Tensor  # these two come from an unmixed weak view
    logits: Tensor
    columns: Tensor | None = None  # [images, len(Traits.columns)], kept in the table
    shared: dict[str, Tensor] | None = None  # a row an image, gathered from all ranks for `after_update`


class Step:
    """A step's learning rate and random numbers.

    `lanes` are slots of the global batch. Each gets the same numbers on any number of ranks.
    """

    def __init__(self, key: tuple[int, ...], lanes: Tensor, batch_size: int, lr: float) -> None:
        self.lr = lr  # of the backbone
        self._key = key
        self._lanes = lanes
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
    """The loop calls the hooks, `start` to `end_epoch`, in the order that they are written.

    From `prepare` to `after_update` nothing may make the host wait for the device: no `.item()`, and no
    shape that depends on data. `forward` is compiled, and runs under autocast. The other hooks are not;
    they can hand their tensor work to `context.compiled`.
    """

    settings: MethodSettings  # annotate this with a subclass to get a section of the recipe
    traits = Traits()
    network: Network  # the one that is trained and scored

    def __init__(self, settings: MethodSettings, context: Context) -> None:
        super().__init__()
        self.settings = settings
        self.context = context
        self.warming_up = context.warmup_epochs > 0

    @classmethod
    @cache
    def settings_class(cls) -> type[MethodSettings]:
        return get_type_hints(cls)["settings"]

    @classmethod
    def from_recipe(cls, recipe: Recipe, context: Context) -> Self:
        return cls(recipe.section(cls.settings_class()), context)

    @classmethod
    def default_settings(cls, facts: RunFacts) -> dict[str, Any]:
        """Values, by dotted key, that suit this method better than the generally derived ones."""
        return {}

    @property
    def delivered(self) -> Network:
        """The network that is evaluated and saved."""
        return self.network

    @property
    def needs(self) -> Needs:
        return Needs()

    def metrics(self) -> Metrics:
        return Metrics(self.context.table.reliability())

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds: tensors, torch's layers, and dicts of them. The names are its format."""
        return {"network": self.network.model}

    def start(self) -> bool:
        """Once, before the first epoch of a new run. Says whether it fitted the network."""
        return False

    def begin_epoch(self, epoch: int) -> None:
        """Called again on resuming, so it may only derive things from saved state. Epochs count from 0."""
        self.warming_up = epoch < self.context.warmup_epochs

    def prepare(self, batch: Batch, step: Step) -> Any:
        """The `inputs` of `forward`: rows of per-sample state and random draws, in a tensor or NamedTuple."""

    def forward(self, batch: Batch, inputs: Any) -> Output:
        raise NotImplementedError

    def before_update(self) -> None:
        """Between the backward pass and the optimizer. Gradients are already averaged over ranks."""

    def after_update(self, shared: dict[str, Tensor]) -> None:
        """`shared` is `Output.shared` for the whole global batch, the same on every rank."""

    def end_epoch(self, epoch: int) -> None:
        """The table now holds this epoch's scores."""


class CrossEntropy(Method):
    """Plain training. A method that only changes the loss overrides `losses`."""

    traits = Traits(mixable=True)

    def __init__(self, settings: MethodSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.network = context.new_network()

    def forward(self, batch: Batch, inputs: Any) -> Output:
        features, logits = self.network(batch.views[0])
        return Output(self.losses(logits, batch), features, logits)

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"classification": cross_entropy(logits, batch.targets)}
