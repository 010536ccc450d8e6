"""Every image of a run with its latest suggestion: what a reviewer sees, and what an export applies."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from upath import UPath

from winnow.data_pipelines.index import SPLITS
from winnow.data_pipelines.storage import exists
from winnow.data_pipelines.tables import read_parquet, write_parquet
from winnow.trainer.runs.folder import RunFolder, reading
from winnow.trainer.runs.label_table import LabelTable

_ORIGINAL = b"refit_of"  # in the Parquet metadata: the fingerprint of the table that was refitted


def refit_path(run: RunFolder) -> UPath:
    return run.path / "labels.refit.parquet"


def write_refit(original: LabelTable, table: pa.Table, settled: NDArray[np.bool_]) -> None:
    """`table` and `settled` have the rows of `original`, in its order."""
    table = table.append_column("settled", pa.array(settled))
    write_parquet(refit_path(original.run), table.replace_schema_metadata({_ORIGINAL: original.fingerprint}))


def review_table(original: LabelTable) -> LabelTable:
    """The training rows in their own order, then the images of the other splits."""
    others = _judged_evaluation_rows(original)
    others += _unjudged_rows(original, others)
    parts = [_in_split(_refitted(original), "train"), *others]
    return original.with_rows(pa.concat_tables(parts, promote_options="permissive"))


def _refitted(original: LabelTable) -> pa.Table:
    path = refit_path(original.run)
    if not exists(path):
        return original.table
    with reading(path, "Delete it to go back to the run's first suggestions."):
        refit = read_parquet(path)
        if refit.schema.metadata[_ORIGINAL].decode() != original.fingerprint:
            return original.table
        # A settled row only echoes its decision, which may yet be undone.
        table = original.table
        for name in set(table.column_names) & set(refit.column_names):
            column = pc.if_else(refit["settled"], table[name], refit[name].cast(table[name].type))
            table = table.set_column(table.column_names.index(name), name, column)
        return table


def _judged_evaluation_rows(original: LabelTable) -> list[pa.Table]:
    path = original.run.evaluation_labels
    with reading(path):
        return [read_parquet(path)] if exists(path) else []


def _unjudged_rows(original: LabelTable, judged: list[pa.Table]) -> list[pa.Table]:
    if not (dataset := original.dataset):
        return []
    judged_splits = {split for table in judged for split in table["split"].unique().to_pylist()}
    tables = []
    for split in SPLITS:
        if split == "train" or split in judged_splits or not dataset.manifest.samples.get(split):
            continue
        samples = dataset.samples(split)
        labels = pa.array(dataset.manifest.classes).take(samples.label)
        unknown = np.full(len(samples), np.nan, dtype=np.float32)
        table = pa.table(
            {
                "key": dataset.keys.take(samples.id),
                "given_label": labels,
                "suggested_label": labels,
                "verdict": pa.repeat("clean", len(samples)),
                "clean_probability": unknown,
                "loss": unknown,
                "sample_id": samples.id,
            }
        )
        # Injected open-set noise holds some classes out of the run.
        tables.append(_in_split(table.filter(pc.is_in(labels, pa.array(original.names))), split))
    return tables


def _in_split(table: pa.Table, split: str) -> pa.Table:
    return table.append_column("split", pa.repeat(split, len(table)))
