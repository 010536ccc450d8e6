"""Groups of images, such as one patient's, that stay on one side of every hold-out."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.sources.groups import group_numbers


def sample_groups(dataset: Dataset, column: str | None) -> NDArray[np.int64]:
    """A number for each sample id. A sample is alone if there is no column, or its cell is blank."""
    alone = np.arange(sum(dataset.manifest.samples.values()))
    if not column:
        return alone
    numbers = group_numbers(dataset.columns(), column, str(dataset.folder))
    return np.where(numbers < 0, alone, len(alone) + numbers)


def joined_groups(first: NDArray[np.integer], second: NDArray[np.integer]) -> NDArray[np.int64]:
    """Numbers from zero, which rows share if any chain of equal values in either array links them."""
    left, right = (np.unique(values, return_inverse=True)[1] for values in (first, second))
    count = len(left)
    links = coo_array((np.ones(count, dtype=np.bool_), (left, count + right)), (2 * count, 2 * count))
    return connected_components(links, directed=False)[1][left].astype(np.int64)
