"""A run on exported labels inherits what the reviewer settled, so that no later export overturns it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.sources.table_files import read_sheets
from winnow.data_pipelines.storage import exists, locate
from winnow.trainer.config import Recipe
from winnow.trainer.runs.decisions import BY_REVIEWER, DECIDED_BY, Change, Decisions, decisions_path
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.label_table import LabelTable


def settled_keys(recipe: Recipe, dataset: Dataset) -> list[str]:
    """By the table that was packed, or the one given as `--labels`."""
    if recipe.noise.kind != "none":  # the run's labels are no longer the reviewer's
        return []
    sheets = read_sheets(locate(recipe.data.labels)) if recipe.data.labels else []
    tables = [sheet.cells for sheet in sheets]
    if DECIDED_BY in dataset.manifest.columns:
        tables.append(pa.table({"key": dataset.keys, DECIDED_BY: dataset.columns()[DECIDED_BY]}))
    keys: list[str] = []
    for table in tables:
        if table.column_names.count("key") == table.column_names.count(DECIDED_BY) == 1:
            is_settled = pc.equal(table[DECIDED_BY].cast(pa.string()), BY_REVIEWER)
            keys += table["key"].filter(is_settled).cast(pa.string()).drop_null().to_pylist()
    return list(dict.fromkeys(keys))


def settled_ids(recipe: Recipe, dataset: Dataset) -> NDArray[np.int64]:
    keys = pa.array(settled_keys(recipe, dataset), pa.large_string())
    return np.flatnonzero(pc.is_in(dataset.keys, keys))


def keep_settled(run: RunFolder, keys: list[str]) -> None:
    """Record a decision to keep each of these labels, unless the run has a review of its own."""
    if not keys or exists(decisions_path(run)):
        return
    labels = LabelTable(run)
    rows = labels.rows_of(keys)
    rows = rows[rows >= 0]  # dropped images are not in the run
    kept = zip(labels.keys.take(rows).to_pylist(), labels.named(labels.given[rows]).to_pylist(), strict=True)
    Decisions(labels).decide(Change(labels=dict(kept)), "the exported labels")
