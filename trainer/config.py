"""The settings of a run. A setting left at null is derived from the data and the hardware."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from winnow.data_pipelines.loading.noise import NoiseKind
from winnow.data_pipelines.sources.base import LabelsFrom

OWN_MODEL = "own:"  # how `model.name` starts if the model is a user's own module
SOURCE_OPTIONS = ("images", "label_column", "split_column", "labels_from", "allow_losses")  # of `data`
USUAL_CROP_SHARE = 0.875

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
CompileMode = Literal["off", "default", "reduce-overhead", "max-autotune"]
MixtureRule = Literal["guarded", "paper"]
TrackerName = Literal["tensorboard", "mlflow", "wandb"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class MethodSettings(Section):
    """A method's own section of the recipe."""

    key: ClassVar[str] = ""  # blank for a method that has no settings


class ModelSettings(Section):
    name: str | None = None
    """A timm model. Derived: DINOv2 ViT-B for `auto` and for an audit; a ResNet for other methods."""
    pretrained: bool = True
    """Start from the model's published weights."""
    weights: str | None = None
    """A path or URL of those weights, for nodes without internet."""
    start_from: str | None = None
    """A finished run whose model to train further (`--from`). The audit keeps to the published weights."""
    frozen_stages: Annotated[int, Field(ge=0)] | None = None
    """Early stages that are not trained: a stem, then a ResNet's four or a transformer's blocks. Derived."""
    cache_trunk: bool | None = None
    """Run a transformer's frozen blocks once for each image, and train on their tokens. Derived."""

    @property
    def has_published_weights(self) -> bool:
        return self.pretrained or self.weights is not None

    @property
    def has_weights(self) -> bool:
        return self.has_published_weights or self.start_from is not None


class AuditSettings(Section):
    probe: bool | None = None
    """Judge the labels from a frozen backbone's features. Derived: yes, unless training from scratch."""
    model: str | None = None
    """That backbone. Derived: `model.name` in an audit or if `model.weights` is set; else DINOv2 ViT-B."""
    weights: str | None = None
    """A path or URL of its weights, for nodes without internet."""
    image_size: Annotated[int, Field(ge=8)] | None = None
    """The side of the square that it sees. Derived."""
    features_from: str | None = None
    """An earlier run whose features to reuse. Those of local runs beside `--out` are found unaided."""


class DataSettings(Section):
    path: str | None = None
    """A packed data set, or a source to pack on first use (`--data`)."""
    layout: str | None = None
    """What a recipe expects at `path`; shown when nothing is there."""
    images: str | None = None
    """Where a table's images are (`--images`)."""
    label_column: str | None = None
    """The source's column or JSON field that holds the label (`--label-column`)."""
    split_column: str | None = None
    """Its column that holds the split; blank for none (`--split-column`)."""
    group_column: str | None = None
    """Its column of groups to hold out whole; blank for none (`--group-column`). Null: as it was packed."""
    labels_from: LabelsFrom | None = None
    """Where a folder's labels are (`--labels-from`)."""
    allow_losses: bool = False
    """Pack the source though a class loses most of its images (`--allow-losses`)."""
    labels: str | None = None
    """A table that replaces training labels by key (`--labels`). A blank label drops the image."""
    unlabelled: str | None = None
    """A class that means "no label" (`--unlabelled`). Its images get a suggestion, and are not trained on."""
    image_size: Annotated[int, Field(ge=8)] | None = None
    """The side of the square that the model sees. Derived."""
    start_size: Annotated[int, Field(ge=8)] | None = None
    """Progressive resizing: start at this size, and reach `image_size` for the last third of the run."""
    crop_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of an image's short side that a crop takes in training and prediction. Derived."""
    bicubic: bool | None = None
    """Resize crops bicubically, not bilinearly. Derived."""
    zoom: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """How much a training crop's side varies."""
    flip: bool = True
    """Mirror half of the training crops."""
    skip_learnt: Share = 0.0
    """The chance that an epoch skips a sample whose label the model already gives over 90%."""
    balance_classes: bool = False
    """An epoch draws equally often from each given label, and keeps its length."""
    val_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Move this share of each class's training images to `val`, before any noise is injected."""
    held_out_share: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """With no val split, this share of the images is not trained on, and measures the model. Derived."""
    decoder: Literal["dali", "torchcodec", "pillow"] | None = None
    """Null: DALI where it is installed; else TorchCodec on a GPU, and Pillow on a CPU."""
    workers: Count | None = None
    """Decoding threads for each rank. Null: the rank's share of the cores, and on a GPU at most 8."""
    max_damaged_share: Share = 0.01
    """The run stops when more of an epoch's images than this (and more than one) are damaged."""

    @field_validator("decoder", mode="before")
    @classmethod
    def _read_the_name_of_0_1_0(cls, name: Any) -> Any:
        return "pillow" if name == "torchvision" else name


