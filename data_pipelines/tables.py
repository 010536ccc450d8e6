"""Tables on disk: Parquet for programs, CSV for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from winnow.data_pipelines.storage import read_file, write_file

# Spreadsheets run cells that start with one of these. The apostrophe is here so that escaping can be undone,
# and the space because readers skip it.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'", " ")


def read_parquet(path: UPath, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(read_file(path))).read(columns)


def write_parquet(path: UPath, table: pa.Table) -> None:
    buffer = io.BytesIO()
    pq.write_table(table, buffer, compression="zstd")
    write_file(path, buffer.getvalue())


def escape_cell(text: str) -> str:
    """Keep a spreadsheet from running `text` as a formula."""
    is_formula = text.startswith(_FORMULA_STARTS) and not re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text)
    return f"'{text}" if is_formula else text


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_STARTS) else text


def write_csv(path: UPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    write_file(path, text.getvalue().encode(errors="backslashreplace"))
