"""Tables on disk: Parquet for programs, CSV for spreadsheets."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath
from xxhash import xxh3_64

from winnow.data_pipelines.storage import read_file, write_file

# Spreadsheets run cells that start with one of these. The apostrophe is here so that escaping can be undone,
# and the space because readers skip it.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'", " ")
_CHECKSUM_MARK = b"winnow-xxh3:"
_BLANK = b"0" * 16


def read_parquet(path: UPath, columns: list[str] | None = None) -> pa.Table:
    return parse_parquet(read_file(path), columns)


def parse_parquet(content: bytes, columns: list[str] | None = None) -> pa.Table:
    """Raises `pa.ArrowInvalid` if `write_parquet` wrote the file and any bit of it has changed since."""
    if (at := _checksum_at(content)) and content[at : at + len(_BLANK)] != _checksum(content, at):
        raise pa.ArrowInvalid("its checksum is wrong")
    try:
        return pq.ParquetFile(pa.BufferReader(content)).read(columns)
    except OSError as error:  # how Arrow reports some damage, which would pass for a failing disk
        raise pa.ArrowInvalid(str(error)) from error


def write_parquet(path: UPath, table: pa.Table) -> None:
    """Parquet's own checksums leave out headers and the footer, so the footer gets one of the whole file."""
    buffer = io.BytesIO()
    with pq.ParquetWriter(buffer, table.schema, compression="zstd") as writer:
        writer.write_table(table)
        # Unlike the schema's metadata, this does not follow the table into a file that a user saves.
        writer.add_key_value_metadata({"checksum": _CHECKSUM_MARK + _BLANK})
    content = buffer.getvalue()
    at = _checksum_at(content)
    write_file(path, content[:at] + _checksum(content, at) + content[at + len(_BLANK) :])


def has_checksum(content: bytes) -> bool:
    return bool(_checksum_at(content))


def _checksum_at(content: bytes) -> int:
    """Where the checksum's digits start, or 0 if the footer has none."""
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    found = content.rfind(_CHECKSUM_MARK, max(0, footer))
    return found + len(_CHECKSUM_MARK) if found >= 0 else 0


def _checksum(content: bytes, at: int) -> bytes:
    state = xxh3_64(memoryview(content)[:at])
    state.update(content[at + len(_BLANK) :])
    return state.hexdigest().encode()


def stack_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Their rows under all of their columns. A column whose types differ becomes text."""
    types: dict[str, set[pa.DataType]] = defaultdict(set)
    for field in (field for table in tables for field in table.schema):
        types[field.name].add(field.type)

    def column(table: pa.Table, name: str) -> pa.ChunkedArray | pa.Array:
        kind = next(iter(types[name])) if len(types[name]) == 1 else pa.string()
        if name not in table.column_names:
            return pa.nulls(len(table), kind)
        if table[name].type == kind:
            return table[name]
        return pa.array([None if cell is None else str(cell) for cell in table[name].to_pylist()], kind)

    return pa.concat_tables(pa.table({name: column(table, name) for name in types}) for table in tables)


def escape_cell(text: str) -> str:
    """Keep a spreadsheet from running `text` as a formula."""
    is_formula = text.startswith(_FORMULA_STARTS) and not re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text)
    return f"'{text}" if is_formula else text


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_STARTS) else text


def write_csv(path: UPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape_cell, header))
    writer.writerows([escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    write_file(path, text.getvalue().encode(errors="backslashreplace"))
