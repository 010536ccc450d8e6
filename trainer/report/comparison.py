"""Several runs side by side."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow.compute as pc

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.report.charts import Chart, epoch_chart
from winnow.trainer.report.rendering import render
from winnow.trainer.runs.folder import EpochMetrics, RunFolder, Summary
from winnow.trainer.runs.label_table import LabelTable

_SAME_DATA_SHARE = 0.5  # of the larger run's images
# An audit's config.json also holds the settings of a training that never happened.
_AUDIT_SETTINGS = (
    *("audit.", "noise.", "seed", "model.name", "model.pretrained", "model.weights", "runtime.precision"),
    *("data.path", "data.labels", "data.image_size", "data.crop_share", "data.decoder"),
)


@dataclass(frozen=True)
class ComparedRun:
    name: str
    summary: Summary
    epochs: list[EpochMetrics]
    settings: dict[str, str]
    labels: LabelTable


@dataclass(frozen=True)
class Overlap:
    first: ComparedRun
    second: ComparedRun
    images: int  # that both runs have; the counts below are among these
    both: int
    first_only: int
    second_only: int
    other_labels: int  # given labels that differ, as after an export or with injected noise


def render_comparison(folders: Sequence[RunFolder], summaries: Sequence[Summary]) -> bytes:
    runs = [
        ComparedRun(name, summary, run.read_metrics(), _used_settings(run, summary), LabelTable(run))
        for run, name, summary in zip(folders, _short_names(folders), summaries, strict=True)
    ]
    overlaps = [_overlap(first, second) for first, second in combinations(runs, 2)]
    same_data = all(overlaps)
    return render(
        "comparison.html",
        runs=runs,
        curves=_charts(runs),
        settings=_differing_settings(runs),
        same_data=same_data,
        scores=_scores(runs, same_data),
        overlaps=[
            overlap
            for overlap in overlaps
            if overlap and overlap.first.summary.can_judge and overlap.second.summary.can_judge
        ],
    )


def _overlap(first: ComparedRun, second: ComparedRun) -> Overlap | None:
    """Images are matched by key, which relabelling and repacking both keep."""
    ours, theirs = first.labels, second.labels
    places = pc.index_in(ours.keys, theirs.keys.combine_chunks()).fill_null(-1).to_numpy()
    rows = np.flatnonzero(places >= 0)
    if len(rows) < _SAME_DATA_SHARE * max(len(ours), len(theirs)):
        return None
    by_first, by_second = ours.flagged[rows], theirs.flagged[places[rows]]
    differs = pc.not_equal(ours.named(ours.given[rows]), theirs.named(theirs.given[places[rows]]))
    counts = (by_first & by_second, by_first & ~by_second, ~by_first & by_second, differs)
    return Overlap(first, second, len(rows), *(int(np.count_nonzero(each)) for each in counts))


def _scores(runs: Sequence[ComparedRun], comparable: bool) -> dict[str, list[tuple[float | None, bool]]]:
    """For each score that some run has, every run's value and whether it is the best."""
    summaries = [run.summary for run in runs]
    columns = {
        "Test accuracy": [summary.test_accuracy for summary in summaries],
        "Without leaks": [summary.test_accuracy_without_leaks for summary in summaries],
        "Validation accuracy": [summary.val_accuracy for summary in summaries],
        "Detection F1": [
            summary.detection.f1 if summary.detection and summary.can_judge else None for summary in summaries
        ],
    }
    scores = {}
    for title, values in columns.items():
        if known := {value for value in values if value is not None}:
            has_winner = comparable and len(known) > 1
            scores[title] = [(value, has_winner and value == max(known)) for value in values]
    return scores


def _used_settings(run: RunFolder, summary: Summary) -> dict[str, str]:
    settings = {key: value for key, value in _flatten(run.read_config()) if key != "out"}
    if summary.method != "audit":
        return settings
    return {key: value for key, value in settings.items() if key.startswith(_AUDIT_SETTINGS)}


def _differing_settings(runs: Sequence[ComparedRun]) -> dict[str, list[str | None]]:
    keys = sorted({key for run in runs for key in run.settings})
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {key: values for key, values in settings.items() if len(set(values) - {None}) > 1}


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
        for title, field in (("Test accuracy", "test_accuracy"), ("Validation accuracy", "val_accuracy"))
    ]
    losses = {run.name: {epoch.epoch: epoch.losses.get("total") for epoch in run.epochs} for run in runs}
    return [chart for chart in (*charts, epoch_chart("Training loss", losses)) if chart]
