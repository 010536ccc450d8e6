"""A table as every format's reader hands it on."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Split

# Best first, spelled as `plain_name` leaves them.
PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file"),
    *("imagefile", "imagename", "image", "img", "key"),
)
ID_NAMES = (
    *("filepaths", "paths", "imagepaths", "filenames", "files", "fname", "imagefilename", "imgname"),
    *("imageid", "imgid", "fileid", "photoid", "images", "photo", "picture", "id", "idcode", "name"),
)
LABEL_NAMES = ("label", "labels", "class", "classname", "cls", "category", "target")

_BATCH_ROWS = 8192

Embedded = tuple[bytes | str | None, str | None]  # an image or its path, and its name


def plain_name(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\s_-]", "", name).casefold()


@dataclass(frozen=True)
class Sheet:
    name: str
    cells: pa.Table  # the columns that hold one number or text a row. Names may repeat or be blank
    rows: Sequence[int]  # each row's number, for messages
    unread: Sequence[str] = ()  # the names of columns that hold images or lists
    images: Callable[[], Iterator[Embedded]] | None = None  # if the rows hold their images
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of columns of class numbers
    split: Split | None = None  # what the table's name says of all its rows

    def text(self, column: int) -> pa.ChunkedArray:
        cells = self.cells.column(column)
        try:
            return pc.if_else(cells.is_null(nan_is_null=True), "", cells.cast(pa.large_string()))
        except pa.ArrowException as error:
            name = self.cells.column_names[column]
            raise WinnowError(f"{self.name}: the column '{name}' cannot be read as text: {error}") from error

    def words(self, column: int) -> pa.ChunkedArray:
        return pc.utf8_lower(pc.utf8_trim_whitespace(self.text(column)))

    def counts(self, column: int) -> dict[str, int]:
        """How often each of the `words` occurs, blanks aside."""
        counts = self.words(column).value_counts()
        return {count["values"]: count["counts"] for count in counts.to_pylist() if count["values"]}


def is_scalar(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType))


def from_rows(name: str, header: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> Sheet:
    """From numbered rows of text that are as wide as the header."""
    schema = pa.schema([(column.strip(), pa.string()) for column in header])
    numbers: list[int] = []
    batches = []
    remaining = iter(rows)
    while batch := list(islice(remaining, _BATCH_ROWS)):
        numbers += (number for number, _ in batch)
        batches.append(pa.record_batch(list(zip(*(cells for _, cells in batch), strict=True)), schema=schema))
    return Sheet(name, pa.Table.from_batches(batches, schema), numbers)


def from_records(name: str, records: Iterable[tuple[int, Mapping[str, Any]]]) -> Sheet:
    """From numbered JSON objects, whose fields need not be the same."""
    numbers: list[int] = []
    columns: dict[str, list[Any]] = {}
    for number, record in records:
        for column, value in record.items():
            values = columns.setdefault(column, [])
            values += [*[None] * (len(numbers) - len(values)), value]
        numbers.append(number)
    arrays = {
        column: array_of(values + [None] * (len(numbers) - len(values)))
        for column, values in columns.items()
        if not any(isinstance(value, list | dict) for value in values)
    }
    return Sheet(name, pa.table(arrays), numbers, unread=[name for name in columns if name not in arrays])


def array_of(values: Any) -> pa.Array:
    """Text, where the values have no one type."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        # NaN is how pandas spells a blank, and it differs from itself.
        texts = (None if value is None or value != value else str(value) for value in values)
        return pa.array(
            [text and text.encode(errors="backslashreplace").decode() for text in texts], pa.string()
        )
