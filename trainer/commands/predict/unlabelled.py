"""Everything that `predict` takes, listed with no regard to labels."""

import os
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from winnow.data_pipelines.formats import has_image_suffix, looks_like_image
from winnow.data_pipelines.index import Dataset, is_packed
from winnow.data_pipelines.sources import folders, memory, shards, table
from winnow.data_pipelines.sources.base import Entry, Hints, Source, Spool, named_split, printable
from winnow.data_pipelines.sources.columns import Header
from winnow.data_pipelines.sources.detect import Data, is_location, open_source
from winnow.data_pipelines.sources.locating import joined
from winnow.data_pipelines.sources.sheet import ID_NAMES, PATH_NAMES, Sheet, from_rows, plain_name
from winnow.data_pipelines.sources.table_files import read_sheets
from winnow.data_pipelines.storage import Location, is_url, locate
from winnow.trainer.commands.predict.inputs import Inputs, PackedInputs


def open_images(images: Data, hints: Hints, spool: Spool) -> Inputs:
    if is_location(images) and is_packed(images):
        inputs: Inputs = PackedInputs(Dataset(images))
    elif (items := _as_list(images)) is not None:
        inputs = Inputs("the images given", list(_listed(items, spool)))
    elif is_location(images) and _is_image_or_folder(images):
        entries = [Entry(key, file=str(file)) for key, file in folders.list_images(images)]
        inputs = Inputs(str(images), entries)
    else:
        source = _source(images, hints)
        # With a file to read, the only problem that a reader reports is a missing label.
        entries = [entry._replace(problem="") if entry.file else entry for entry in source.entries(spool)]
        inputs = Inputs(source.name, entries)
    if len({entry.key for entry in inputs.entries}) < len(inputs.entries):
        inputs.entries = [
            entry._replace(key=f"{entry.split}/{entry.key}") if entry.split else entry
            for entry in inputs.entries
        ]
    return inputs


def _as_list(images: Data) -> Iterable[Data] | None:
    """An array or a pandas Series of one axis holds paths, and one of four axes is a batch."""
    if getattr(images, "ndim", 0) in (1, 4):
        return images
    if isinstance(images, Image.Image | np.ndarray | torch.Tensor | bytes):
        return [images]
    return images if isinstance(images, Sequence | Set | Iterator) and not is_location(images) else None


def _listed(items: Iterable[Data], spool: Spool) -> Iterator[Entry]:
    """Keys are the paths as they were given, or else positions."""
    for number, item in enumerate(items):
        if not is_location(item):
            content = memory.encoded_image(f"Item {number} of the images", item)
            assert isinstance(content, bytes)
            yield Entry(str(number), "", None, *spool.keep(content))
        elif (path := Path(str(item)).expanduser().absolute()).is_dir():
            files = folders.walk(path, f"{str(item).rstrip('/')}/")
            yield from (Entry(key, file=file) for key, file in files)
        else:
            yield Entry(printable(str(item)), file=str(path))


def _is_image_or_folder(location: Location) -> bool:
    """As against a table, shards, or a folder whose images are all inside such files."""
    if is_url(location) or shards.find(location):
        return False
    path = folders.local_path(location)
    if not path.is_dir():
        return not is_table(location)
    return any(has_image_suffix(key) or looks_like_image(file) for key, file in folders.walk(path))


def is_table(images: Data) -> bool:
    return (
        is_location(images) and (path := locate(images)).suffix.lower() in table.SUFFIXES and path.is_file()
    )


def _source(images: Data, hints: Hints) -> Source:
    if is_table(images):
        path = folders.local_path(images)
        listed = _path_list(path, hints.images or path.parent)
        sheets = [listed] if listed else read_sheets(locate(path))
        tables = [table.Table(_with_one_label(sheet), path.parent, path) for sheet in sheets]
        # The role decides where an id fits both an image in train/ and one in test/.
        return table.read(
            str(path), tables, path.parent, replace(hints, role=named_split(path.name) or "test")
        )
    if sheet := memory.as_sheet(name := f"the {type(images).__name__}", images):
        sheet = replace(sheet, rows=range(1, len(images) + 1))  # a sheet of images alone counts none
        return table.read(name, [table.Table(_with_one_label(sheet), Path.cwd())], Path.cwd(), hints)
    return open_source(images, hints)


def _path_list(file: Path, base: Path) -> Sheet | None:
    """A path a line, as `find` prints them. Other tables' readers would split it at spaces and commas."""
    if file.suffix.lower() not in (".txt", ".csv", ".tsv"):
        return None
    lines = [os.fsdecode(line) for line in file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()]
    rows = [(number, [printable(line.strip('"'))]) for number, line in enumerate(lines, 1) if line.strip()]
    paths = [path for _, (path,) in rows]
    if paths and plain_name(paths[0]) in (*PATH_NAMES, *ID_NAMES):
        return from_rows(str(file), paths[:1], rows[1:])
    if all(map(has_image_suffix, paths)) and any(os.path.lexists(joined(base, path)) for path in paths):
        return from_rows(str(file), ["path"], rows)
    return None


def _with_one_label(sheet: Sheet) -> Sheet:
    """The columns that lead to the images. A label is one of them, where file names recur in each class."""
    header = Header(sheet)
    path, label = header.path(), header.usual_labels(header.others(set()))[:1]
    if path is None and not sheet.images:
        raise header.error("no column holds the images' paths", "Name that column `path`.")
    kept = [at for at, name in enumerate(header.names) if at == path or plain_name(name) == "key"]
    labels = sheet.cells.column(label[0]) if label else pa.nulls(len(sheet.rows), pa.string())
    columns = [*(sheet.cells.column(at) for at in kept), labels]
    names = [*("key" if plain_name(header.names[at]) == "key" else "path" for at in kept), "label"]
    class_names = {"label": sheet.class_names.get(header.names[label[0]], ())} if label else {}
    splits = [at for at, name in enumerate(header.names) if plain_name(name) == "split"]
    if splits and header.looks_like_splits(splits[0]):
        columns, names = [*columns, sheet.cells.column(splits[0])], [*names, "split"]
    return replace(sheet, cells=pa.table(columns, names=names), unread=(), class_names=class_names)
