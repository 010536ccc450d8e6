"""Classes that seem to hold two things, with pictures of each."""

from dataclasses import dataclass

from winnow.trainer.report.pictures import Pictures
from winnow.trainer.runs.folder import Summary
from winnow.trainer.runs.label_table import LabelTable

MAX_PICTURED = 12
_PICTURE_BYTES = 4000


@dataclass(frozen=True)
class Example:
    key: str
    picture: str | None  # a data URL


def double_class_examples(summary: Summary, labels: LabelTable) -> dict[str, list[list[Example]]]:
    """For each such class, its two groups. Only the first classes get pictures, to bound the page's size."""
    doubles = summary.double_classes
    keys = [key for double in doubles[:MAX_PICTURED] for group in double.examples for key in group]
    pictures: dict[str, str | None] = {}
    if keys and labels.dataset:
        sample_ids = labels.sample_id[labels.rows_of(keys)].tolist()
        urls = Pictures(labels.dataset).data_urls(sample_ids, _PICTURE_BYTES)
        pictures = dict(zip(keys, map(urls.get, sample_ids), strict=True))
    return {
        double.label: [[Example(key, pictures.get(key)) for key in group] for group in double.examples]
        for double in doubles
    }
