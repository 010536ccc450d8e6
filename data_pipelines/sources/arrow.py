"""Parquet files and Arrow tables, with Hugging Face's embedded images and class names."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.sheet import Embedded, Sheet, is_scalar, plain_name
from winnow.data_pipelines.storage import is_local, read_file

IMAGES_AT_ONCE = 64
_IMAGE_NAMES = ("image", "img", "imagebytes", "jpg", "jpeg", "png", "webp", "bytes")
_READ_BUFFER = 1 << 20


def read_parquet_sheet(path: UPath) -> Sheet:
    def opened() -> pq.ParquetFile:
        source = str(path) if is_local(path) else pa.BufferReader(read_file(path))
        return pq.ParquetFile(source, buffer_size=_READ_BUFFER, pre_buffer=False)

    def batches(column: str) -> Iterator[pa.Array]:
        try:
            with opened() as file:
                yield from (batch[0] for batch in file.iter_batches(IMAGES_AT_ONCE, columns=[column]))
        except (pa.ArrowException, OSError) as error:
            raise unreadable(error) from error

    def unreadable(error: Exception) -> WinnowError:
        return WinnowError(f"{path} cannot be read as Parquet: {error}")

    try:
        with opened() as file:
            schema = file.schema_arrow
            cells = file.read(scalar_columns(schema))
    except (pa.ArrowException, OSError) as error:
        raise unreadable(error) from error
    return from_arrow(str(path), schema, cells, batches)


def read_arrow_sheet(path: UPath) -> Sheet:
    """An Arrow stream, as Hugging Face's `save_to_disk` writes it. Mapped, so its images take no memory."""
    try:
        source = pa.memory_map(str(path)) if is_local(path) else pa.BufferReader(read_file(path))
        rows = pa.ipc.open_stream(source).read_all()
        rows.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise WinnowError(f"{path} cannot be read as an Arrow stream: {error}") from error
    return from_table(str(path), rows)


def from_table(name: str, rows: pa.Table) -> Sheet:
    return from_arrow(
        name,
        rows.schema,
        rows.select(scalar_columns(rows.schema)),
        lambda column: (batch[0] for batch in rows.select([column]).to_batches(IMAGES_AT_ONCE)),
    )


def scalar_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if is_scalar(field.type)]


def from_arrow(
    name: str, schema: pa.Schema, cells: pa.Table, batches: Callable[[str], Iterable[pa.Array]]
) -> Sheet:
    """`cells` has the scalar columns. `batches` reads another a little at a time, as images fill memory."""
    kept = [
        at for at, column in enumerate(cells.column_names) if not column.startswith("__")
    ]  # pandas's index
    columns = [cells.column(at) for at in kept]
    decoded = [
        pc.cast(each, each.type.value_type) if pa.types.is_dictionary(each.type) else each for each in columns
    ]
    image = image_column(name, [field.name for field in schema if _holds_images(field)])
    return Sheet(
        name,
        pa.table(decoded, names=[cells.column_names[at].strip() for at in kept]),
        rows=range(1, len(cells) + 1),
        unread=[field.name for field in schema if not is_scalar(field.type)],
        images=(lambda: (embedded(cell) for batch in batches(image) for cell in batch.to_pylist()))
        if image
        else None,
        class_names=_class_names(schema),
    )


def image_column(table: str, candidates: Sequence[str]) -> str | None:
    usual = [name for name in candidates if plain_name(name) in _IMAGE_NAMES]
    if len(usual or candidates) > 1:
        raise WinnowError(
            f"{table}: the columns {', '.join(candidates)} all hold images. Name the one to use `image`."
        )
    return next(iter(usual or candidates), None)


def embedded(cell: Any) -> Embedded:
    return (
        (cell.get("bytes") or cell.get("path"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    )


def _holds_images(field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return "bytes" in field.type.names
    return "binary" in str(field.type) and plain_name(field.name) in _IMAGE_NAMES


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return {
        name: list(map(str, feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }
