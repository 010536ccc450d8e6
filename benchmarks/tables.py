"""A benchmark's table, and the marked regions of the manual that show it.

A region starts with the line `<!-- benchmark: SUITE.TABLE -->` and ends with `<!-- /benchmark -->`.
"""

import re
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_PAGE_WIDTH = 120


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""  # sizes and settings, so that the page around the table need not repeat them


def median_and_range(values: Sequence[float], spec: str = ",.1f") -> str:
    median = format(statistics.median(values), spec)
    return f"{median} ({min(values):{spec}} to {max(values):{spec}})" if len(values) > 1 else median


def render(table: Table, command: str, machine: str) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    note = textwrap.wrap(table.note, _PAGE_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join([*lines, "", *note, f"From `{command}` on {machine}."])


def _region(name: str) -> re.Pattern[str]:
    # The body may hold no other marker, so a region that was left open cannot swallow the next one.
    body = r"(?:(?!<!-- /?benchmark).)*"
    return re.compile(rf"(<!-- benchmark: {re.escape(name)} -->){body}(<!-- /benchmark -->)", re.DOTALL)


def has_region(pages: Sequence[Path], name: str) -> bool:
    return any(_region(name).search(page.read_text()) for page in pages)


def write_regions(pages: Sequence[Path], name: str, text: str) -> None:
    for page in pages:
        written, count = _region(name).subn(lambda old: f"{old[1]}\n{text}\n{old[2]}", page.read_text())
        if count:
            page.write_text(written)
