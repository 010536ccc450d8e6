"""The corrected label table, which `train --labels` and `pack` accept."""

import logging
import os
import posixpath
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from winnow.data_pipelines.index import SPLITS
from winnow.data_pipelines.sources.table import exact_path
from winnow.data_pipelines.storage import locate
from winnow.data_pipelines.tables import write_csv, write_parquet
from winnow.trainer.commands.export.corrections import Corrections
from winnow.trainer.runs.decisions import BY_REVIEWER, DECIDED_BY
from winnow.trainer.runs.other_columns import other_column_names
from winnow.trainer.runs.review_table import ReviewTable

_PATHS_TRIED = 100

log = logging.getLogger("winnow")


def training_labels(labels: ReviewTable, corrections: Corrections) -> pa.Table:
    """A row for each training image of the data set. `label` is null where the image should be dropped."""
    table = _table(labels, corrections).filter(_packed_for_training(labels)).drop_columns("split")
    if not (dataset := labels.dataset):
        return table
    # Without a blank row, an image that this run's --labels dropped would return in the next.
    table = pa.concat_tables([table, pa.table({"key": labels.left_out_keys()})], promote_options="default")
    if not (root := dataset.manifest.root):
        return table
    paths = [key if "://" in key else posixpath.join(root, key) for key in table["key"].to_pylist()]
    if any(os.path.lexists(exact_path(path, os.path.lexists)) for path in paths[:_PATHS_TRIED]):
        return table.add_column(1, "path", pa.array(paths))
    log.warning(
        "The images are no longer in %s, so the table has no `path` column. "
        "To pack it, put it in the folder that they moved to.",
        root,
    )
    return table


def evaluation_labels(labels: ReviewTable, corrections: Corrections) -> pa.Table:
    """The images of the other splits."""
    return _table(labels, corrections).filter(~_packed_for_training(labels))


def _packed_for_training(labels: ReviewTable) -> NDArray[np.bool_]:
    """Also the images that only this run moved to `val`."""
    return (
        np.isin(labels.sample_id, labels.dataset.samples("train").id)
        if labels.dataset
        else labels.is_training
    )


def _table(labels: ReviewTable, corrections: Corrections) -> pa.Table:
    decider = corrections.by_winnow.astype(np.int8)
    is_untouched = ~corrections.by_reviewer & ~corrections.by_winnow
    return pa.table(
        {
            "key": labels.keys.cast(pa.string()),
            "split": pa.array(SPLITS).take(labels.split),
            "label": labels.named(corrections.label),
            "given_label": labels.named(labels.given),
            DECIDED_BY: pa.array([BY_REVIEWER, "winnow"]).take(pa.array(decider, mask=is_untouched)),
            **{name: labels.table[name] for name in other_column_names(labels.original.table)},
        }
    )


def write_labels(table: pa.Table, file: Path) -> None:
    if file.suffix.lower() == ".csv":
        write_csv(locate(file), table.column_names, zip(*table.to_pydict().values(), strict=True))
    else:
        write_parquet(locate(file), table)
