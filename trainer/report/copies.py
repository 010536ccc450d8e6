"""The groups of copies, by row of the label table."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from winnow.data_pipelines.storage import exists
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.runs.folder import reading
from winnow.trainer.runs.label_table import LabelTable

# The gravest first.
KINDS = {
    "shared_with_test": "Shared with the test set",
    "shared_with_val": "Shared with the validation set",
    "conflicting_labels": "Conflicting labels",
    "copies": "Plain copies",
}
NO_GROUP = -1


@dataclass(frozen=True)
class KindCount:
    kind: str
    groups: int
    images: int


class Copies:
    """`group` and `kind` (a position in KINDS) have an entry for each row. `rows` lists group after group."""

    def __init__(self, labels: LabelTable) -> None:
        self.group = np.full(len(labels), NO_GROUP, dtype=np.int32)
        self.kind = np.full(len(labels), NO_GROUP, dtype=np.int8)
        if exists(path := labels.run.duplicates):
            with reading(path):
                self._place(read_parquet(path), labels)
        rows = np.flatnonzero(self.group != NO_GROUP)
        self.rows = rows[np.lexsort((labels.is_training[rows], self.group[rows], self.kind[rows]))]
        self.sizes = np.bincount(self.group[rows])

    def _place(self, table: pa.Table, labels: LabelTable) -> None:
        if not len(table):
            return
        group = table["group"].to_numpy()
        # Version 0.1.0 gave this kind to copies of validation images too.
        has_test = np.isin(group, group[pc.equal(table["split"], "test").to_numpy()])
        is_misnamed = pc.equal(table["kind"], "shared_with_test").to_numpy() & ~has_test
        kind = pc.index_in(pc.if_else(is_misnamed, "shared_with_val", table["kind"]), pa.array(list(KINDS)))
        rows = pc.index_in(table["sample_id"], pa.array(labels.sample_id)).fill_null(-1).to_numpy()
        self.group[rows[rows >= 0]] = group[rows >= 0]
        self.kind[rows[rows >= 0]] = kind.to_numpy()[rows >= 0]

    def counts(self) -> list[KindCount]:
        groups = {kind: self.group[self.kind == place] for place, kind in enumerate(KINDS)}
        return [
            KindCount(kind, len(np.unique(rows)), len(rows)) for kind, rows in groups.items() if len(rows)
        ]
