"""Tables of text: CSV and its kin, and lists of "path label". Also where any grid of cells has its header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.sources.base import SPLIT_NAMES
from winnow.data_pipelines.sources.sheet import ID_NAMES, PATH_NAMES, Sheet, from_rows, plain_name
from winnow.data_pipelines.tables import unescape_cell

MAX_TITLE_LINES = 20
_SEPARATORS = ",\t;|"

Rows = Iterator[tuple[int, Sequence[str]]]


def read(name: str, content: bytes) -> Sheet:
    text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="")
    try:
        top = list(islice(text, MAX_TITLE_LINES))
        text.seek(0)
        readings = {mark: [next(_reader([line], mark)) for line in top] for mark in _SEPARATORS}
        found = find_header(readings)
        if found is None:
            found = _named_header({" ": [line.split() for line in top]}, (*PATH_NAMES, *ID_NAMES), len(top))
        if found is None and {len(line.split()) for line in top} - {0} == {1}:
            found = "\t", ["path"], 0
        if found is None:
            return from_rows(name, ("path", "label"), _listed_rows(name, top, text))
        separator, header, start = found
        return from_rows(name, header, _separated_rows(name, text, separator, header, start))
    except UnicodeDecodeError as error:
        raise WinnowError(f"{name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise WinnowError(f"{name} cannot be read as CSV: {error}. Check its quotes.") from error


def find_header(readings: dict[str, list[list[str]]]) -> tuple[str, list[str], int] | None:
    """The separator, the column names and where the rows start, given the top lines by separator.

    The header is the first line that names a path column, or else the line above the first image's name.
    """
    first_image = min(
        (
            (number, mark)
            for mark, lines in readings.items()
            for number, cells in enumerate(lines)
            if _width(cells) > 1 and any(map(_names_an_image, cells))
        ),
        key=lambda found: found[0],
        default=None,
    )
    above = first_image[0] if first_image else MAX_TITLE_LINES
    if named := _named_header(readings, PATH_NAMES, above) or _named_header(readings, ID_NAMES, above):
        return named
    if first_image:
        start, mark = first_image
        cells = readings[mark][start]
        titles = [number for number in range(start) if any(readings[mark][number])]
        if titles and _width(header := readings[mark][titles[-1]]) >= _width(cells):
            return mark, header, titles[-1] + 1
        names = ["path" if _names_an_image(cell) else "label" for cell in cells[: _width(cells)]]
        return mark, names if sorted(names) == ["label", "path"] else _numbered_names(cells), start
    for mark, lines in readings.items():
        start, cells = next(((number, cells) for number, cells in enumerate(lines) if any(cells)), (0, []))
        if _width(cells) > 1 and not any(map(_names_an_image, " ".join(cells).split())):
            has_id = _width(cells) == 2 and any(map(str.isdigit, cells[0]))
            return (mark, ["path", "label"], start) if has_id else (mark, cells, start + 1)
    return None


def _named_header(
    readings: dict[str, list[list[str]]], names: Sequence[str], above: int
) -> tuple[str, list[str], int] | None:
    for number in range(above):
        for mark, lines in readings.items():
            cells = lines[number] if number < len(lines) else []
            plain = set(map(plain_name, cells)) - {""}
            if len(plain) > 1 and not plain.isdisjoint(names) and not any(map(_names_an_image, cells)):
                return mark, cells, number + 1
    return None


def _numbered_names(cells: Sequence[str]) -> list[str]:
    return [f"column {number + 1}" for number in range(len(cells))]


def _names_an_image(cell: str) -> bool:
    return has_image_suffix(cell.strip())


def _width(cells: Sequence[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separated_rows(name: str, text: Iterable[str], separator: str, header: list[str], start: int) -> Rows:
    """The rows that are not blank, numbered by line and as wide as the header."""
    reader = _reader(islice(text, start, None), separator)
    line = start
    for cells in reader:
        row, line = line + 1, start + reader.line_num
        if line > row and (
            cells[-1].endswith(("\n", "\r"))
            or line - row > MAX_TITLE_LINES
            or any(_holds_rows(cell, separator, len(header)) for cell in cells)
        ):
            raise WinnowError(
                f"{name}, row {row}: a double quote is not closed on its line, and takes in the next rows. "
                "Close or remove it."
            )
        if any(cell.strip() for cell in cells[len(header) :]):
            raise WinnowError(
                f"{name}, row {row}: {len(cells)} cells under {len(header)} column names. "
                f"Put double quotes around cells that hold {separator!r}."
            )
        if cells != header and any(map(str.strip, cells)):
            yield row, [*map(unescape_cell, cells[: len(header)]), *[""] * (len(header) - len(cells))]


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    """Whether a cell's lines are rows that a quote swallowed. In prose, a space follows each comma."""
    lines = [line.split(separator) for line in cell.splitlines()]
    return len(lines) > 1 and any(
        len(parts) > 1
        and (any(map(_names_an_image, parts)) or (len(parts) >= width and not parts[1].startswith(" ")))
        for parts in lines
    )


def _listed_rows(name: str, top: list[str], text: Iterable[str]) -> Rows:
    """Lines of "path label". Either may hold spaces if the path ends like an image's name."""
    pairs = [_path_and_label(line) for line in top]
    start = next((number for number, (path, _) in enumerate(pairs) if has_image_suffix(path)), 0)
    labels = [label.split() for _, label in pairs[start:] if label]
    has_more_fields = all(
        len(words) > 1 and (words[-1].lower() in SPLIT_NAMES or re.fullmatch(r"[-\d.]+", "".join(words[-2:])))
        for words in labels
    )
    if not any(map(str.strip, top)):
        raise WinnowError(f"{name} is empty. Give each image a row with its path and label.")
    if has_more_fields:
        raise WinnowError(
            f"{name} has no header, and its lines are not each a path and a label. "
            "Its first row should be like: path,label"
        )
    for number, line in islice(enumerate(text, 1), start, None):
        if line.strip():
            yield number, _path_and_label(line)


def _path_and_label(line: str) -> tuple[str, str]:
    line = line.strip()
    ends = [gap.start() for gap in re.finditer(r"\s+|$", line)]
    end = next((end for end in ends if has_image_suffix(line[:end].strip('"'))), ends[0])
    path, label = line[:end].strip('"'), line[end:].strip().strip('"')
    # Some lists have the label first.
    if not label and has_image_suffix(path) and len(ends) > 1:
        first, rest = line.split(maxsplit=1)
        return (rest, first) if first.isdecimal() else (path, "")
    return path, label
