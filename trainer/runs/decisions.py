"""A reviewer's decisions, kept with the run.

`RUN/decisions.jsonl` only ever grows. Each line decides some images, or undoes or redoes an earlier line.
Decisions are keys and class names, so they mean the same after any refit or further training.
"""

import difflib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, Field
from upath import UPath

from winnow.data_pipelines.errors import StorageError, WinnowError
from winnow.data_pipelines.storage import is_local, read_file, with_retries, write_file
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.label_table import DROPPED, LabelTable

FORMAT_VERSION = 2
UNDECIDED = -2  # in place of a class's position
DECIDED_BY, BY_REVIEWER = "decided_by", "reviewer"  # a column of exported labels, and one of its values


class Change(BaseModel):
    labels: dict[str, str | None] = {}  # a class name for each key; None drops the image
    withdrawn: list[str] = []  # keys that become undecided

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.labels, *self.withdrawn]))


class Entry(Change):
    format_version: int = FORMAT_VERSION
    action: Literal["decide", "undo", "redo"]
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    file: str | None = None  # that the decisions were loaded from; None if they were made on the page


class Step(NamedTuple):
    entry: Entry
    before: dict[str, str | None]  # of the entry's keys, those that were already decided


def decisions_path(run: RunFolder) -> UPath:
    return run.path / "decisions.jsonl"


def require_known_version(version: int, path: object) -> None:
    if version > FORMAT_VERSION:
        raise WinnowError(f"{path} was written by a newer Winnow. Upgrade Winnow to open it.")


class Decisions:
    """`by_key` holds the decisions in force, and `decided` the same for each row of the label table."""

    def __init__(self, labels: LabelTable) -> None:
        self.path = decisions_path(labels.run)
        self._labels = labels
        self._positions: dict[str | None, int] = {name: place for place, name in enumerate(labels.names)}
        self._positions[None] = DROPPED
        self._forget()
        self.refresh()

    def _forget(self) -> None:
        self.by_key: dict[str, str | None] = {}
        self.decided = np.full(len(self._labels), UNDECIDED, dtype=np.int32)
        self.done: list[Step] = []
        self.undone: list[Step] = []
        self.bytes_read = 0

    def refresh(self) -> None:
        """Take in what any process has added."""
        try:
            size = with_retries(self.path, self.path.stat).st_size
        except FileNotFoundError:
            size = 0
        if size < self.bytes_read:
            self._forget()
        if size == self.bytes_read:
            return
        start = self.bytes_read
        unread = with_retries(self.path, lambda: self.path.fs.cat_file(self.path.path, start=start))
        entries, length = self._parse(unread)
        self._replay(entries)
        self.bytes_read += length

    def decide(self, change: Change, file: str | None = None) -> None:
        """Returns once the change is on disk. What is already so adds no step to undo.

        A file's first load is recorded whole, so that a second one can be told from a new decision.
        """
        self.check(change, file or "The page")
        with self._writing():
            unrecorded = change.labels.items() - self.loaded() if file else set()
            labels = {
                key: name
                for key, name in change.labels.items()
                if (key, name) in unrecorded or not self.holds(key, name)
            }
            withdrawn = [key for key in change.withdrawn if key in self.by_key]
            if labels or withdrawn:
                self._append(Entry(action="decide", labels=labels, withdrawn=withdrawn, file=file))

    def suppose(self, change: Change) -> None:
        """Apply a change in memory only."""
        self._replay([Entry(action="decide", labels=change.labels, withdrawn=change.withdrawn)])

    def step(self, action: Literal["undo", "redo"]) -> list[str]:
        """Returns the keys that changed."""
        with self._writing():
            if not (steps := self.done if action == "undo" else self.undone):
                return []
            keys = steps[-1].entry.keys
            self._append(Entry(action=action))
            return keys

    def loaded(self) -> set[tuple[str, str | None]]:
        """The keys and labels that files have brought."""
        return {pair for entry, _ in self.done if entry.file for pair in entry.labels.items()}

    def holds(self, key: str, name: str | None) -> bool:
        return key in self.by_key and self.by_key[key] == name

    def check(self, change: Change, source: str) -> None:
        labels, keys = self._labels, change.keys
        rows = labels.rows_of(keys)
        if len(unknown := np.flatnonzero(rows < 0)):
            raise WinnowError(
                f"{source} names {len(unknown):,} image(s) that the run lacks, such as "
                f"{keys[unknown[0]]!r}. Its keys look like {labels.keys[0].as_py()!r}."
            )
        for (key, name), row in zip(change.labels.items(), rows.tolist(), strict=False):
            position = self._positions.get(name)
            if position is None or (position == len(labels.info.classes) and not labels.unlabelled[row]):
                nearest = difflib.get_close_matches(str(name), labels.info.classes, 1)
                raise WinnowError(
                    f"{source} labels {key!r} as {name!r}, which is not a class of the run. "
                    + (f"Did you mean {nearest[0]!r}?" if nearest else "A blank label drops an image.")
                )

    def _parse(self, content: bytes) -> tuple[list[Entry], int]:
        entries, length = [], 0
        for line in content.splitlines(keepends=True):
            try:
                if line.strip():
                    fields = json.loads(line)
                    require_known_version(fields["format_version"], self.path)
                    entries.append(Entry.model_validate(fields))
            except (ValueError, KeyError, TypeError) as error:
                if not line.endswith(b"\n"):
                    break  # a write that was cut short, and so never confirmed
                raise WinnowError(
                    f"{self.path} is damaged at byte {self.bytes_read + length:,}. Mend or delete that line."
                ) from error
            length += len(line)
        return entries, length

    def _replay(self, entries: list[Entry]) -> None:
        touched: set[str] = set()
        for entry in entries:
            if entry.action == "decide":
                before = {key: self.by_key[key] for key in entry.keys if key in self.by_key}
                self.undone = [Step(entry, before)]
            source, target = (self.done, self.undone) if entry.action == "undo" else (self.undone, self.done)
            if source:
                target.append(step := source.pop())
                for key in step.entry.keys:
                    self.by_key.pop(key, None)
                    touched.add(key)
                self.by_key.update(step.before if entry.action == "undo" else step.entry.labels)
        if not touched:
            return
        keys = list(touched)
        rows = self._labels.rows_of(keys)
        positions = np.array(
            [
                self._positions.get(self.by_key[key], UNDECIDED) if key in self.by_key else UNDECIDED
                for key in keys
            ]
        )
        self.decided[rows[rows >= 0]] = positions[rows >= 0]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            if is_local(self.path):
                with FileLock(str(self.path.with_name(".decisions.lock"))):
                    self.refresh()
                    yield
            else:
                self.refresh()
                yield
        except OSError as error:
            raise StorageError(f"Could not write {self.path}: {error.strerror}.") from error

    def _append(self, entry: Entry) -> None:
        line = f"{entry.model_dump_json()}\n".encode()
        if not is_local(self.path):  # object stores cannot append
            earlier = read_file(self.path)[: self.bytes_read] if self.bytes_read else b""
            write_file(self.path, earlier + _line_break(earlier) + line)
        else:
            with Path(str(self.path)).open("a+b") as file:
                file.truncate(self.bytes_read)
                file.seek(max(self.bytes_read - 1, 0))
                file.write(_line_break(file.read(1)) + line)
                file.flush()
                os.fsync(file.fileno())
        self.refresh()


def _line_break(earlier: bytes) -> bytes:
    """Editors may leave the last line without one."""
    return b"\n" if earlier and not earlier.endswith(b"\n") else b""
