"""Every image of a run with its latest suggestion: what a reviewer sees, and what an export applies."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from upath import UPath

from winnow.data_pipelines.index import SPLITS
from winnow.data_pipelines.storage import exists
from winnow.data_pipelines.tables import read_parquet, write_parquet
from winnow.trainer.runs.folder import RunFolder, Summary, reading
from winnow.trainer.runs.label_table import LabelTable

_ORIGINAL = b"refit_of"  # in the Parquet metadata: the fingerprint of the table that was refitted


class ReviewTable(LabelTable):
    """The training rows in their own order, then the images of the other splits.

    `noise_rate` is None if the labels cannot be judged. Then no row has a suggestion or a probability.
    """

    def __init__(self, original: LabelTable, summary: Summary) -> None:
        self.original = original
        self.run, self.info, self.names = original.run, original.info, original.names
        self.dataset, self.fingerprint = original.dataset, original.fingerprint
        self.noise_rate = summary.estimated_noise_rate if summary.can_judge else None

        # Version 0.1.0 wrote no such column, and joining the other rows would leave it null.
        training = _replaced(original.table, {"suggested_probability": original.suggested_probability})
        parts = [_in_split(training, "train"), *_judged_evaluation_rows(original)]
        if not summary.can_judge:
            parts = list(map(_without_verdicts, parts))
        refit = _read_refit(original)
        self.is_refitted = refit is not None
        if refit is not None:
            parts[0] = _with_refit(parts[0], refit)
            self.noise_rate = 1 - float(refit["clean_probability"].to_numpy()[~original.unlabelled].mean())
        self._load(pa.concat_tables(parts + _unjudged_rows(original, parts), promote_options="permissive"))

    @property
    def can_judge(self) -> bool:
        return self.noise_rate is not None


def refit_path(run: RunFolder) -> UPath:
    return run.path / "labels.refit.parquet"


def write_refit(original: LabelTable, table: pa.Table, settled: NDArray[np.bool_]) -> None:
    """`table` and `settled` have the rows of `original`, in its order."""
    table = table.append_column("settled", pa.array(settled))
    write_parquet(refit_path(original.run), table.replace_schema_metadata({_ORIGINAL: original.fingerprint}))


def _read_refit(original: LabelTable) -> pa.Table | None:
    """None also if the run has been judged anew since."""
    if not exists(path := refit_path(original.run)):
        return None
    with reading(path, "Delete it to go back to the run's first suggestions."):
        refit = read_parquet(path)
        return refit if refit.schema.metadata[_ORIGINAL].decode() == original.fingerprint else None


def _with_refit(table: pa.Table, refit: pa.Table) -> pa.Table:
    """A settled row of the refit only echoes its decision, which may yet be undone, so it is passed over."""
    shared = [name for name in table.column_names if name in refit.column_names]
    return _replaced(
        table,
        {
            name: pc.if_else(refit["settled"], table[name], refit[name].cast(table[name].type))
            for name in shared
        },
    )


def _without_verdicts(table: pa.Table) -> pa.Table:
    unknown = np.full(len(table), np.nan, dtype=np.float32)
    return _replaced(
        table,
        {
            "suggested_label": table["given_label"],
            "verdict": pa.repeat("clean", len(table)),
            "clean_probability": unknown,
            "suggested_probability": unknown,
        },
    )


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
        if split in judged_splits or not dataset.manifest.samples.get(split):
            continue
        samples = dataset.samples(split)
        labels = pa.array(dataset.manifest.classes).take(samples.label)
        table = pa.table(
            {"key": dataset.keys.take(samples.id), "given_label": labels, "sample_id": samples.id}
        )
        # Injected open-set noise holds some classes out of the run.
        table = table.filter(pc.is_in(labels, pa.array(original.names)))
        tables.append(_in_split(_without_verdicts(table), split))
    return tables


def _in_split(table: pa.Table, split: str) -> pa.Table:
    return table.append_column("split", pa.repeat(split, len(table)))


def _replaced(table: pa.Table, columns: dict[str, object]) -> pa.Table:
    return pa.table({name: table[name] for name in table.column_names} | columns)
