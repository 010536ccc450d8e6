"""The outputs that end every run: its tables, and the summary of them."""

import time
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from winnow.data_pipelines.index import Samples
from winnow.data_pipelines.randomness import keyed_rng
from winnow.data_pipelines.storage import write_file
from winnow.data_pipelines.tables import write_parquet
from winnow.trainer.audit.scoring import score_detection
from winnow.trainer.audit.verdicts import judge
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.runs.folder import VERDICTS, Mixture, RunFolder, Summary
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.samples.mixture import fit_gaussians
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.training.data import RunData
from winnow.trainer.training.duplicates import find_duplicates

_MAP_SAMPLES = 1000


@dataclass(frozen=True)
class Findings:
    method: str
    table: SampleTable
    features: dict[str, Tensor]
    origin: float  # `time.perf_counter` when the run would have started, had it never stopped
    images_per_second: float
    decoder: str
    test_accuracy: float | None = None
    val_accuracy: float | None = None
    probe_accuracy: float | None = None
    damaged_images: int = 0
    doubt_means_no_class: bool = False
    seconds_before_training: float = 0.0


def mapped_rows(samples: int) -> NDArray[np.int64]:
    """The random sample that the report's map shows."""
    return np.sort(keyed_rng("map").permutation(samples)[:_MAP_SAMPLES])


def map_features(features: FeatureFile, samples: Samples, ranks: Ranks) -> dict[str, Tensor]:
    rows = mapped_rows(len(samples))
    return {
        "sample_id": torch.tensor(samples.id[rows]),
        "features": features.gather(rows, ranks).half().cpu(),
    }


def write_findings(findings: Findings, run: RunFolder, data: RunData) -> Summary:
    table, train = findings.table, data.train
    verdicts = judge(table, findings.method == "audit", findings.doubt_means_no_class)
    classes = pa.array(data.classes)
    losses = table.mean_loss
    columns = {
        "key": data.dataset.keys.take(train.id).cast(pa.string()),
        "given_label": classes.take(train.label),
        "suggested_label": classes.take(verdicts.suggested),
        "clean_probability": verdicts.clean_probability,
        "verdict": pa.array(VERDICTS).take(verdicts.verdict),
        "no_class_probability": verdicts.no_class_probability,
        "loss": losses.cpu().numpy(),
        "sample_id": train.id,
    }
    columns |= {name: table.column(name).cpu().numpy() for name in table.column_names}
    write_parquet(run.labels, pa.table(columns))
    write_parquet(run.duplicates, find_duplicates(data))
    write_file(run.features, safetensors.torch.save(findings.features))

    fit = fit_gaussians(losses)
    return Summary(
        method=findings.method,
        samples=len(train),
        seconds=time.perf_counter() - findings.origin,
        seconds_before_training=findings.seconds_before_training,
        images_per_second=findings.images_per_second,
        decoder=findings.decoder,
        test_accuracy=findings.test_accuracy,
        val_accuracy=findings.val_accuracy,
        probe_accuracy=findings.probe_accuracy,
        estimated_noise_rate=1 - float(verdicts.clean_probability.mean()),
        verdicts=dict(
            zip(VERDICTS, np.bincount(verdicts.verdict, minlength=len(VERDICTS)).tolist(), strict=True)
        ),
        damaged_images=findings.damaged_images,
        mixture=Mixture(
            weights=_pair(fit.weights), means=_pair(fit.means), deviations=_pair(fit.variances.sqrt())
        ),
        detection=score_detection(verdicts, train.label, data.truth),
    )


def _pair(values: Tensor) -> tuple[float, float]:
    return float(values[0]), float(values[1])
