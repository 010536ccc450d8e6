"""What a finished audit holds, with an entry for each row of its labels.parquet."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import Result
from winnow import Dataset
from winnow.trainer.runs.label_table import LabelTable
from winnow.trainer.training.kept_features import features_of_run


def table_of(run: Result) -> LabelTable:
    return LabelTable(run.folder)


def features_of(run: Result) -> NDArray[np.float32]:
    return features_of_run(
        run.folder, _dataset(run).samples().digest[table_of(run).sample_id]
    ).features.astype(np.float32)


def truth_of(run: Result) -> NDArray[np.int32]:
    """Positions among the classes, and negative for an image of no class."""
    return _dataset(run).samples().truth[table_of(run).sample_id]


def is_wrong(run: Result) -> NDArray[np.bool_]:
    return table_of(run).given != truth_of(run)


def name_of(path: Path | str) -> str:
    """An image's folder and file name."""
    return "/".join(Path(path).parts[-2:])


def names_of(run: Result) -> list[str]:
    return [name_of(key) for key in table_of(run).keys.to_pylist()]


def _dataset(run: Result) -> Dataset:
    return Dataset(run.folder.read_info().dataset)
