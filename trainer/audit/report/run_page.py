"""The report of one run."""

from collections.abc import Sequence

from trainer.audit.report import findings
from trainer.audit.report.charts import Chart, epoch_chart, loss_histogram
from trainer.audit.report.decisions import FORMAT_VERSION
from trainer.audit.report.feature_map import feature_map
from trainer.audit.report.label_table import LabelTable
from trainer.audit.report.rendering import render
from trainer.audit.report.thumbnails import thumbnails
from trainer.run_folder import EpochMetrics, RunFolder, Summary


def render_run(run: RunFolder, summary: Summary, labels: LabelTable) -> bytes:
    suspects = findings.suspect_rows(labels)
    duplicates = findings.duplicates(run)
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
        class_counts=findings.class_counts(labels),
        confusions=findings.confusions(labels),
        max_table_rows=findings.MAX_TABLE_ROWS,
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
