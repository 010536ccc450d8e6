"""The column that says whose an image is, such as a patient's or a photographer's."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.base import ColumnSpool, Source, some_of
from winnow.data_pipelines.sources.sheet import Sheet, plain_name


def group_numbers(columns: pa.Table, name: str, place: str) -> NDArray[np.int64]:
    """A number for each row, or -1 where its cell is blank. Each table may spell `name` its own way."""
    sheet, names = Sheet(place, columns, ()), columns.column_names
    spellings = [sheet.text(at) for at, each in enumerate(names) if plain_name(each) == plain_name(name)]
    if not spellings:
        has = f"it has {some_of(names, 20)}" if names else "it has none"
        raise WinnowError(
            f"--group-column: {place} has no column '{name}'. Besides paths, labels and splits {has}."
        )
    cells = pc.utf8_trim_whitespace(pc.max_element_wise(*spellings))
    is_blank = pc.equal(cells, "").to_numpy()
    if is_blank.all():
        raise WinnowError(f"--group-column: the column '{name}' of {place} is blank for every image.")
    return np.where(is_blank, -1, pc.index_in(cells, cells.unique()).to_numpy().astype(np.int64))


def has_groups(tables: Iterable[pa.Table], name: str) -> bool:
    for table in tables:
        with suppress(WinnowError):
            group_numbers(table, name, "")
            return True
    return False


def columns_of(source: Source) -> list[pa.Table]:
    """The tables of other columns that packing it would keep. This lists the whole source."""
    spool = ColumnSpool()
    deque(source.entries(spool), maxlen=0)
    return spool.tables
