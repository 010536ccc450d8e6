"""The files of a run folder, and their formats."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

from pyarrow import ArrowException
from pydantic import BaseModel
from safetensors import SafetensorError
from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.pixel_scale import PixelScale
from winnow.data_pipelines.storage import Location, exists, list_names, locate, read_file, write_file

FORMAT_VERSION = 1
# While summary.json is there, the same command only says that the run has finished.
WRITE_AGAIN = "Delete the run's summary.json, then run the command that made the run again."
RESTORE = "Restore it, or start again with another --out."

Verdict = Literal["clean", "mislabeled", "out_of_distribution"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class RunInfo(BaseModel):
    """What a run was trained on, and what its model expects."""

    format_version: int = FORMAT_VERSION
    dataset: str  # where the packed data set was when the run last started
    data_fingerprint: str
    classes: list[str]
    model_name: str  # a timm name, or OWN_MODEL and the name of a user's module
    image_size: int
    crop_share: float  # evaluation takes this central share of an image's short side
    bicubic: bool = False  # or else it resizes bilinearly
    short_side: int | None = None  # that the images were shrunk to, if any were
    pixel_scale: PixelScale | None = None  # of the data set's images of more than eight bits, if it had any
    mean: tuple[float, ...]
    std: tuple[float, ...]
    unlabelled: str | None = None  # the label that means none; not among `classes`
    group_column: str | None = None  # of the data set's columns
    recipes: list[str] | None = None  # the shipped recipes that its command named; None if not recorded
    packing_side: int | None = None  # that its first command would pack a source at; None if not recorded


class Mixture(BaseModel):
    """Two Gaussians over the `loss` column of the label table; the first is the clean one."""

    weights: tuple[float, float]
    means: tuple[float, float]
    deviations: tuple[float, float]


class Detection(BaseModel):
    """How well wrong labels were found, among the samples whose truth is known."""

    known: int
    wrong: int
    found: int
    flagged: int
    precision: float
    recall: float
    f1: float
    auroc: float | None
    calibration_error: float
    suggestion_accuracy: float | None
    out_of_distribution_auroc: float | None


class CopyCounts(BaseModel):
    groups: int
    images: int  # in those groups
    conflicting_groups: int  # whose labels differ
    leaked: dict[str, int]  # for val and test, the images that have a copy among the training images


class DoubleClass(BaseModel):
    """A class whose images fall into two groups, as far apart as two classes."""

    label: str
    examples: tuple[list[str], list[str]]  # keys of each group, the most typical first


class HeldOut(BaseModel):
    """The delivered model on training images that it did not learn from."""

    images: int
    accuracy: float  # against their given labels, so wrong labels lower it
    interval: tuple[float, float]
    accuracy_by_audit: float | None  # against what the audit believes, which the model's own errors resemble


class Summary(BaseModel):
    format_version: int = FORMAT_VERSION
    method: str  # "audit" for `winnow audit`
    samples: int
    seconds: float
    seconds_before_training: float = 0.0  # of `seconds`: packing, start-up and any probe
    images_per_second: float
    decoder: str
    test_accuracy: float | None = None
    test_accuracy_without_leaks: float | None = None  # set only if test images have copies in training
    val_accuracy: float | None = None
    probe_accuracy: float | None = None  # on the test split, after `auto`'s probe and before any training
    delivered_epoch: int | None = None  # 0 for the probe
    held_out: HeldOut | None = None
    estimated_noise_rate: float
    verdicts: dict[Verdict, int]
    evidence: Literal["probe", "training"] | None = None  # what the labels were judged from
    can_judge: bool = True  # False if that evidence cannot tell right labels from wrong ones
    unlabelled: int = 0  # images beside `samples`
    evaluation_verdicts: dict[str, dict[Verdict, int]] = {}  # for val and test
    copies: CopyCounts | None = None
    shared_groups: dict[str, int] = {}  # for val and test, the images whose group has training images too
    same_classes: list[list[str]] = []  # names that seem to mean one thing
    double_classes: list[DoubleClass] = []
    damaged_images: int = 0
    mixture: Mixture | None = None
    detection: Detection | None = None


class EpochMetrics(BaseModel):
    epoch: int  # from 1
    seconds: float  # reading, training and scoring; not evaluation
    images_per_second: float
    data_wait_share: float
    learning_rate: float
    losses: dict[str, float]  # "total", and each term of it
    estimated_noise_rate: float
    test_accuracy: float | None = None
    val_accuracy: float | None = None
    skipped_steps: int = 0
    train_accuracy: dict[str, float] = {}  # by kind of label, where the truth is known


class RunFolder:
    def __init__(self, location: Location) -> None:
        self.path = locate(location)
        self.config = self.path / "config.json"
        self.info = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.packed_data = self.path / "dataset"
        # A plain state dict. An audit has none.
        self.model = self.path / "model.safetensors"
        # docs/audit.md lists the columns of these three.
        self.labels = self.path / "labels.parquet"
        self.evaluation_labels = self.path / "evaluation_labels.parquet"
        self.duplicates = self.path / "duplicates.parquet"
        self.learnt = self.path / "learnt.parquet"  # see learnt.py
        self.kept_features = self.path / "features"
        # The tensors `sample_id` and `features`, for a random sample of the training set.
        self.features = self.path / "features.safetensors"
        self.test_evaluation = self.path / "test_evaluation.json"  # as `winnow evaluate` would write it
        self.report = self.path / "report.html"
        self.summary = self.path / "summary.json"  # written last: it marks success

    def has_results(self) -> bool:
        """A start that failed before its first checkpoint holds nothing that other settings could spoil."""
        return bool(list_names(self.checkpoints)) or any(map(exists, (self.summary, self.model, self.labels)))

    def read_info(self) -> RunInfo:
        if not exists(self.info):
            raise WinnowError(f"{self.path} is not a run folder. Make one with `winnow train`.")
        with reading(self.info, RESTORE):
            info = json.loads(read_file(self.info))
            if info["format_version"] > FORMAT_VERSION:
                raise WinnowError(f"{self.path} was written by a newer Winnow. Upgrade Winnow to open it.")
            return RunInfo.model_validate(info)

    def read_summary(self) -> Summary:
        self.read_info()
        if not exists(self.summary):
            raise WinnowError(f"{self.path} has not finished. Run its command again to resume it.")
        with reading(self.summary):
            return Summary.model_validate_json(read_file(self.summary))

    def read_config(self) -> dict[str, Any]:
        with reading(self.config, RESTORE):
            return dict(json.loads(read_file(self.config))) if exists(self.config) else {}

    def read_metrics(self) -> list[EpochMetrics]:
        with reading(self.metrics, "Restore it, or delete it to do without the training curves."):
            lines = read_file(self.metrics).splitlines() if exists(self.metrics) else []
            return [EpochMetrics.model_validate_json(line) for line in lines]

    def write_metrics(self, epochs: list[EpochMetrics]) -> None:
        write_file(self.metrics, "".join(f"{epoch.model_dump_json()}\n" for epoch in epochs).encode())


@contextmanager
def reading(path: UPath, remedy: str = WRITE_AGAIN) -> Iterator[None]:
    """Turns a failure to read one of a run's files into a message that names it."""
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError, ArrowException, SafetensorError) as error:
        raise WinnowError(f"{path} is missing or damaged. {remedy}") from error


def write_json(path: UPath, content: BaseModel) -> None:
    write_file(path, f"{content.model_dump_json(indent=2)}\n".encode())
