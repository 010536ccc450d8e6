"""The MATLAB files that Stanford's data sets keep their labels in."""

from pathlib import Path
from typing import Any

import numpy as np

from winnow.data_pipelines.sources.base import damaged, require


def read_variable(path: Path, name: str) -> list[Any]:
    from scipy.io import loadmat  # slow to import, and most sources never need it

    require(path)
    try:
        return np.atleast_1d(loadmat(path, squeeze_me=True, variable_names=[name])[name]).tolist()
    except Exception as error:  # SciPy's parser raises almost any type on damaged input
        raise damaged(path, f"its variable `{name}` cannot be read") from error
