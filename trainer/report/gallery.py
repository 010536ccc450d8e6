"""The images of a run as cards: their order, the filters, and examples of each class."""

import math
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import SPLITS, Split
from winnow.trainer.report.copies import KINDS, NO_GROUP, Copies
from winnow.trainer.runs.decisions import UNDECIDED
from winnow.trainer.runs.label_table import DROPPED, LabelTable
from winnow.trainer.runs.review_table import ReviewTable

EXAMPLES = 4
_EXAMPLES_TRIED = 100
_MAX_CELL = 200  # characters
_MAX_VALUES = 200

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]
Labels = NDArray[np.int32]
Card = dict[str, Any]


class Filters(BaseModel):
    """None lets everything through. `assets/file_store.js` applies the same filters in report.html."""

    verdict: Literal["flagged", "mislabeled", "out_of_distribution", "unlabelled", "clean"] | None = None
    decision: Literal["undecided", "decided", "changed", "kept", "dropped"] | None = None
    given: str | None = None
    suggested: str | None = None
    split: Split | None = None
    copies: str | None = None  # a kind, or "any"
    group: int | None = None
    name: str | None = None  # a part of the key
    columns: dict[str, str] = {}
    check: int | None = Field(default=None, gt=0)  # this many images of the guided check


def outcomes(labels: LabelTable, decided: Labels) -> dict[str, Mask]:
    undecided, kept = decided == UNDECIDED, decided == labels.given
    return {
        "undecided": undecided,
        "decided": ~undecided,
        "changed": (decided >= 0) & ~kept,
        "kept": kept,
        "dropped": decided == DROPPED,
    }


def progress(labels: LabelTable, decided: Labels) -> dict[str, float]:
    masks = outcomes(labels, decided)
    left = masks["undecided"] & labels.is_training & ~labels.unlabelled
    return {name: int(np.count_nonzero(masks[name])) for name in ("changed", "kept", "dropped")} | {
        "waiting": int(np.count_nonzero(left & labels.flagged)),
        "remaining": float(np.nansum(1 - labels.clean_probability[left], dtype=np.float64)),
    }


class Gallery:
    def __init__(self, labels: ReviewTable) -> None:
        self.labels = labels
        self.copies = Copies(labels)
        # The most suspect first. Unlabelled images tie on the other two, so the surest suggestion leads.
        self.order = np.lexsort((-labels.suggested_probability, -labels.loss, labels.clean_probability))
        self.verdicts = {
            "flagged": labels.flagged,
            "mislabeled": labels.mislabeled,
            "out_of_distribution": labels.out_of_distribution,
            "unlabelled": labels.unlabelled,
            "clean": ~labels.flagged & ~labels.unlabelled,
        }
        columns = labels.dataset.columns() if labels.dataset else pa.table({})
        self._columns = {
            field.name: columns[field.name]
            for field in columns.schema
            if not pa.types.is_nested(field.type) and "binary" not in str(field.type)
        }
        self.column_names = list(self._columns)
        self._texts: dict[str, pa.DictionaryArray] = {}

    def matching(self, filters: Filters, decided: Labels) -> Mask:
        labels, copies = self.labels, self.copies
        mask = np.ones(len(labels), dtype=bool)
        if filters.verdict:
            mask &= self.verdicts[filters.verdict]
        if filters.decision:
            mask &= outcomes(labels, decided)[filters.decision]
        if filters.given is not None:
            mask &= labels.given == _place(filters.given, labels.names)
        if filters.suggested is not None:
            mask &= labels.proposed == _place(filters.suggested, labels.names)
        if filters.split:
            mask &= labels.split == SPLITS.index(filters.split)
        if filters.copies == "any":
            mask &= copies.group != NO_GROUP
        elif filters.copies:
            mask &= copies.kind == _place(filters.copies, list(KINDS))
        if filters.group is not None:
            mask &= copies.group == filters.group
        if filters.name:
            mask &= pc.match_substring(labels.keys, filters.name, ignore_case=True).to_numpy()
        for name, value in filters.columns.items():
            texts = self._text_column(name)
            mask &= texts.indices.to_numpy() == pc.index(texts.dictionary, value).as_py()
        return mask

    def values(self, column: str, text: str) -> list[str]:
        """Some of a column's values that hold `text`, the shortest first."""
        values = self._text_column(column).dictionary
        values = values.filter(pc.match_substring(values, text, ignore_case=True))
        return sorted(values.take(pc.sort_indices(pc.utf8_length(values))[:_MAX_VALUES]).to_pylist())

    def cards(self, rows: Rows, decided: Labels) -> list[Card]:
        labels, copies, kinds = self.labels, self.copies, list(KINDS)
        cells = {
            name: _as_text(column.take(labels.sample_id[rows])).to_pylist()
            for name, column in self._columns.items()
        }
        names = (
            labels.keys.take(rows),
            labels.named(labels.given[rows]),
            labels.named(labels.proposed[rows]),
        )
        cards = []
        for place, (row, key, given, proposed) in enumerate(
            zip(rows.tolist(), *(column.to_pylist() for column in names), strict=True)
        ):
            group = int(copies.group[row])
            cards.append(
                {
                    "row": row,
                    "key": key,
                    "split": SPLITS[labels.split[row]],
                    "verdict": next(name for name in reversed(self.verdicts) if self.verdicts[name][row]),
                    "given": given,
                    "proposed": proposed,
                    "givenChance": _chance(labels.clean_probability[row]),
                    "proposedChance": _chance(labels.suggested_probability[row]),
                    "copies": None
                    if group == NO_GROUP
                    else {"group": group, "kind": kinds[copies.kind[row]], "size": int(copies.sizes[group])},
                    "columns": {name: values[place] for name, values in cells.items()},
                    "decision": self.decision(decided[row]),
                }
            )
        return cards

    def decision(self, label: int) -> dict[str, str | None] | None:
        if label == UNDECIDED:
            return None
        return {"label": None if label == DROPPED else self.labels.names[label]}

    def examples(self, name: str, decided: Labels) -> Rows:
        """The training images that are surest to be of this class."""
        label = _place(name, self.labels.names)
        rows, given = self._surest_by_class
        start, end = np.searchsorted(given, np.array([label, label + 1], dtype=given.dtype))
        rows = rows[start:end][:_EXAMPLES_TRIED]
        return rows[(decided[rows] == UNDECIDED) | (decided[rows] == label)][:EXAMPLES]

    @cached_property
    def _surest_by_class(self) -> tuple[Rows, Labels]:
        rows = self.order[(self.verdicts["clean"] & self.labels.is_training)[self.order]][::-1]
        rows = rows[np.argsort(self.labels.given[rows], kind="stable")]
        return rows, self.labels.given[rows]

    def _text_column(self, name: str) -> pa.DictionaryArray:
        _place(name, self.column_names)
        if name not in self._texts:
            texts = _as_text(self._columns[name].take(self.labels.sample_id))
            self._texts[name] = texts.combine_chunks().dictionary_encode()
        return self._texts[name]


def _place(name: str, names: list[str]) -> int:
    if name not in names:
        raise WinnowError(f"This run has nothing named {name!r}. Reset the filters.")
    return names.index(name)


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_slice_codeunits(column.cast(pa.large_string()).fill_null(""), 0, _MAX_CELL)


def _chance(probability: float) -> float | None:
    """Never 0 or 1, which the page would show as certainty."""
    return min(max(round(float(probability), 5), 1e-5), 1 - 1e-5) if math.isfinite(probability) else None
