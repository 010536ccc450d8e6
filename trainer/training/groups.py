"""Groups of images, such as one patient's, that stay on one side of every hold-out."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.sources.base import some_of
from winnow.data_pipelines.sources.sheet import Sheet, plain_name


def sample_groups(dataset: Dataset, column: str | None) -> NDArray[np.int64]:
    """A number for each sample id. A sample is alone if there is no column, or its cell is blank."""
    alone = np.arange(sum(dataset.manifest.samples.values()))
    if not column:
        return alone
    name = find_group_column(dataset.manifest.columns, column, str(dataset.folder))
    cells = pc.utf8_trim_whitespace(Sheet(str(dataset.folder), dataset.columns().select([name]), ()).text(0))
    codes = cells.combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
    return np.where(pc.equal(cells, "").to_numpy(), alone, len(alone) + codes)


def find_group_column(columns: list[str], wanted: str, place: str) -> str:
    """The column's name as the source spells it."""
    found = [name for name in columns if plain_name(name) == plain_name(wanted)]
    if not found:
        has = f"has {some_of(columns, 20)}" if columns else "has none"
        raise WinnowError(
            f"--group-column: {place} has no column '{wanted}'. Besides the images and labels it {has}."
        )
    return wanted if wanted in found else found[0]


def joined_groups(first: NDArray[np.integer], second: NDArray[np.integer]) -> NDArray[np.int64]:
    """Numbers from zero, which rows share if any chain of equal values in either array links them."""
    left, right = (np.unique(values, return_inverse=True)[1] for values in (first, second))
    count = len(left)
    links = coo_array((np.ones(count, dtype=np.bool_), (left, count + right)), (2 * count, 2 * count))
    return connected_components(links, directed=False)[1][left].astype(np.int64)
