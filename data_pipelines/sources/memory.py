"""Data that a Python program holds. Its libraries are recognised without importing them."""

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.pixel_scale import encode_array
from winnow.data_pipelines.sources import table
from winnow.data_pipelines.sources.arrow import (
    IMAGES_AT_ONCE,
    embedded,
    from_arrow,
    from_table,
    image_column,
    scalar_columns,
)
from winnow.data_pipelines.sources.base import SPLIT_NAMES, Entry, Hints, Source, Spool, class_name, printable
from winnow.data_pipelines.sources.sheet import LABEL_NAMES, Embedded, Sheet, array_of, plain_name

ACCEPTED = (
    "Give a path or a URL; a pandas or Arrow table; a Hugging Face Dataset; a torch Dataset, with a length, "
    "of (image, label) pairs; or a dict of one kind of these by split, such as a DatasetDict."
)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def read(data: Any, hints: Hints) -> Source:
    name = f"the {type(data).__name__}"
    by_split = isinstance(data, Mapping) and data and all(str(key).lower() in SPLIT_NAMES for key in data)
    parts = {SPLIT_NAMES[key.lower()]: part for key, part in data.items()} if by_split else {None: data}
    sheets = [as_sheet(f"{name}'s {split}" if split else name, part) for split, part in parts.items()]
    if all(sheets):
        here = Path.cwd()
        tables = [
            table.Table(replace(sheet, split=split), here)
            for split, sheet in zip(parts, sheets, strict=True)
            if sheet
        ]
        return table.read(name, tables, here, hints)
    if not all(map(_is_torch_dataset, parts.values())):
        raise WinnowError(f"Winnow cannot read images from this {type(data).__name__}. {ACCEPTED}")
    sources = {split: _torch_source(name, part) for split, part in parts.items()}

    def entries(spool: Spool) -> Iterator[Entry]:
        for split, source in sources.items():
            for entry in source.entries(spool):
                yield entry._replace(key=f"{split}/{entry.key}", split=split) if split else entry

    return replace(next(iter(sources.values())), entries=entries)


def _is_torch_dataset(data: object) -> bool:
    is_indexed = _is_a(data, "torch", "Dataset") and not _is_a(data, "torch", "IterableDataset")
    return is_indexed and hasattr(data, "__len__")


def _is_a(data: object, package: str, name: str) -> bool:
    return any(
        (kind.__module__.partition(".")[0], kind.__name__) == (package, name) for kind in type(data).__mro__
    )


def as_sheet(name: str, data: Any) -> Sheet | None:
    """None if `data` is no kind of table."""
    if _is_a(data, "pandas", "DataFrame"):
        return _from_pandas(name, data)
    if _is_a(data, "datasets", "Dataset"):
        return _from_hugging_face(name, data)
    if (
        not _is_a(data, "pyarrow", "ChunkedArray")
        and hasattr(data, "schema")
        and hasattr(data, "__arrow_c_stream__")
    ):
        return from_table(name, pa.table(data))
    return None


def _from_hugging_face(name: str, data: Any) -> Sheet:
    # As Arrow, the rows come in the Dataset's own order and selection, with their images still encoded.
    rows, schema = data.with_format("arrow"), data.features.arrow_schema
    scalars = scalar_columns(schema)
    return from_arrow(
        name,
        schema,
        rows.select_columns(scalars)[:] if scalars else pa.table({}),
        lambda column: (batch[0] for batch in rows.select_columns([column]).iter(IMAGES_AT_ONCE)),
    )


def _from_pandas(name: str, frame: Any) -> Sheet:
    if any(index is not None and index not in frame.columns for index in frame.index.names):
        frame = frame.reset_index()
    columns = [(str(column).strip(), values) for column, values in frame.items()]
    firsts = [next(iter(values.dropna()), None) for _, values in columns]
    is_object = [
        isinstance(first, Image.Image | np.ndarray | bytes | dict | list | tuple) or _is_tensor(first)
        for first in firsts
    ]
    scalars = [pair for pair, skipped in zip(columns, is_object, strict=True) if not skipped]
    cells = pa.table([array_of(values) for _, values in scalars], names=[column for column, _ in scalars])
    image = image_column(
        name, [column for (column, _), first in zip(columns, firsts, strict=True) if _is_image(first)]
    )

    def images() -> Iterator[Embedded]:
        values = dict(columns)[image or ""]
        for row, (cell, is_blank) in enumerate(zip(values, values.isna(), strict=True), 1):
            yield (
                (None, None)
                if is_blank
                else embedded(cell if isinstance(cell, dict) else encoded_image(f"{name}, row {row}", cell))
            )

    return replace(
        from_arrow(name, cells.schema, cells, lambda _: ()),
        rows=range(1, len(frame) + 1),
        unread=[column for (column, _), skipped in zip(columns, is_object, strict=True) if skipped],
        images=images if image else None,
    )


