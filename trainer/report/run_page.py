"""The page of one run: as report.html, and as `winnow review` serves it."""

from collections.abc import Sequence
from typing import Any

from winnow.data_pipelines.index import SPLITS
from winnow.data_pipelines.storage import write_file
from winnow.trainer.report.charts import Chart, epoch_chart, loss_histogram
from winnow.trainer.report.class_counts import MAX_TABLE_ROWS, class_counts, confusions
from winnow.trainer.report.class_findings import double_class_examples
from winnow.trainer.report.copies import KINDS
from winnow.trainer.report.embedded import embedded_review
from winnow.trainer.report.evaluation_page import measures_on_test_split
from winnow.trainer.report.feature_map import feature_map
from winnow.trainer.report.gallery import Gallery, Labels
from winnow.trainer.report.rendering import render
from winnow.trainer.runs.decisions import UNDECIDED, Decisions
from winnow.trainer.runs.folder import EpochMetrics, RunFolder, Summary
from winnow.trainer.runs.label_table import LabelTable
from winnow.trainer.runs.review_table import ReviewTable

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
    gallery = Gallery(ReviewTable(original, summary))
    decided = Decisions(gallery.labels).decided
    return _render(summary, gallery, decided, embedded_review(gallery, decided), points=feature_map(original))


def render_served(summary: Summary, gallery: Gallery, decided: Labels) -> bytes:
    """Cards, pictures and the map are fetched later."""
    return _render(summary, gallery, decided, None, points=[])


def render_map(labels: ReviewTable) -> bytes:
    return render("map.html", labels=labels, points=feature_map(labels.original))


def _render(
    summary: Summary, gallery: Gallery, decided: Labels, embedded: dict[str, Any] | None, **values: Any
) -> bytes:
    labels, original = gallery.labels, gallery.labels.original
    # The run's own finding stays as it was. A refit's is about the images that are left.
    flagged = labels.flagged & (decided == UNDECIDED) if labels.is_refitted else labels.flagged
    suspects = flagged & labels.is_training
    in_split = {split: labels.split == place for place, split in enumerate(SPLITS)}
    return render(
        "run.html",
        scripts=("file_store.js" if embedded else "server_store.js", *_SCRIPTS),
        is_served=not embedded,
        name=labels.run.path.name,
        summary=summary,
        labels=labels,
        classes=labels.names,
        is_suspect=suspects,
        class_counts=class_counts(labels, suspects),
        confusions=confusions(labels, suspects),
        double_classes=double_class_examples(summary, labels),
        max_table_rows=MAX_TABLE_ROWS,
        copies=gallery.copies.counts(),
        kinds=KINDS,
        splits=[(split, _SPLIT_TITLES[split]) for split, rows in in_split.items() if rows.any()],
        flagged_by_split={split: (flagged & rows).sum() for split, rows in in_split.items()},
        columns=gallery.column_names,
        embedded=embedded,
        histogram=loss_histogram(original, summary.mixture) if summary.can_judge else None,
        tested=measures_on_test_split(original),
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
    charts = (epoch_chart("Accuracy", accuracy, percent=True), epoch_chart("Training loss", losses))
    return [chart for chart in charts if chart]
