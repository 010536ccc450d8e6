"""From what a table says of an image (a path, a file name or an id) to its file."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.sources.base import Entry, Hints, named_split, printable, unprintable
from winnow.data_pipelines.sources.folders import walk

_ROWS_SAMPLED = 200
_LEADING_ZEROS = re.compile(r"(?<![^/])0+(?=\d+$)")
# Tables in a folder of such a name describe the folder above.
_TABLE_FOLDERS = ("annotation", "annotations", "csv", "info", "labels", "lists", "meta", "metadata", "splits")


def exact_path(cell: str, is_there: Callable[[str], bool]) -> str:
    """The cell as it is, if that names something. Otherwise without spaces and Windows' backslashes."""
    tidy = cell.strip().replace("\\", "/").removeprefix("./")
    exact = cell.removeprefix("./")
    if exact == tidy or not tidy:
        return tidy
    return next(filter(is_there, (exact, unprintable(exact))), tidy)


def spellings(path: str) -> tuple[str, ...]:
    """What a table may call a file, the fullest first, with accents composed.

    An image's extension is optional, and spreadsheets drop the zeros in front of a number.
    """
    composed = unicodedata.normalize("NFC", path)
    if not has_image_suffix(composed):
        return (composed,)
    stem, _, suffix = composed.rpartition(".")
    return tuple(dict.fromkeys([f"{stem}.{suffix.lower()}", stem, _LEADING_ZEROS.sub("", stem)]))


def joined(folder: Path | str, path: str) -> str:
    return path if path.startswith("/") else f"{folder}/{path}"


class Finder:
    """Finds the images of the tables of one source. Keys are paths relative to `root`."""

    def __init__(self, root: Path, hints: Hints) -> None:
        self._root = hints.images or root
        self._hints = hints
        self._listings: dict[str, dict[str, list[str]]] = {}

    def base(self, table_folder: Path) -> Path:
        return self._hints.images or table_folder

    def locate(self, table: str, rows: Sequence[Entry], table_folder: Path) -> list[tuple[str, str]]:
        """The key and the file for each row's `file`. A row that leads nowhere keeps its own spelling.

        Paths start at the first folder that holds most of them. Failing that, they are searched for.
        """
        base = self.base(table_folder)
        if self._hints.as_released:
            return [(printable(row.file), joined(base, row.file)) for row in rows]
        sample = [row.file for row in rows[:: len(rows) // _ROWS_SAMPLED + 1] if row.file]
        for start in dict.fromkeys([base, self._root, *([] if self._hints.images else base.parents[:2])]):
            # A bare name in a folder above the table may be any image's.
            paths = sample if start.is_relative_to(self._root) else [path for path in sample if "/" in path]
            if 2 * sum(self._at(start, path) is not None for path in paths) > len(sample):
                return [self._keyed(str(start), row.file) for row in rows]
        found = self._search(table, rows)
        return [
            (printable(path), f"{self._searched}/{path}") if path else self._keyed(str(base), row.file)
            for row, path in zip(rows, found, strict=True)
        ]

    def _keyed(self, start: str, path: str) -> tuple[str, str]:
        path = self._at(start, path) or path
        inside = start.removeprefix(f"{self._root}/")
        key = path if inside.startswith("/") or path.startswith("/") else f"{inside}/{path}"
        return printable(key), joined(start, path)

    def _at(self, start: Path | str, path: str) -> str | None:
        """The path as the disk spells it, if it leads to a file."""
        if not path or os.path.isfile(joined(start, path)):  # noqa: PTH113 (a Path a row costs seconds)
            return path or None
        spelled = "/" if path.startswith("/") else ""
        *folders, name = filter(None, path.split("/")) if path.strip("/") else [""]
        for folder in folders:
            spelled += self._names(joined(start, spelled), folder, [folder])[0] + "/"
        names = self._names(joined(start, spelled), name, [])
        files = [spelled + name for name in names if Path(joined(start, spelled + name)).is_file()]
        if len(files) > 1:
            raise WinnowError(
                f"'{printable(path)}' could be {' or '.join(map(printable, files))} in {start}. "
                "Write whole file names in the table."
            )
        return files[0] if files else None

    def _names(self, folder: str, wanted: str, otherwise: list[str]) -> list[str]:
        if folder not in self._listings:
            listing: dict[str, list[str]] = defaultdict(list)
            self._listings[folder] = listing
            for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208
                for spelling in spellings(name):
                    listing[spelling].append(name)
        return self._listings[folder].get(spellings(wanted)[0], otherwise)

    @cached_property
    def _searched(self) -> Path:
        is_aside = not self._hints.images and self._root.name.lower() in _TABLE_FOLDERS
        return self._root.parent if is_aside else self._root

    def _search(self, table: str, rows: Sequence[Entry]) -> list[str | None]:
        """For each row, the one file whose path ends with the row's."""
        files = [file.removeprefix(f"{self._searched}/") for _, file in walk(self._searched)]
        paths = [spellings(row.file)[0].split("/") for row in rows]
        longest = max(map(len, paths), default=0)
        # With --images, paths from another machine lose their first folders until they fit.
        for length in range(longest, 0, -1) if self._hints.images else [longest]:
            ends = ["/".join(path[-length:]) for path in paths]
            if matches := _files_by_end(files, set(ends)):
                return self._choose(table, rows, ends, matches)
        return [None] * len(rows)

    def _choose(
        self, table: str, rows: Sequence[Entry], ends: list[str], matches: dict[str, list[str]]
    ) -> list[str | None]:
        """Where names recur: the file under the row's split and class, or in the one folder that fits."""
        choices = [matches.get(end, []) for end in ends]
        if any(len(files) > 1 for files in choices):
            choices = [self._narrowed(row, files) for row, files in zip(rows, choices, strict=True)]
        if (example := next((files for files in choices if len(files) > 1), None)) is not None:
            places = [
                {file.rsplit("/", end.count("/") + 1)[0]: file for file in files}
                for end, files in zip(ends, choices, strict=True)
            ]
            (best, most), *rivals = Counter(place for row in places for place in row).most_common(2)
            is_twice = any(len(row) < len(files) for row, files in zip(places, choices, strict=True))
            if is_twice or 2 * rivals[0][1] > most:
                raise WinnowError(
                    f"{table}: its rows fit several files, such as {printable(example[0])} and "
                    f"{printable(example[1])} in {self._searched}. Name the images' folder, as in "
                    f"--images {self._searched / best}, or write whole paths in the table."
                )
            return [row.get(best) for row in places]
        return [files[0] if files else None for files in choices]

    def _narrowed(self, row: Entry, files: list[str]) -> list[str]:
        split = row.split or self._hints.role
        named = {file: named_split(posixpath.dirname(file)) for file in files}
        # Validation rows are often cut from train/, but test images lie apart.
        files = [file for file in files if named[file] == split] or [
            file for file in files if named[file] is None or "test" not in (named[file], split)
        ]
        return [file for file in files if row.label in file.split("/")[:-1]] or files


def _files_by_end(files: list[str], ends: set[str]) -> dict[str, list[str]]:
    lengths = {end.count("/") + 1 for end in ends}
    matches = defaultdict(list)
    for file in files:
        for spelling in spellings(file):
            parts = spelling.split("/")
            for end in {"/".join(parts[-length:]) for length in lengths} & ends:
                matches[end].append(file)
    return matches
