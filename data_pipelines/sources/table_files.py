"""The kinds of file that hold a table."""

import io
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources import delimited
from winnow.data_pipelines.sources.arrow import read_arrow_sheet, read_parquet_sheet
from winnow.data_pipelines.sources.base import named_split
from winnow.data_pipelines.sources.sheet import Sheet, from_records, from_rows
from winnow.data_pipelines.storage import read_file

PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", *_JSON_LINES_SUFFIXES, *PARQUET_SUFFIXES, ".arrow")


def read_sheets(path: UPath) -> list[Sheet]:
    """One sheet, unless a workbook has one for each split."""
    name, suffix = str(path), path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return [read_parquet_sheet(path)]
    if suffix == ".arrow":
        return [read_arrow_sheet(path)]
    content = read_file(path)
    if suffix == ".xlsx":
        return _workbook(name, content)
    if suffix == ".json":
        return [from_records(name, enumerate(_records(name, parse_json(name, content)), 1))]
    if suffix in _JSON_LINES_SUFFIXES:
        return [from_records(name, _json_lines(name, content))]
    return [delimited.read(name, content)]


def parse_json(place: str, content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise WinnowError(f"{place} is not valid JSON: {error}.") from error


def _json_lines(name: str, content: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(content.splitlines(), 1):
        if line.strip():
            if not isinstance(record := parse_json(f"{name}, row {number}", line), dict):
                raise WinnowError(f'{name}, row {number}: write it like {{"path": "1.jpg", "label": "cat"}}.')
            yield number, record


def _records(name: str, content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        return content
    if isinstance(content, dict) and not any(isinstance(value, list | dict) for value in content.values()):
        return [{"path": path, "label": label} for path, label in content.items()]
    raise WinnowError(f'{name} is not a table. Write it like [{{"path": "1.jpg", "label": "cat"}}, ...].')


def _workbook(name: str, content: bytes) -> list[Sheet]:
    import openpyxl  # slow to import

    try:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        pages = [page for page in book.worksheets if page.sheet_state == "visible"]
        sheets = {page.title: sheet for page in pages if (sheet := _worksheet(name, page))}
    except WinnowError:
        raise
    except Exception as error:  # a damaged archive of XML raises almost any type
        raise WinnowError(
            f"{name} cannot be read as a workbook ({error}). Save it as 'CSV UTF-8'."
        ) from error
    if len(sheets) == 1:
        return list(sheets.values())
    if sheets and all(map(named_split, sheets)):
        return [
            replace(sheet, name=f"{name}, {title}", split=named_split(title))
            for title, sheet in sheets.items()
        ]
    raise WinnowError(
        f"{name} has tables on the sheets {', '.join(sheets)}. Save the one with the labels as 'CSV UTF-8'."
        if sheets
        else f"{name} has no header that names the images' paths. Its first row should be like: path, label"
    )


def _worksheet(name: str, page: Any) -> Sheet | None:
    page.reset_dimensions()  # some writers state a wrong size
    rows = ([_cell_text(cell) for cell in row] for row in page.iter_rows(values_only=True))
    top = list(islice(rows, delimited.MAX_TITLE_LINES))
    if (found := delimited.find_header({"": top})) is None:
        return None
    _, header, start = found
    blanks = [""] * len(header)
    numbered = islice(enumerate(chain(top, rows), 1), start, None)
    return from_rows(
        name,
        header,
        (
            (number, (cells + blanks)[: len(header)])
            for number, cells in numbered
            if any(cells) and cells != header
        ),
    )


def _cell_text(cell: object) -> str:
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