class NoiseSettings(Section):
    kind: NoiseKind = "none"
    """Wrong labels to inject. `open-set` holds classes out, and adds symmetric noise to the rest."""
    rate: Share = 0.0
    """The share of labels to change."""
    held_out_classes: Count | None = None
    """The last classes are held out, and their images get random labels. Null: a fifth if `open-set`."""
    pairs: dict[str, str] | None = None
    """For `asymmetric`: the class that each class is mistaken for. Null: the next class."""

    @model_validator(mode="after")
    def _kind_and_rate_agree(self) -> Self:
        if self.kind == "none" and (self.rate or self.held_out_classes):
            raise ValueError("set noise.kind too, to symmetric, asymmetric or open-set")
        if self.kind in ("symmetric", "asymmetric") and "rate" not in self.model_fields_set:
            raise ValueError("set noise.rate too")
        return self


class OptimizerSettings(Section):
    name: Literal["sgd", "adam", "adamw"] | None = None
    """Derived: SGD for networks with BatchNorm, AdamW for others."""
    lr: Positive | None = None
    """The backbone's peak learning rate. Derived from the optimizer and the batch size."""
    head_lr_factor: Positive | None = None
    """New heads learn this many times faster. Derived: up to 10 on a pretrained backbone."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Each block of a transformer learns at this share of the next one's rate. Derived."""
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: Weight = 5e-4
    """Applies to every trained parameter."""
    schedule: Literal["cosine", "linear", "step"] = "cosine"
    """How the learning rate falls."""
    ramp_epochs: Weight = 0.5
    """The learning rate rises from zero over this many epochs."""
    hold_epochs: Weight = 0.0
    """`cosine` and `linear` start to fall after this many epochs."""
    milestones: list[Count] = []
    """`step` divides the learning rate by ten after each of these epochs."""


class CheckpointSettings(Section):
    every_seconds: Positive = 300.0
    """Time between checkpoints. One is also taken after each epoch."""
    every_steps: Count | None = None
    """Also take one at every multiple of this many steps."""


class MetricsSettings(Section):
    port: Annotated[int, Field(ge=1, le=65535)] | None = 9464
    """The Prometheus exporter's port. Null turns it off."""
    host: str = "127.0.0.1"
    """The address that it listens on."""
    tracker: TrackerName | None = None
    """Also send each epoch's losses, accuracies and noise estimate there."""


class RuntimeSettings(Section):
    precision: Literal["bf16", "fp32"] | None = None
    """Null: bf16 where the hardware has it, and int8 for a frozen vision transformer on a CPU with VNNI."""
    compile: CompileMode | None = None
    """The mode of `torch.compile` on a GPU; the last two use CUDA graphs. Null: `default` for a long run."""
    device_batch_size: Count | None = None
    """The most images a rank takes at once; past it, gradients accumulate. Null: what fits."""
    timeout_seconds: Positive = 600.0
    """How long a rank waits for its peers before it gives up."""


S = TypeVar("S", bound=MethodSettings)


class Recipe(Section):
    """`recipes/loading.py` extends this class with each method's section."""

    method: str = "auto"
    """The training method (`--method`)."""
    audit_only: bool = False
    """Train nothing, and judge the labels from frozen features (`winnow audit`)."""
    out: str | None = None
    """The run folder (`--out`)."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Keys every random draw, injected noise included."""
    epochs: Annotated[int, Field(ge=0)] | None = None
    """Derived from the number of samples. With 0, `auto` delivers its probe."""
    warmup_epochs: Annotated[int, Field(ge=0)] | None = None
    """Epochs of plain training before a method starts to distrust labels. Derived."""
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """Across all ranks. Derived."""
    scoring_pass: bool = False
    """Score samples in a pass of their own after each epoch, not in the pass that trains."""
    mixture: MixtureRule = "guarded"
    """How losses become reliabilities. `guarded` spares clean data; `paper` always doubts the larger ones."""
    smoothing: Share | None = None
    """`auto` spreads this share of the probe's targets over all classes. Derived: 0.2 under SGD."""
    test_every: Count = 1
    """Epochs between evaluations on the test split. The last epoch always has one."""
    model: ModelSettings = ModelSettings()
    audit: AuditSettings = AuditSettings()
    data: DataSettings = DataSettings()
    noise: NoiseSettings = NoiseSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    metrics: MetricsSettings = MetricsSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    deepspeed: dict[str, Any] = {}
    """Passed to DeepSpeed, for example `gradient_clipping`."""

    @property
    def audit_backbone(self) -> ModelSettings:
        may_share = self.audit_only or self.model.has_published_weights
        if may_share and self.audit.model == self.model.name and not self.audit.weights:
            return self.model
        return ModelSettings(name=self.audit.model, weights=self.audit.weights)

    def section(self, settings: type[S]) -> S:
        return getattr(self, settings.key) if settings.key else settings()


# These say where and how fast, not what, so they may change between the starts of one run.
_OPERATIONAL = (
    "out",
    "test_every",
    "checkpoint",
    "metrics",
    "runtime",
    "model.weights",
    "audit.weights",
    "audit.features_from",
    "data.path",
    "data.layout",
    *(f"data.{name}" for name in SOURCE_OPTIONS),
    "data.labels",
    "data.decoder",
    "data.workers",
    "data.max_damaged_share",
)

T = TypeVar("T")


def is_operational(key: str) -> bool:
    return key in _OPERATIONAL or key.partition(".")[0] in _OPERATIONAL


def resolved(setting: T | None) -> T:
    """A setting that has been derived by now."""
    assert setting is not None
    return setting
