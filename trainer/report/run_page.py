"""The report of one run."""

from collections.abc import Sequence

from winnow.data_pipelines.storage import write_file
from winnow.trainer.report import selection
from winnow.trainer.report.charts import Chart, epoch_chart, loss_histogram
from winnow.trainer.report.feature_map import feature_map
from winnow.trainer.report.rendering import render
from winnow.trainer.report.thumbnails import thumbnails
from winnow.trainer.runs.decisions import FORMAT_VERSION
from winnow.trainer.runs.folder import EpochMetrics, RunFolder, Summary
from winnow.trainer.runs.label_table import LabelTable


def write_report(run: RunFolder, summary: Summary) -> None:
    """Write the run's own report. It takes the summary because `summary.json` is written after it."""
    write_file(run.report, render_run(run, summary, LabelTable(run)))


def render_run(run: RunFolder, summary: Summary, labels: LabelTable) -> bytes:
    suspects = selection.suspect_rows(labels)
    duplicates = selection.duplicates(run)
    pictured = labels.sample_id[suspects].tolist()
    pictured += [
        member["sample_id"] for kind in duplicates for group in kind.groups for member in group.members
    ]
    return render(
        "run.html",
        scripts=("review.js", "map.js"),
        name=run.path.name,
        summary=summary,
        labels=labels,
        classes=labels.info.classes,
        class_counts=selection.class_counts(labels),
        confusions=selection.confusions(labels),
        max_table_rows=selection.MAX_TABLE_ROWS,
        suspects=suspects.tolist(),
        classes_with_suspects=set(labels.given[suspects].tolist()),
        duplicates=duplicates,
        thumbnails=thumbnails(labels.dataset, pictured) if labels.dataset else {},
        histogram=loss_histogram(labels, summary.mixture),
        curves=_training_charts(run.read_metrics()),
        points=feature_map(run, labels),
        decisions_version=FORMAT_VERSION,
    )


def _training_charts(epochs: Sequence[EpochMetrics]) -> list[Chart]:
    accuracy = {
        "test": {epoch.epoch: epoch.test_accuracy for epoch in epochs},
        "validation": {epoch.epoch: epoch.val_accuracy for epoch in epochs},
    }
    terms = dict.fromkeys(term for epoch in epochs for term in epoch.losses)
    losses = {term: {epoch.epoch: epoch.losses.get(term) for epoch in epochs} for term in terms}
    noise = {"estimate": {epoch.epoch: epoch.estimated_noise_rate for epoch in epochs}}
    charts = (
        epoch_chart("Accuracy", accuracy, percent=True),
        epoch_chart("Training loss", losses),
        epoch_chart("Estimated share of wrong labels", noise, percent=True),
    )
    return [chart for chart in charts if chart]
