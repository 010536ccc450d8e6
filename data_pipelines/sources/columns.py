"""Which column of a table is what."""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.index import Split
from winnow.data_pipelines.sources.base import PLAIN_SPLIT, SPLIT_NAMES, Hints, class_name, plain_split
from winnow.data_pipelines.sources.sheet import ID_NAMES, LABEL_NAMES, PATH_NAMES, Sheet, plain_name

NAME_THE_LABEL = "Name it `label` and rename any rival, or choose it with --label-column."

_YES, _NO = r"^(true|yes|1([.,]0*)?(e\+?0+)?)$", r"^(false|no|0([.,]0*)?(e\+?0+)?)$"
# A column is taken for ids if it has this many values, and more than this share of them differ.
_MIN_IDS, _ID_SHARE = 8, 0.9
_ROWS_SAMPLED = 20
_CLASS_NUMBER = re.compile(r"(class|label|category)(id|idx|index|number)")
_FLAG = re.compile(
    rf"(?:is|(?=test|val$))({'|'.join(SPLIT_NAMES)})(image|img|set)?"
)  # as in is_valid, or test


class Roles(NamedTuple):
    """Positions of columns."""

    path: int | None  # None if the rows hold their images
    key: int | None
    split: int | None
    truth: int | None
    label: list[int]  # several if there is a column for each class
    is_guess: bool  # nothing but being left over speaks for the label column

    def used(self) -> set[int | None]:
        return {self.path, self.key, self.split, self.truth, *self.label}


