"""The outputs that end every run: its tables, and the summary of them."""

import time
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from winnow.data_pipelines.index import SPLITS
from winnow.data_pipelines.randomness import keyed_rng
from winnow.data_pipelines.storage import write_file
from winnow.data_pipelines.tables import write_parquet
from winnow.trainer.audit.label_audit import Audit
from winnow.trainer.audit.scoring import score_detection
from winnow.trainer.audit.verdicts import Verdicts, judge, verdict_columns
from winnow.trainer.models.predictions import Predictions
from winnow.trainer.runs.folder import (
    VERDICTS,
    DoubleClass,
    HeldOut,
    Mixture,
    RunFolder,
    Summary,
    Verdict,
    write_json,
)
from winnow.trainer.runs.other_columns import with_other_columns
from winnow.trainer.samples.mixture import fit_gaussians
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.training.data import RunData
from winnow.trainer.training.duplicates import EVALUATION_SPLITS, Duplicates

_MAP_SAMPLES = 1000
_EXAMPLES = 5


@dataclass(frozen=True)
class Judgement:
    """Its rows are those of `RunData.everything`."""

    audit: Audit
    evidence: Literal["probe", "training"]
    groups: NDArray[np.int64]  # copies share a number
    held_together: NDArray[np.int64]  # those, joined with `RunData.groups`: what a hold-out keeps whole
    mapped_features: Tensor = field(default_factory=lambda: torch.empty(0))  # the probe's, of `mapped_rows`
    damaged_images: int = 0


@dataclass(frozen=True)
class Findings:
    method: str
    judgement: Judgement
    features: Tensor  # of `mapped_rows`
    origin: float  # `time.perf_counter` when the run would have started, had it never stopped
    images_per_second: float
    decoder: str
    table: SampleTable | None = None  # what training recorded
    test_accuracy: float | None = None
    test_accuracy_without_leaks: float | None = None
    tested: Predictions | None = None  # the delivered model's, on the test split
    val_accuracy: float | None = None
    probe_accuracy: float | None = None
    delivered_epoch: int | None = None
    held_out: HeldOut | None = None
    held_out_rows: Tensor | None = None
    damaged_images: int = 0
    seconds_before_training: float = 0.0


def mapped_rows(samples: int) -> NDArray[np.int64]:
    """The random sample that the report's map shows."""
    return np.sort(keyed_rng("map").permutation(samples)[:_MAP_SAMPLES])


def write_findings(findings: Findings, run: RunFolder, data: RunData) -> Summary:
    audit, train = findings.judgement.audit, data.train
    verdicts = judge(audit.posterior, data.everything.label)
    trained, splits = slice(len(train)), data.split_numbers
    losses = audit.posterior.loss.clone()
    recorded = {}
    if table := findings.table:
        losses[trained] = table.mean_loss
        padding = (0, len(losses) - len(train))
        recorded = {
            name: F.pad(table.column(name), padding, value=torch.nan).cpu().numpy()
            for name in table.column_names
        }
    if findings.held_out_rows is not None and len(findings.held_out_rows):
        recorded["held_out"] = np.isin(np.arange(len(losses)), findings.held_out_rows.cpu().numpy())
    rows = pa.table(
        {
            "key": data.dataset.keys.take(data.everything.id).cast(pa.string()),
            **verdict_columns(verdicts, data.named(data.everything.label), pa.array(data.classes)),
            "loss": losses.cpu().numpy(),
            "sample_id": data.everything.id,
        }
        | recorded
    )
    rows = with_other_columns(rows, data.dataset.columns())
    write_parquet(run.labels, rows.filter(splits == SPLITS.index("train")))
    evaluated = {
        split: splits == SPLITS.index(split) for split in EVALUATION_SPLITS if len(data.splits[split])
    }
    if evaluated:
        others = rows.drop_columns(list(recorded)).append_column("split", pa.array(SPLITS).take(splits))
        write_parquet(run.evaluation_labels, others.filter(np.any(list(evaluated.values()), axis=0)))
    duplicates = Duplicates(data, findings.judgement.groups)
    write_parquet(run.duplicates, duplicates.table())
    mapped = {"sample_id": torch.tensor(train.id[mapped_rows(len(train))]), "features": findings.features}
    write_file(run.features, safetensors.torch.save(mapped))
    if findings.tested and (measures := findings.tested.evaluation(data.dataset, data.classes)):
        write_json(run.test_evaluation, measures.model_copy(update={"split": "test"}))

    def keys(part: Tensor) -> list[str]:
        return rows["key"].take(part[:_EXAMPLES].tolist()).to_pylist()

    fit = fit_gaussians(losses[trained])
    return Summary(
        method=findings.method,
        samples=len(train),
        seconds=time.perf_counter() - findings.origin,
        seconds_before_training=findings.seconds_before_training,
        images_per_second=findings.images_per_second,
        decoder=findings.decoder,
        test_accuracy=findings.test_accuracy,
        test_accuracy_without_leaks=findings.test_accuracy_without_leaks,
        val_accuracy=findings.val_accuracy,
        probe_accuracy=findings.probe_accuracy,
        delivered_epoch=findings.delivered_epoch,
        held_out=findings.held_out,
        estimated_noise_rate=audit.posterior.take(trained).noise_rate,
        verdicts=_counted(verdicts.verdict[trained]),
        evidence=findings.judgement.evidence,
        can_judge=audit.can_judge,
        unlabelled=len(data.unlabelled),
        evaluation_verdicts={
            split: _counted(verdicts.verdict[members]) for split, members in evaluated.items()
        },
        copies=duplicates.counts(),
        shared_groups={
            split: int(data.shares_a_group(split).sum()) for split in evaluated if data.group_column
        },
        same_classes=[[data.classes[label] for label in labels] for labels in audit.same_classes],
        double_classes=[
            DoubleClass(label=data.classes[label], examples=(keys(first), keys(second)))
            for label, first, second in audit.double_classes
        ],
        damaged_images=findings.damaged_images,
        mixture=Mixture(
            weights=_pair(fit.weights), means=_pair(fit.means), deviations=_pair(fit.variances.sqrt())
        ),
        detection=score_detection(
            Verdicts._make(column[trained] for column in verdicts), train.label, data.truth
        ),
    )


def _counted(verdicts: NDArray[np.int64]) -> dict[Verdict, int]:
    return dict(zip(VERDICTS, np.bincount(verdicts, minlength=len(VERDICTS)).tolist(), strict=True))


def _pair(values: Tensor) -> tuple[float, float]:
    return float(values[0]), float(values[1])
