"""A run's label table in memory, and the data set that it describes."""

import logging
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import SPLITS, Dataset
from winnow.data_pipelines.storage import read_file
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.runs.folder import VERDICTS, RunFolder, reading

DROPPED = -1  # in place of a class's position

log = logging.getLogger("winnow")


class LabelTable:
    """One array a column. Labels are positions in `names`: the classes, then any name for unlabelled."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.info = run.read_info()
        unlabelled = self.info.unlabelled
        self.names = self.info.classes + ([unlabelled] if unlabelled else [])
        with reading(run.labels):
            self._load(read_parquet(run.labels))

    def _load(self, table: pa.Table) -> None:
        def optional(name: str, default: Any) -> NDArray[Any]:
            return table[name].to_numpy() if name in table.column_names else default

        self.table = table
        self.keys = table["key"].cast(pa.large_string())
        self.sample_id = table["sample_id"].to_numpy()
        self.loss = table["loss"].to_numpy()
        self.clean_probability = table["clean_probability"].to_numpy()
        # Version 0.1.0 did not record this. It is at most the chance of any other class.
        self.suggested_probability = optional(
            "suggested_probability", 1 - self.clean_probability - optional("no_class_probability", 0)
        )
        self.given = _positions(table["given_label"], self.names)
        self.suggested = _positions(table["suggested_label"], self.names)
        self.split = np.zeros(len(table), dtype=np.int32)
        if "split" in table.column_names:
            self.split = _positions(table["split"], list(SPLITS))
        self.is_training = self.split == SPLITS.index("train")

        verdict = _positions(table["verdict"], list(VERDICTS))
        suggests_class = verdict == VERDICTS.index("mislabeled")
        suggests_drop = verdict == VERDICTS.index("out_of_distribution")
        # What accepting the suggestion would make of each label.
        self.proposed = np.select([suggests_class, suggests_drop], [self.suggested, DROPPED], self.given)
        self.unlabelled = self.given == len(self.info.classes)
        self.trained_on = ~self.unlabelled & (optional("held_out", np.False_) != 1)
        self.mislabeled = suggests_class & ~self.unlabelled
        self.out_of_distribution = suggests_drop & ~self.unlabelled
        self.flagged = self.mislabeled | self.out_of_distribution

    def __len__(self) -> int:
        return len(self.sample_id)

    def rows_of(self, keys: list[str]) -> NDArray[np.int64]:
        """Each key's row, or -1. The keys must differ from each other."""
        # Hashing the few keys, and not the whole column, keeps one decision fast in a large run.
        places = pc.index_in(self.keys, pa.array(keys, pa.large_string())).fill_null(-1).to_numpy()
        rows = np.full(len(keys), -1)
        rows[places[places >= 0]] = np.flatnonzero(places >= 0)
        return rows

    def named(self, labels: NDArray[np.integer]) -> pa.Array:
        """Null where the image is dropped."""
        return pa.array(self.names).take(pa.array(labels, mask=labels < 0))

    def left_out_keys(self) -> pa.Array:
        """The data set's training images that this run's --labels dropped."""
        if not (dataset := self.dataset):
            return pa.array([], pa.string())
        return dataset.keys.take(np.setdiff1d(dataset.samples("train").id, self.sample_id)).cast(pa.string())

    @cached_property
    def fingerprint(self) -> str:
        """Names the suggestions that the run ended with, wherever it is moved."""
        return xxh3_128_hexdigest(read_file(self.run.labels))

    @cached_property
    def dataset(self) -> Dataset | None:
        """None if the data set is gone, or was packed again so that its ids name other images."""
        # A run that packed its own data takes the data along when it is moved.
        for location in (self.info.dataset, self.run.packed_data):
            try:
                dataset = Dataset(location)
                if dataset.keys.take(self.sample_id).equals(self.keys):
                    return dataset
            except (WinnowError, IndexError):
                continue
        log.warning("The run's data set is no longer at %s.", self.info.dataset)
        return None


def _positions(column: pa.ChunkedArray, names: list[str]) -> NDArray[np.int32]:
    positions = pc.index_in(column.cast(pa.large_string()), pa.array(names, pa.large_string()))
    if positions.null_count:
        raise KeyError("a name that the run does not know")
    return positions.to_numpy()