class Header:
    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self.names: list[str] = sheet.cells.column_names
        self._plain = [plain_name(name) for name in self.names]

    def roles(self, hints: Hints) -> Roles:
        if not self.names and not self.sheet.unread:
            raise WinnowError(f"{self.sheet.name} is empty. Give each image a row with its path and label.")
        path, key, truth = self.path(), self._find("key"), self._chosen(hints.truth, hints)
        if path is None and self.sheet.images is None:
            raise self.error("no column holds the images' paths", "Name that column `path`.")
        chosen = self._chosen(hints.label, hints)
        split = self._split(hints, besides={path, key, truth, chosen, self.group(hints)})
        others = self.others({path, key, split, truth, self.group(hints)})
        if chosen is not None:
            return Roles(path, key, split, truth, [chosen], is_guess=False)
        if hints.role != "train" and truth is not None and not self.usual_labels(others):
            return Roles(path, key, split, truth, [truth], is_guess=False)
        label = self._label(others)
        return Roles(path, key, split, truth, label, len(label) == 1 and not self.usual_labels(label))

    def group(self, hints: Hints) -> int | None:
        return self._find(hints.group) if hints.group else None

    def others(self, used: set[int | None]) -> list[int]:
        return [at for at, name in enumerate(self._plain) if name and at not in used]

    def usual_labels(self, columns: Sequence[int]) -> list[int]:
        """Those named like a label, or failing that, like a class's number."""
        return [at for at in columns if self._plain[at] in LABEL_NAMES] or [
            at for at in columns if _CLASS_NUMBER.fullmatch(self._plain[at])
        ]

    def path(self) -> int | None:
        """By its name, by holding images' names, by a name that ids have, or as the label's only partner."""
        if (named := self._first(PATH_NAMES)) is not None or self.sheet.images:
            return named
        for at in range(len(self.names)):
            cells = [cell.strip() for cell in self.sheet.text(at)[:_ROWS_SAMPLED].to_pylist() if cell]
            if 2 * sum(has_image_suffix(cell) and "://" not in cell for cell in cells) > len(cells):
                return at
        if (named := self._first(ID_NAMES)) is not None:
            return named
        columns = self.others(set())
        rest = [at for at in columns if not self.usual_labels([at])]
        return rest[0] if (len(columns), len(rest)) == (2, 1) else None

    def holds_ids(self, column: int) -> bool:
        counts = self.sheet.counts(column)
        return (rows := sum(counts.values())) >= _MIN_IDS and len(counts) > _ID_SHARE * rows

    def labels(self, columns: list[int]) -> list[str]:
        """Each row's class name, or a blank."""
        if len(columns) > 1:
            return self._marked_classes(columns)
        cells = self.sheet.text(columns[0]).combine_chunks().dictionary_encode()
        known = self.sheet.class_names.get(self.names[columns[0]], ())
        by_number = {str(number): name for number, name in enumerate(known)}
        names = [sys.intern(class_name(by_number.get(cell, cell))) for cell in cells.dictionary.to_pylist()]
        labels = [names[number] for number in cells.indices.to_pylist()]
        if (merged := next((name for name in names if "\n" in name or "\r" in name), None)) is not None:
            raise WinnowError(
                f"{self.sheet.name}, row {self.sheet.rows[labels.index(merged)]}: the label has several "
                "lines. Remove the line break, or the stray double quote that takes in the next rows."
            )
        return labels

    def splits(self, column: int | None, has_path: Iterable[object]) -> Iterable[Split | None]:
        if column is None:
            return repeat(self.sheet.split, len(self.sheet.rows))
        if flag := _FLAG.fullmatch(self._plain[column]):
            marked = SPLIT_NAMES[flag[1]]
            rest: Split = "test" if marked == "train" else "train"
            return [marked if is_marked else rest for is_marked in self._matches(column, _YES)]
        cells = self.sheet.text(column).to_pylist()
        splits = [plain_split(cell.strip()) for cell in cells]
        for row, cell, split, needed in zip(self.sheet.rows, cells, splits, has_path, strict=True):
            if needed and split is None:
                raise WinnowError(
                    f"{self.sheet.name}, row {row}: the split is '{cell}'. "
                    f"Write train, val, test or trusted, or rename the `{self.names[column]}` column."
                )
        return splits

    def error(self, cause: str, remedy: str) -> WinnowError:
        names = ", ".join(filter(None, [*self.names, *self.sheet.unread]))
        return WinnowError(f"{self.sheet.name}: {cause}. The columns are {names}. {remedy}")

    def _find(self, name: str) -> int | None:
        places = [place for place, plain in enumerate(self._plain) if plain == plain_name(name)]
        if len(places) > 1:
            raise self.error(f"several columns are named '{name}'", "Rename all but one.")
        return places[0] if places else None

    def _first(self, names: Iterable[str]) -> int | None:
        return next((place for name in names if (place := self._find(name)) is not None), None)

    def _chosen(self, name: str | None, hints: Hints) -> int | None:
        """A test table often names its columns differently from the training table."""
        place = self._find(name) if name else None
        if name and place is None and hints.role == "train" and self.sheet.split in (None, "train"):
            raise self.error(f"there is no column '{name}'", "Name one of those.")
        return place

    def _split(self, hints: Hints, besides: set[int | None]) -> int | None:
        if hints.split is not None:
            return self._chosen(hints.split, hints)
        if (place := self._find("split")) is not None or hints.as_released:
            return place
        columns = [at for at in self.others(besides) if not self.usual_labels([at])]
        for at in columns:
            if self._plain[at] in ("set", "subset") and self.sheet.counts(at).keys() & SPLIT_NAMES:
                return at
        for at in filter(self.looks_like_splits, columns):
            raise self.error(
                f"the column '{self.names[at]}' seems to give each image's split",
                f"If it does, name it `split` or add --split-column '{self.names[at]}'. "
                "To train on every row, add --split-column ''.",
            )
        return None

    def looks_like_splits(self, column: int) -> bool:
        if _FLAG.fullmatch(self._plain[column]):
            return self._is_binary(column) and len(self.sheet.counts(column)) > 1
        if self._plain[column] == "partition" and len(self.sheet.counts(column)) in (2, 3):
            return True  # often numbered
        cells = self.sheet.words(column)
        named = cells.filter(pc.match_substring_regex(cells, f"^{PLAIN_SPLIT}$"))
        splits = set(map(plain_split, named.unique().to_pylist()))
        # Beside train, any other value is a split too, such as dev or holdout.
        has_several = len(splits) > 1 or ("train" in splits and len(named) < len(cells))
        return has_several and 2 * len(named) > len(cells)

    def _label(self, others: list[int]) -> list[int]:
        lists = [name for name in self.sheet.unread if plain_name(name) in LABEL_NAMES]
        if lists and not self.usual_labels(others):
            raise self.error(
                f"'{lists[0]}' holds lists, and Winnow takes one label an image",
                "Add a column of single labels, and choose it with --label-column.",
            )
        candidates = (
            self.usual_labels(others)
            or [at for at in others if self.names[at] in self.sheet.class_names]
            or [at for at in others if self._plain[at] not in ID_NAMES]
            or others
        )
        if len(candidates) == 1 and self._is_one_of_class_columns(candidates[0], others):
            raise self.error(
                f"'{self.names[candidates[0]]}' may be the label, or one of several that mark classes",
                "If it is the label, choose it with --label-column. If it is a class, rename it.",
            )
        if len(candidates) == 1:
            return candidates
        if marks := self.class_columns(candidates):
            return marks
        raise self.error(
            "it is not clear which column is the label" if candidates else "there is no label column",
            "For a run's corrected labels, use the table that `winnow export` writes."
            if "suggestedlabel" in self._plain
            else NAME_THE_LABEL,
        )

    def class_columns(self, candidates: list[int]) -> list[int]:
        """The columns of 0 and 1, if there are several and they mark most rows once."""
        binary = list(filter(self._is_binary, candidates))
        if len(binary) < 2 or np.mean((marks := self._marks(binary).sum(axis=0)) == 1) <= 0.5:
            return []
        for at in sorted(set(candidates) - set(binary)):
            is_clean = self._matches(at, f"{_YES}|{_NO}|^$")
            if is_clean.mean() > 0.5 and self._matches(at, _YES)[marks == 0].any():
                odd = int(is_clean.argmin())
                raise self.error(
                    f"row {self.sheet.rows[odd]} has neither 0 nor 1 for '{self.names[at]}'",
                    "Correct that cell.",
                )
        return binary

    def _is_one_of_class_columns(self, column: int, others: list[int]) -> bool:
        binary = list(filter(self._is_binary, others)) if len(others) > 2 and self._is_binary(column) else []
        return len(binary) > 2 and bool((self._marks(binary).sum(axis=0) == 1).all())

    def _is_binary(self, column: int) -> bool:
        is_blank = self._matches(column, "^$")
        return not is_blank.all() and bool((is_blank | self._matches(column, f"{_YES}|{_NO}")).all())

    def _matches(self, column: int, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(self.sheet.words(column), pattern).to_numpy()

    def _marks(self, columns: list[int]) -> np.ndarray:
        return np.stack([self._matches(at, _YES) for at in columns])

    def _marked_classes(self, columns: list[int]) -> list[str]:
        marks, names = self._marks(columns), np.array([class_name(self.names[at]) for at in columns], object)
        if len(several := np.flatnonzero(marks.sum(axis=0) > 1)):
            raise self.error(
                f"row {self.sheet.rows[several[0]]} is marked {' and '.join(names[marks[:, several[0]]])}",
                "Winnow takes one label an image: keep one mark a row, or add a `label` column.",
            )
        return np.where(marks.any(axis=0), names[marks.argmax(axis=0)], "").tolist()
