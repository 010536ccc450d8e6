"""Which layout a SOURCE is in."""

import os
from pathlib import Path
from typing import Any, TypeGuard

from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import looks_like_image
from winnow.data_pipelines.index import is_packed
from winnow.data_pipelines.sources import (
    aircraft,
    any_folder,
    cars,
    cifar,
    clothing1m,
    cub,
    dogs,
    file_names,
    folders,
    food101n,
    memory,
    shards,
    table,
    webfg,
    webvision,
)
from winnow.data_pipelines.sources.base import Hints, Source
from winnow.data_pipelines.storage import Location, exists, is_local, locate

EXPECTED = (
    "A source is a folder with a subfolder of images for each class (photos/cat/1.jpg or "
    "photos/train/cat/1.jpg), a table with the columns path and label, "
    "WebDataset shards ('shards/{000..099}.tar'), or a public data set as it unpacks (see docs/data.md)."
)

_PUBLIC_DATA_SETS = (
    *(reader.read for reader in (clothing1m, food101n, webfg, webvision, cub, dogs, cars, aircraft, cifar)),
    file_names.read_animal10n,
)

Data = Any  # a `Location`, or what `memory.ACCEPTED` lists


def is_location(data: Data) -> TypeGuard[Location]:
    return isinstance(data, str | os.PathLike | UPath)


def images_folder(images: Location | None) -> Path | None:
    folder = None if images is None else folders.local_path(images)
    if folder and not folder.is_dir():
        raise WinnowError(f"--images is {images}, which is not a folder.")
    return folder


def open_source(location: Data, hints: Hints) -> Source:
    if not is_location(location):
        return memory.read(location, hints)
    if found := shards.find(location):
        return shards.read(str(location), found, hints)
    anywhere = locate(location)
    if not exists(anywhere):
        raise WinnowError(f"{location} does not exist. {EXPECTED}")
    if is_packed(anywhere):
        raise WinnowError(f"{location} is packed already. Give it to `winnow train --data`.")
    if not is_local(anywhere) and anywhere.is_dir() and (found := shards.find_in(anywhere)):
        return shards.read(str(location), found, hints)

    path = folders.local_path(location)
    if not path.is_dir():
        if path.suffix.lower() not in table.SUFFIXES:
            raise WinnowError(
                f"{location} is not a kind of file that Winnow reads. Tables are "
                f"{', '.join(table.SUFFIXES)}, and other archives must be unpacked. {EXPECTED}"
            )
        return table.read_file(path, hints)
    if hints.labels_from == "names":
        return file_names.read(path)
    if hints.labels_from is None:
        if public := next(filter(None, (read(path) for read in _PUBLIC_DATA_SETS)), None):
            if hints.role == "train" and (hints.label or hints.truth):
                raise WinnowError(f"{location} is a public data set, which has no columns to choose from.")
            return public
        # The archive that a folder of images was unpacked from often still lies in it.
        if (found := shards.find_in(anywhere)) and not _has_images_in_subfolders(path):
            return shards.read(str(location), found, hints)
    return any_folder.read(path, hints)


def _has_images_in_subfolders(folder: Path) -> bool:
    return any("/" in key and looks_like_image(file) for key, file in folders.walk(folder))
