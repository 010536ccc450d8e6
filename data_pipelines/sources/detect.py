"""Which layout a SOURCE is in."""

from pathlib import Path

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.images import looks_like_image
from winnow.data_pipelines.index import is_packed
from winnow.data_pipelines.sources import (
    aircraft,
    cars,
    cifar,
    clothing1m,
    cub,
    dogs,
    folders,
    food101n,
    shards,
    table,
    webfg,
)
from winnow.data_pipelines.sources.base import Columns, Source
from winnow.data_pipelines.storage import Location, exists, is_local, locate

EXPECTED = (
    "A source is a folder with a subfolder of images for each class (photos/cat/1.jpg or "
    "photos/train/cat/1.jpg), a CSV, TSV or Parquet table with the columns path and label, "
    "WebDataset shards ('shards/{000..099}.tar'), or a public data set as it unpacks (see docs/data.md)."
)

_PUBLIC_DATA_SETS = (clothing1m, food101n, webfg, cub, dogs, cars, aircraft, cifar)


def open_source(location: Location, columns: Columns) -> Source:
    if found := shards.find(location):
        return shards.read(str(location), found, columns)
    anywhere = locate(location)
    if not exists(anywhere):
        raise WinnowError(f"{location} does not exist. {EXPECTED}")
    if is_packed(anywhere):
        raise WinnowError(f"{location} is packed already. Give it to `winnow train --data`.")
    if not is_local(anywhere) and anywhere.is_dir() and (found := shards.find_in(anywhere)):
        return shards.read(str(location), found, columns)

    path = folders.local_path(location)
    if not path.is_dir():
        if path.suffix.lower() not in table.SUFFIXES:
            raise WinnowError(f"{location} is not a kind of file that Winnow reads. {EXPECTED}")
        return table.read(path, columns)
    public = next(filter(None, (reader.read(path) for reader in _PUBLIC_DATA_SETS)), None)
    # The archive that a folder of images was unpacked from often still lies in it.
    if public is None and (found := shards.find_in(anywhere)) and not _has_images_in_subfolders(path):
        return shards.read(str(location), found, columns)
    if columns.required and (columns.label or columns.truth):
        raise WinnowError(
            f"{location} is a folder, so it has no columns. Give the table itself as the source."
        )
    return public or folders.read(path)


def _has_images_in_subfolders(folder: Path) -> bool:
    return any("/" in key and looks_like_image(file) for key, file in folders.walk(folder))
