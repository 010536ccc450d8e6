"""Decisions from outside the run: the file that the page downloads, or a table of keys and labels."""

import logging
from functools import cache
from typing import Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.table import SUFFIXES, read_labels
from winnow.data_pipelines.storage import exists, read_file
from winnow.trainer.runs.decisions import FORMAT_VERSION, Change, Decisions, require_known_version
from winnow.trainer.runs.review_table import ReviewTable

_REMEDY = 'Use the file from "Download decisions" on this run\'s page, or a table of `key` and `label`.'

log = logging.getLogger("winnow")


class _Header(BaseModel):
    format_version: int


class Decision(BaseModel):
    key: str
    label: str | None


class DecisionsFile(BaseModel):
    """`report/assets/file_store.js` writes and reads this too."""

    format_version: int = FORMAT_VERSION
    data: str  # the run's data fingerprint
    decisions: list[Decision]
    withdrawn: list[str] = []


class _Verdict(BaseModel):
    key: str
    decision: Literal["accept", "reject"]


class _Version1(BaseModel):
    run: str  # the fingerprint of the label table whose suggestions were judged
    decisions: list[_Verdict]


def read_decisions(path: UPath, labels: ReviewTable) -> Change:
    if not exists(path):
        raise WinnowError(f"{path} does not exist. {_REMEDY}")
    if path.suffix.lower() not in set(SUFFIXES) - {".json"}:
        return parse_decisions(read_file(path), str(path), labels)
    all_keys = cache(lambda: set(labels.keys.to_pylist()))
    # A column of blank notes would pass for the label, and drop its images.
    table = read_labels(path, is_key=lambda cell: cell in all_keys(), may_guess=False)
    if not table:
        raise WinnowError(f"{path} has no rows. Add a key and a label for each image that you decided.")
    for key in labels.left_out_keys().to_pylist():  # an exported table has blank rows for them
        if table.get(key, "") is None:
            del table[key]
    return Change(labels=table)


def parse_decisions(content: bytes, name: str, labels: ReviewTable) -> Change:
    try:
        version = _Header.model_validate_json(content).format_version
        require_known_version(version, name)
        if version == 1:
            return _as_class_names(_Version1.model_validate_json(content), name, labels)
        file = DecisionsFile.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the file"
        raise WinnowError(
            f"{name} holds no valid decisions ({where}: {problem['msg']}). {_REMEDY}"
        ) from error
    if file.data != labels.info.data_fingerprint:
        raise WinnowError(f"{name} holds decisions for another run, on other images or labels. {_REMEDY}")
    return Change(labels={entry.key: entry.label for entry in file.decisions}, withdrawn=file.withdrawn)


def _as_class_names(file: _Version1, name: str, labels: ReviewTable) -> Change:
    if file.run != labels.fingerprint:
        raise WinnowError(
            f"{name} holds decisions for another run, or an earlier result of this one. {_REMEDY}"
        )
    original = labels.original  # these verdicts are on its suggestions, not on a refit's
    accepted = {entry.key: entry.decision == "accept" for entry in file.decisions}
    # A key that the run lacks gets the last row's label here, and is refused with the change.
    rows = original.rows_of(list(accepted))
    chosen = np.where(list(accepted.values()), original.proposed[rows], original.given[rows])
    return Change(labels=dict(zip(accepted, original.named(chosen).to_pylist(), strict=True)))


def new_decisions(change: Change, decisions: Decisions, name: str) -> Change:
    """Loading a file a second time must not take back what was decided on the page in between."""
    decisions.check(change, name)
    loaded = decisions.loaded()
    cleared: set[str] = set()
    revised: set[str] = set()
    for entry, _ in decisions.done:
        if entry.file:
            cleared.update(entry.withdrawn)
            revised.difference_update(entry.keys)
        else:
            revised.update(entry.keys)
    current = Change(
        labels={
            key: label
            for key, label in change.labels.items()
            if key not in revised or (key, label) not in loaded
        },
        withdrawn=[key for key in change.withdrawn if key not in revised or key not in cleared],
    )
    if outdated := len(change.keys) - len(current.keys):
        log.info(f"Kept {outdated:,} decision(s) made in `winnow review` since {name} was last loaded.")
    if replaced := sum(decisions.by_key.get(key, label) != label for key, label in current.labels.items()):
        log.warning(
            f"{name} replaces {replaced:,} earlier decision(s). Undo in `winnow review` restores them."
        )
    return current