def _is_tensor(value: object) -> bool:
    return _is_a(value, "torch", "Tensor")


def _is_image(value: Any) -> bool:
    is_encoded = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
    return is_encoded or isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (2, 3)


def _torch_source(name: str, data: Any) -> Source:
    """Keys are positions in `data`, or an ImageFolder's paths."""
    whole, positions = data, list(range(len(data)))
    while type(whole).__name__ == "Subset" and _is_a(whole, "torch", "Subset"):
        whole, positions = whole.dataset, [int(whole.indices[at]) for at in positions]
    is_relabelled = getattr(whole, "target_transform", None) is not None
    known = getattr(whole, "classes", None)
    classes = (
        [class_name(str(each)) for each in known]
        if isinstance(known, list | tuple) and not is_relabelled
        else []
    )
    # An ImageFolder's files are better than what its transform makes of them.
    has_files = type(whole).__getitem__.__qualname__ == "DatasetFolder.__getitem__" and not is_relabelled

    def entries(spool: Spool) -> Iterator[Entry]:
        for number, position in enumerate(positions):
            place = f"{name}, item {number}"
            image, label = whole.samples[position] if has_files else _pair(place, data[number])
            key = printable(os.path.relpath(image, whole.root)) if has_files else str(number)
            text, content = _label_text(place, label, classes), encoded_image(place, image)
            if not text:
                yield Entry(key, problem=f"no label: item {number}")
            elif isinstance(content, str):
                yield Entry(key, text, None, str(Path(content).absolute()))
            else:
                yield Entry(key, text, None, *spool.keep(content))

    return Source(name, entries, order=classes)


def _pair(place: str, item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        images = [value for value in item.values() if _is_image(value)]
        labels = [value for key, value in item.items() if plain_name(str(key)) in LABEL_NAMES]
        if len(images) == len(labels) == 1:
            return images[0], labels[0]
    elif isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    raise WinnowError(
        f"{place} is a {type(item).__name__}, where (image, label) or a dict of the two is needed."
    )


def _label_text(place: str, label: Any, classes: list[str]) -> str:
    if hasattr(label, "reshape"):  # NumPy's or torch's
        values = label.reshape(-1).tolist()
        label = values[0] if len(values) == 1 else values
    if not isinstance(label, str | int | float | None):
        raise WinnowError(f"{place}: the label is {label!r:.60}, where one class name or number is needed.")
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if isinstance(label, int) and 0 <= label < len(classes):
        return classes[label]
    return "" if label is None or label != label else class_name(str(label))


def encoded_image(place: str, image: Any) -> bytes | str:
    """The image without loss, as bytes that `prepare_image` reads. Or its path."""
    if isinstance(image, bytes | str | os.PathLike):
        return os.fspath(image)
    if _is_tensor(image):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if (
        isinstance(image, np.ndarray)
        and image.ndim == 3
        and image.shape[0] in (1, 3, 4)
        and image.shape[2] > 4
    ):
        image = image.transpose(1, 2, 0)
    if isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[2] == 1:
        image = image[..., 0]
    if (
        isinstance(image, np.ndarray)
        and image.size
        and image.dtype.kind in "buif"
        and image.ndim > 1
        and image.shape[2:] in ((), (3,), (4,))
    ):
        if image.dtype != np.uint8:
            return encode_array(image)
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        found = (
            f"an array of shape {image.shape}"
            if isinstance(image, np.ndarray)
            else f"a {type(image).__name__}"
        )
        raise WinnowError(
            f"{place}: the image is {found}. Give a PIL image, a path, encoded bytes, "
            "or an array or tensor of height, width and 1, 3 or 4 channels."
        )
    buffer = io.BytesIO()
    try:
        if image.mode in _PNG_MODES:
            image.save(buffer, "PNG", compress_level=0, exif=image.getexif())
        else:
            image.save(buffer, "TIFF")
    except OSError:  # Pillow decodes only now; the empty bytes get this one image rejected
        return b""
    return buffer.getvalue()
