"""Which decisions and suggestions an export applies, and the account that it gives of them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from winnow.trainer.runs.decisions import UNDECIDED
from winnow.trainer.runs.label_table import DROPPED, LabelTable
from winnow.trainer.runs.review_table import ReviewTable

Apply = Literal["reviewed", "confident", "all"]
# The most chance that a sure suggestion leaves to the given label, and to all other answers together. The
# second is far lower because the audit understates it: by three to five times on the benchmarks' data.
_MOST_FOR_GIVEN, _MOST_FOR_OTHERS = 0.07, 0.006


@dataclass(frozen=True)
class Corrections:
    """Each array has an entry for each row of the label table."""

    apply: Apply
    label: NDArray[np.int32]
    by_reviewer: NDArray[np.bool_]
    by_winnow: NDArray[np.bool_]


def sure_suggestions(labels: LabelTable) -> NDArray[np.bool_]:
    is_other_class = (labels.proposed != labels.given) & (labels.proposed != DROPPED)
    for_others = 1 - labels.clean_probability - labels.suggested_probability
    return is_other_class & (labels.clean_probability <= _MOST_FOR_GIVEN) & (for_others <= _MOST_FOR_OTHERS)


def correct(labels: LabelTable, decided: NDArray[np.int32], apply: Apply) -> Corrections:
    by_reviewer = decided != UNDECIDED
    # A model that relabelled the test set would be marking its own work.
    by_winnow = ~by_reviewer & labels.is_training & (labels.proposed != labels.given) & (apply != "reviewed")
    if apply == "confident":
        by_winnow &= sure_suggestions(labels)
    label = np.select([by_reviewer, by_winnow], [decided, labels.proposed], labels.given)
    return Corrections(apply, label, by_reviewer, by_winnow)


def account(labels: ReviewTable, corrections: Corrections) -> str:
    def count(rows: NDArray[np.bool_], among: NDArray[np.bool_] = labels.is_training) -> str:
        return f"{(rows & among).sum():,}"

    def outcomes(among: NDArray[np.bool_]) -> str:
        return f"{count(changed, among)} changed, {count(dropped, among)} dropped, {count(kept, among)} kept"

    by_reviewer, by_winnow = corrections.by_reviewer, corrections.by_winnow
    dropped, kept = corrections.label == DROPPED, corrections.label == labels.given
    changed = ~dropped & ~kept
    lines = [
        f"Of {count(labels.is_training)} training images, {count(changed)} get another label "
        f"and {count(dropped)} are dropped (--apply {corrections.apply}).",
        f"By the reviewer: {outcomes(by_reviewer & labels.is_training)}.",
        f"By Winnow, unreviewed: {count(changed & by_winnow)} changed, {count(dropped & by_winnow)} dropped.",
    ]
    if labels.unlabelled.any():
        lines.append(
            f"Unlabelled images: {count(labels.unlabelled & changed)} of the changes; "
            f"{count(labels.unlabelled & kept)} stay {labels.names[-1]!r}."
        )
    waiting = labels.flagged & ~by_reviewer & ~by_winnow
    if labels.can_judge:
        lines.append(f"Flagged, unreviewed and left as given: {count(waiting)}.")
    else:
        lines.append("Winnow cannot tell which of these labels are wrong, so it suggests nothing.")
    if (by_reviewer | waiting)[others := ~labels.is_training].any():
        lines.append(
            f"In the other splits, by the reviewer: {outcomes(by_reviewer & others)}. "
            f"Flagged and unreviewed: {count(waiting, others)}."
        )
    if waiting.any() or not labels.can_judge:
        lines.append(f"To decide on more: winnow review {labels.run.path}")
    return "\n  ".join(lines)
