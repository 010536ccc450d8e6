"""From the labels that a source spells to numbered classes."""

import re
from collections import Counter
from collections.abc import Collection
from decimal import Decimal

import numpy as np
import pyarrow as pa

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import TRUTH_NO_CLASS, UNLABELLED, Split
from winnow.data_pipelines.sources.base import Entry, Source, class_name, some_of
from winnow.data_pipelines.sources.detect import EXPECTED

MAX_LABEL_LENGTH = 1000


def meaning(label: str) -> str | Decimal:
    """What two spellings of one label share: Cat and cat, 1 and 1.0, or cat and cat" with a stray quote."""
    bare = label.strip('"')
    return Decimal(bare) if re.fullmatch(r"[-+]?\d+(\.\d+)?", bare) else bare.casefold()


def spelt_as(unlabelled: str, labels: Collection[str]) -> str:
    """The one of `labels` that `--unlabelled` names."""
    for label in labels:
        if meaning(label) == meaning(class_name(unlabelled)):
            return label
    raise WinnowError(
        f"--unlabelled is '{unlabelled}', but no image has that label. "
        f"The labels are {some_of(sorted(labels), 20)}."
    )


class Labels:
    """Numbers labels as they stream past, and decides the classes once all have been seen."""

    def __init__(self) -> None:
        self.splits: set[Split | None] = set()
        self._numbers: dict[str, int] = {}
        self._first_use: dict[str, str] = {}
        self.trained: Counter[str] = Counter()

    def number(self, entry: Entry, source: Source) -> tuple[int, int]:
        """Provisional numbers for an entry's label and truth."""
        self.splits.add(entry.split)
        if entry.label not in self._first_use:
            place = f"{source.name}, {f'row {entry.row}' if entry.row else entry.key}"
            if len(entry.label) > MAX_LABEL_LENGTH:
                raise WinnowError(
                    f"{place}: the label has {len(entry.label):,} characters, and the limit is "
                    f"{MAX_LABEL_LENGTH:,}. Correct it, or name the right column with --label-column."
                )
            self._first_use[entry.label] = place
        if entry.split == "train":
            self.trained[entry.label] += 1
        truth = self._provisional(entry.truth) if isinstance(entry.truth, str) else entry.truth
        return self._provisional(entry.label), truth

    def _provisional(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def unlabelled(self, asked: str | None) -> str | None:
        """The label that means "none", as the source spells it.

        Unasked, that is -1 if no other label is negative and two classes remain without it.
        """
        meanings = {meaning(name): name for name in self._first_use}
        if asked is None:
            negative = [number for number in meanings if isinstance(number, Decimal) and number < 0]
            is_marker = negative == [-1] and len(self.trained.keys() - {meanings[negative[0]]}) >= 2
            return meanings[negative[0]] if is_marker else None
        return spelt_as(asked, self._first_use) if asked else None

    def classes(self, main: Source, unlabelled: str | None) -> list[str]:
        trained = self.trained.keys() - {unlabelled}
        are_numbers = all(name.isdecimal() for name in trained)
        places = {name: place for place, name in enumerate(main.order)}
        classes = [name for name in main.classes if name != unlabelled] or sorted(
            trained, key=lambda name: (places.get(name, len(places)), int(name) if are_numbers else 0, name)
        )
        self._refuse_two_spellings()
        if len(classes) < 2:
            found = f"only one class, '{classes[0]}'" if classes else "no labelled training image"
            raise WinnowError(
                f"{main.name} has {found}. If that folder holds the classes, "
                f"give it as the source. {EXPECTED}"
            )
        known = {*classes, unlabelled}
        for name, place in self._first_use.items():
            if name not in known:
                raise WinnowError(
                    f"No training image has the class '{name}' ({place}). Correct that label, remove its "
                    "images, or add training images of that class."
                )
        return classes

    def _refuse_two_spellings(self) -> None:
        spellings: dict[str | Decimal, str] = {}
        for name, place in self._first_use.items():
            if (other := spellings.setdefault(meaning(name), name)) != name:
                how = "differ only in case" if isinstance(meaning(name), str) else "are the same number"
                if '"' in name + other:
                    how = "differ only in a stray quote"
                raise WinnowError(
                    f"The labels '{other}' ({self._first_use[other]}) and '{name}' ({place}) {how}. "
                    "Spell them alike, or rename one if they are two classes."
                )

    def renumber(self, rows: pa.Table, classes: list[str], unlabelled: str | None) -> pa.Table:
        by_name = {meaning(name): number for number, name in enumerate(classes)}
        if unlabelled is not None:
            by_name[meaning(unlabelled)] = UNLABELLED  # which, as a truth, is TRUTH_UNKNOWN
        final = np.array([by_name.get(meaning(name), TRUTH_NO_CLASS) for name in self._numbers], np.int32)
        return renumbered(rows, final)


def renumbered(rows: pa.Table, new_numbers: np.ndarray) -> pa.Table:
    for column in ("label", "truth"):
        numbers = rows[column].to_numpy()
        changed = np.where(numbers < 0, numbers, new_numbers[numbers.clip(0)])
        rows = rows.set_column(rows.schema.get_field_index(column), column, [changed])
    return rows
