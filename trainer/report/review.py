"""A review in progress: what the served page asks for, and what it changes."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.report.copies import NO_GROUP
from winnow.trainer.report.gallery import Filters, Gallery, Labels, Mask, Rows, progress
from winnow.trainer.report.guided_check import ROUND, GuidedCheck
from winnow.trainer.report.run_page import render_served
from winnow.trainer.runs.decision_files import Decision, DecisionsFile, new_decisions, parse_decisions
from winnow.trainer.runs.decisions import UNDECIDED, Change, Decisions
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.label_table import DROPPED, LabelTable
from winnow.trainer.runs.review_table import ReviewTable, write_refit

Refit = Callable[[RunFolder, Mapping[str, str | None]], pa.Table]


class Review:
    """Any thread may call any method. A refit keeps every image in its row."""

    def __init__(self, run: RunFolder, refit: Refit) -> None:
        self.summary = run.read_summary()
        self.original = original = LabelTable(run)
        self.gallery = Gallery(ReviewTable(original, self.summary))
        self._refit = refit
        self._refits = 0
        self._decisions = Decisions(self.gallery.labels)
        # Drawn from the original table, so that no decision changes which images are asked about.
        self._labelled = np.flatnonzero(~original.unlabelled)
        doubt = 1 - original.clean_probability if self.summary.can_judge else np.full(len(original), np.nan)
        self._check = GuidedCheck(doubt[self._labelled], original.fingerprint)
        self._check_rows = self._labelled[self._check.order]
        self._status: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._refitting = threading.Lock()

    def page(self) -> bytes:
        return render_served(self.summary, self.gallery, self._decided())

    def find(self, filters: Filters, after: int | None, limit: int) -> dict[str, Any]:
        """Pages follow a row, not an offset, because deciding takes rows out of the filtered list."""
        gallery, decided = self.gallery, self._decided()
        order = gallery.order
        if filters.check:
            order = self._check_rows[: filters.check]
        elif filters.copies or filters.group is not None:
            order = gallery.copies.rows
        matches = gallery.matching(filters, decided)[order]
        start = int(np.flatnonzero(order == after).max(initial=-1)) + 1 if after is not None else 0
        places = start + np.flatnonzero(matches[start:])
        return {
            "cards": gallery.cards(order[places[:limit]], decided),
            "total": int(np.count_nonzero(matches)),
            "more": len(places) > limit,
        }

    def examples(self, name: str) -> list[int]:
        return self.gallery.examples(name, self._decided()).tolist()

    def state(self, rows: list[int]) -> dict[str, Any]:
        """The totals, and the decision on each of these rows."""
        with self._lock:
            self._decisions.refresh()
            decided = self._decisions.decided
            if not all(0 <= row < len(decided) for row in rows):
                raise WinnowError("The page is out of date. Reload it.")
            if self._status.get("revision") != (revision := (self._decisions.bytes_read, self._refits)):
                self._status = progress(self.gallery.labels, decided) | {
                    "revision": revision,
                    "refits": self._refits,
                    "canUndo": bool(self._decisions.done),
                    "canRedo": bool(self._decisions.undone),
                    "check": self._check_status(decided),
                }
            return {
                "status": self._status,
                "decisions": list(map(self.gallery.decision, decided[rows].tolist())),
            }

    def decide(self, change: Change) -> None:
        with self._lock:
            self._decisions.decide(change)

    def step(self, action: Literal["undo", "redo"]) -> dict[str, Any]:
        """How many images changed, and the card of the first."""
        with self._lock:
            keys = self._decisions.step(action)
        rows = self.gallery.labels.rows_of(keys[:1])
        cards = self.gallery.cards(rows[rows >= 0], self._decided())
        return {"count": len(keys), "card": cards[0] if cards else None}

    def load(self, content: bytes, name: str) -> int:
        change = parse_decisions(content, name, self.gallery.labels)
        with self._lock:
            self._decisions.refresh()
            self._decisions.decide(new_decisions(change, self._decisions, name), name)
        return len(change.labels)

    def download(self) -> DecisionsFile:
        with self._lock:
            self._decisions.refresh()
            entries = [Decision(key=key, label=label) for key, label in self._decisions.by_key.items()]
        return DecisionsFile(data=self.original.info.data_fingerprint, decisions=entries)

    def refit(self) -> None:
        original = self.original
        with self._refitting:
            decided = self._decided()[: len(original)]
            settled = decided != UNDECIDED
            # Leaving an image unlabelled, or dropping it as a spare copy, says nothing of its class.
            rows = np.flatnonzero(settled & (decided < len(original.info.classes)))
            rows = rows[~self._is_spare_copy(rows, decided)]
            trusted = zip(
                original.keys.take(rows).to_pylist(), original.named(decided[rows]).to_pylist(), strict=True
            )
            write_refit(original, self._refit(original.run, dict(trusted)), settled)
            gallery = Gallery(ReviewTable(original, self.summary))
            with self._lock:
                self.gallery = gallery
                self._refits += 1

    def _decided(self) -> Labels:
        with self._lock:
            self._decisions.refresh()
            return self._decisions.decided.copy()

    def _is_spare_copy(self, rows: Rows, decided: Labels) -> Mask:
        return (decided[rows] == DROPPED) & (self.gallery.copies.group[rows] != NO_GROUP)

    def _check_status(self, decided: Labels) -> dict[str, Any]:
        """Answers count up to the first gap: later ones were chosen by the reviewer, not by chance."""
        rows, given = self._check_rows, self.original.given
        gaps = decided[rows] == UNDECIDED
        asked = int(gaps.argmax()) if gaps.any() else len(rows)
        status: dict[str, Any] = {"answers": asked, "next": min((asked // ROUND + 1) * ROUND, len(rows))}
        is_spare = self._is_spare_copy(rows[:asked], decided)
        if asked >= min(ROUND, len(rows)) and not is_spare.all():
            wrong = decided[rows[:asked]] != given[rows[:asked]]
            estimate = asdict(self._check.estimate(np.where(is_spare, np.nan, wrong)))
            settled = np.flatnonzero(decided[: len(given)] != UNDECIDED)
            settled = settled[~self.original.unlabelled[settled] & ~self._is_spare_copy(settled, decided)]
            found = np.count_nonzero(decided[settled] != given[settled])
            status["rate"] = estimate
            status["remaining"] = {
                name: float(np.clip(share * len(rows) - found, 0, np.count_nonzero(gaps)))
                for name, share in estimate.items()
            }
        return status
