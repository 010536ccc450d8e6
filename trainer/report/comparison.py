"""Several runs side by side."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.report.charts import Chart, epoch_chart
from winnow.trainer.report.rendering import render
from winnow.trainer.runs.folder import EpochMetrics, RunFolder, RunInfo, Summary
from winnow.trainer.runs.label_table import LabelTable


@dataclass(frozen=True)
class ComparedRun:
    name: str
    info: RunInfo
    summary: Summary
    epochs: list[EpochMetrics]
    settings: dict[str, str]
    flagged_ids: NDArray[np.int64]
    given_digest: int  # injected noise and --labels change the labels of one and the same data set


@dataclass(frozen=True)
class Overlap:
    first: ComparedRun
    second: ComparedRun
    both: int


def render_comparison(folders: Sequence[RunFolder], summaries: Sequence[Summary]) -> bytes:
    runs = list(map(_read_run, folders, _short_names(folders), summaries))
    settings = {
        key: [run.settings.get(key) for run in runs]
        for key in sorted({key for run in runs for key in run.settings})
    }
    return render(
        "comparison.html",
        runs=runs,
        curves=_charts(runs),
        settings={key: values for key, values in settings.items() if len(set(values)) > 1},
        same_data=len({run.info.data_fingerprint for run in runs}) == 1,
        overlaps=[
            Overlap(first, second, int(np.isin(first.flagged_ids, second.flagged_ids).sum()))
            for first, second in combinations(runs, 2)
            if first.info.data_fingerprint == second.info.data_fingerprint
        ],
    )


def _read_run(run: RunFolder, name: str, summary: Summary) -> ComparedRun:
    labels = LabelTable(run)
    return ComparedRun(
        name,
        labels.info,
        summary,
        run.read_metrics(),
        dict(_flatten(run.read_config())),
        labels.sample_id[labels.flagged],
        xxh3_64_intdigest(labels.given[np.argsort(labels.sample_id)].tobytes()),
    )


def _short_names(folders: Sequence[RunFolder]) -> list[str]:
    """As many trailing parts of each path as tell the runs apart."""
    paths = [str(run.path).rstrip("/").split("/") for run in folders]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    raise WinnowError("The same run is named twice. Name each run once.")


def _flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Settings under the dotted names that `--set` takes."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


def _charts(runs: Sequence[ComparedRun]) -> list[Chart]:
    charts = [
        epoch_chart(
            title,
            {run.name: {epoch.epoch: getattr(epoch, field) for epoch in run.epochs} for run in runs},
            percent=True,
        )
        for title, field in (
            ("Test accuracy", "test_accuracy"),
            ("Validation accuracy", "val_accuracy"),
            ("Estimated share of wrong labels", "estimated_noise_rate"),
        )
    ]
    losses = {run.name: {epoch.epoch: epoch.losses.get("total") for epoch in run.epochs} for run in runs}
    return [chart for chart in (*charts, epoch_chart("Training loss", losses)) if chart]
