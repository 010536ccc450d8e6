"""A run's label table in memory, and the data set that it describes."""

import logging
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.storage import read_file
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.runs.folder import VERDICTS, RunFolder, reading

log = logging.getLogger("winnow")


class LabelTable:
    """One array a column. Classes are positions in `info.classes`."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.info = run.read_info()
        with reading(run.labels):
            table = read_parquet(run.labels)
            self.keys = table["key"].cast(pa.large_string())
            self.sample_id = table["sample_id"].to_numpy()
            self.clean_probability = table["clean_probability"].to_numpy()
            self.loss = table["loss"].to_numpy()
            self.given = _positions(table["given_label"], self.info.classes)
            self.suggested = _positions(table["suggested_label"], self.info.classes)
            verdict = _positions(table["verdict"], list(VERDICTS))
        self.mislabeled = verdict == VERDICTS.index("mislabeled")
        self.out_of_distribution = verdict == VERDICTS.index("out_of_distribution")
        self.flagged = self.mislabeled | self.out_of_distribution

    def __len__(self) -> int:
        return len(self.sample_id)

    @cached_property
    def fingerprint(self) -> str:
        """Names these suggestions wherever the run is moved, and ties a reviewer's decisions to them."""
        return xxh3_128_hexdigest(read_file(self._run.labels))

    @cached_property
    def dataset(self) -> Dataset | None:
        """None if the data set is gone, or was packed again so that its ids name other images."""
        # A run that packed its own data takes the data along when it is moved.
        for location in (self.info.dataset, self._run.packed_data):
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
