"""The corrected label table, which `train --labels` and `pack` accept."""

import logging
import posixpath
from pathlib import Path

import numpy as np
import pyarrow as pa
from upath import UPath

from data_pipelines.storage import locate
from data_pipelines.tables import write_csv, write_parquet
from trainer.audit.report.decisions import read_rejections
from trainer.audit.report.label_table import LabelTable

log = logging.getLogger("winnow")


def corrected_labels(labels: LabelTable, decisions: UPath | None) -> pa.Table:
    """Columns key, path and label. A label is null where the image should be dropped."""
    rejected = read_rejections(decisions, labels) if decisions else np.zeros(len(labels), dtype=bool)
    relabelled = labels.mislabeled & ~rejected
    dropped = labels.out_of_distribution & ~rejected
    log.info(
        f"Of {len(labels):,} labels, {relabelled.sum():,} are changed and {dropped.sum():,} left blank. "
        f"Suggestions rejected in review: {(labels.flagged & rejected).sum():,}."
    )
    columns = {"key": labels.keys.cast(pa.string())}
    if labels.dataset and (root := labels.dataset.manifest.root):
        columns["path"] = pa.array(
            key if "://" in key else posixpath.join(root, key) for key in labels.keys.to_pylist()
        )
    positions = pa.array(np.where(relabelled, labels.suggested, labels.given), mask=dropped)
    columns["label"] = pa.array(labels.info.classes).take(positions)
    return pa.table(columns)


def write_labels(table: pa.Table, file: Path) -> None:
    if file.suffix.lower() == ".csv":
        write_csv(locate(file), table.column_names, zip(*table.to_pydict().values(), strict=True))
    else:
        write_parquet(locate(file), table)
