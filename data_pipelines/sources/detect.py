"""Which layout a SOURCE is in."""

from data_pipelines.errors import WinnowError
from data_pipelines.index import INDEX_FILE, MANIFEST_FILE
from data_pipelines.sources import clothing1m, folders, table
from data_pipelines.sources.base import Columns, Source
from data_pipelines.storage import Location, exists, locate

_PUBLIC_DATA_SETS = (clothing1m,)
EXPECTED = (
    "A source is a folder with a subfolder of images for each class (photos/cat/1.jpg or "
    "photos/train/cat/1.jpg), a CSV, TSV or Parquet table with the columns path and label, "
    "WebDataset shards ('shards/{000..099}.tar'), or a public data set as it unpacks (see docs/data.md)."
)


def open_source(location: Location, columns: Columns) -> Source:
    found = locate(location)
    if all(exists(found / name) for name in (MANIFEST_FILE, INDEX_FILE)):
        raise WinnowError(f"{location} is packed already. Give it to `winnow train --data`.")
    try:
        path = folders.local_path(location)
    except WinnowError as error:
        raise WinnowError(f"{error} {EXPECTED}") from error
    if not path.is_dir():
        if path.suffix.lower() not in table.SUFFIXES:
            raise WinnowError(f"{location} is not a kind of file that Winnow reads. {EXPECTED}")
        return table.read(path, columns)
    if columns.required and (columns.label or columns.truth):
        raise WinnowError(
            f"{location} is a folder, so it has no columns. Give the table itself as the source."
        )
    return next(filter(None, (reader.read(path) for reader in _PUBLIC_DATA_SETS)), None) or folders.read(path)
