"""The corrected label table, which `train --labels` and `pack` accept."""

import logging
import os
import posixpath
from pathlib import Path

import numpy as np
import pyarrow as pa
from upath import UPath

from winnow.data_pipelines.sources.table import exact_path
from winnow.data_pipelines.storage import locate
from winnow.data_pipelines.tables import write_csv, write_parquet
from winnow.trainer.runs.decisions import read_rejections
from winnow.trainer.runs.label_table import LabelTable

_PATHS_TRIED = 100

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
    keys, positions = labels.keys, np.where(dropped, -1, np.where(relabelled, labels.suggested, labels.given))
    if dataset := labels.dataset:
        # Without a blank row, an image that this run's --labels dropped would return in the next.
        left_out = np.setdiff1d(dataset.samples("train").id, labels.sample_id)
        keys = dataset.keys.take(np.concatenate([labels.sample_id, left_out]))
        positions = np.pad(positions, (0, len(left_out)), constant_values=-1)
    columns = {"key": keys.cast(pa.string())}
    if dataset and (root := dataset.manifest.root):
        paths = [key if "://" in key else posixpath.join(root, key) for key in keys.to_pylist()]
        if any(os.path.lexists(exact_path(path, os.path.lexists)) for path in paths[:_PATHS_TRIED]):
            columns["path"] = pa.array(paths)
        else:
            log.warning(
                "The images are no longer in %s, so the table has no `path` column. "
                "To pack it, put it in the folder that they moved to.",
                root,
            )
    columns["label"] = pa.array(labels.info.classes).take(pa.array(positions, mask=positions < 0))
    return pa.table(columns)


def write_labels(table: pa.Table, file: Path) -> None:
    if file.suffix.lower() == ".csv":
        write_csv(locate(file), table.column_names, zip(*table.to_pydict().values(), strict=True))
    else:
        write_parquet(locate(file), table)
