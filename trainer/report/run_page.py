"""The page of one run: as report.html, and as `winnow review` serves it."""

from collections.abc import Sequence
from typing import Any

from winnow.data_pipelines.index import SPLITS
from winnow.data_pipelines.storage import write_file
from winnow.trainer.report.charts import Chart, epoch_chart, loss_histogram
from winnow.trainer.report.class_counts import MAX_TABLE_ROWS, class_counts, confusions
from winnow.trainer.report.copies import KINDS
from winnow.trainer.report.embedded import embedded_review
from winnow.trainer.report.feature_map import feature_map
from winnow.trainer.report.gallery import Gallery
from winnow.trainer.report.rendering import render
from winnow.trainer.runs.decisions import Decisions
from winnow.trainer.runs.folder import EpochMetrics, RunFolder, Summary
from winnow.trainer.runs.label_table import LabelTable
from winnow.trainer.runs.review_table import review_table

_SPLIT_TITLES = {
    "train": "Training set",
    "val": "Validation set",
    "test": "Test set",
    "trusted": "Trusted set",
}
_SCRIPTS = ("common.js", "picker.js", "filters.js", "cards.js", "viewer.js", "map.js", "review.js")


def write_report(run: RunFolder, summary: Summary) -> None:
    """Write the run's own report. It takes the summary because `summary.json` is written after it."""
    write_file(run.report, render_run(summary, LabelTable(run)))


def render_run(summary: Summary, original: LabelTable) -> bytes:
    gallery = Gallery(review_table(original))
    embedded = embedded_review(gallery, Decisions(gallery.labels).decided)
    return _render(summary, original, gallery, embedded, points=feature_map(original))


def render_served(summary: Summary, original: LabelTable, gallery: Gallery) -> bytes:
    """Cards, pictures and the map are fetched later."""
    return _render(summary, original, gallery, None, points=[])


def render_map(original: LabelTable) -> bytes:
    return render("map.html", labels=original, points=feature_map(original))


def _render(
    summary: Summary, original: LabelTable, gallery: Gallery, embedded: dict[str, Any] | None, **values: Any
) -> bytes:
    labels = gallery.labels
    in_split = {split: labels.split == place for place, split in enumerate(SPLITS)}
    return render(
        "run.html",
        scripts=("file_store.js" if embedded else "server_store.js", *_SCRIPTS),
        is_served=not embedded,
        name=labels.run.path.name,
        summary=summary,
        labels=labels,
        classes=labels.names,
        class_counts=class_counts(labels),
        confusions=confusions(labels),
        max_table_rows=MAX_TABLE_ROWS,
        copies=gallery.copies.counts(),
        kinds=KINDS,
        splits=[(split, _SPLIT_TITLES[split]) for split, rows in in_split.items() if rows.any()],
        flagged_by_split={split: (labels.flagged & rows).sum() for split, rows in in_split.items()},
        columns=gallery.column_names,
        embedded=embedded,
        histogram=loss_histogram(original, summary.mixture),
        curves=_training_charts(labels.run.read_metrics()),
        **values,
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
