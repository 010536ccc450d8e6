"""Which decisions and suggestions an export applies, and the account that it gives of them."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from winnow.trainer.runs.decisions import UNDECIDED
from winnow.trainer.runs.label_table import DROPPED, LabelTable

Apply = Literal["reviewed", "confident", "all"]
SURE_FROM = 0.9

log = logging.getLogger("winnow")


@dataclass(frozen=True)
class Corrections:
    """One entry for each row of the label table."""

    label: NDArray[np.int32]
    by_reviewer: NDArray[np.bool_]
    by_winnow: NDArray[np.bool_]


def sure_suggestions(labels: LabelTable) -> NDArray[np.bool_]:
    is_other_class = (labels.proposed != labels.given) & (labels.proposed != DROPPED)
    return is_other_class & (labels.suggested_probability >= SURE_FROM)


def correct(labels: LabelTable, decided: NDArray[np.int32], apply: Apply) -> Corrections:
    by_reviewer = decided != UNDECIDED
    # A model that relabelled the test set would be marking its own work.
    by_winnow = ~by_reviewer & labels.is_training & (labels.proposed != labels.given) & (apply != "reviewed")
    if apply == "confident":
        by_winnow &= sure_suggestions(labels)
    label = np.select([by_reviewer, by_winnow], [decided, labels.proposed], labels.given)
    return Corrections(label, by_reviewer, by_winnow)


def log_account(labels: LabelTable, corrections: Corrections, apply: Apply) -> None:
    def count(rows: NDArray[np.bool_]) -> str:
        return f"{(rows & labels.is_training).sum():,}"

    by_reviewer, by_winnow = corrections.by_reviewer, corrections.by_winnow
    dropped, kept = corrections.label == DROPPED, corrections.label == labels.given
    changed = ~dropped & ~kept
    lines = [
        f"Of {count(labels.is_training)} labels, {count(changed)} are changed "
        f"and {count(dropped)} left blank (--apply {apply}).",
        f"  By the reviewer: {count(changed & by_reviewer)} changed, {count(dropped & by_reviewer)} dropped, "
        f"{count(kept & by_reviewer)} kept.",
        f"  By Winnow, unreviewed: {count(changed & by_winnow)} changed, "
        f"{count(dropped & by_winnow)} dropped.",
    ]
    if labels.unlabelled.any():
        lines.append(
            f"  Unlabelled images: {count(labels.unlabelled & changed)} of the changes; "
            f"{count(labels.unlabelled & kept)} stay {labels.names[-1]!r}."
        )
    waiting = labels.flagged & ~by_reviewer & ~by_winnow & labels.is_training
    lines.append(f"  Flagged, unreviewed and left as given: {count(waiting)}.")
    if waiting.any():
        lines[-1] += f" Decide on them with: winnow review {labels.run.path}"
    log.info("\n".join(lines))
