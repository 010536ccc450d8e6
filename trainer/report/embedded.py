"""The cards and pictures that report.html has room for."""

from typing import Any

import numpy as np

from winnow.trainer.report.gallery import Gallery, Labels, Rows, progress
from winnow.trainer.report.pictures import Pictures
from winnow.trainer.runs.decisions import FORMAT_VERSION, UNDECIDED

MAX_SUSPECTS = 2000
MAX_OTHERS = 200  # each of: unlabelled images, flagged images of other splits, copies of one kind
MAX_GROUP_MEMBERS = 50
MAX_CLASSES_WITH_EXAMPLES = 150
CARD_BYTES = 10_000_000  # shared among the pictures, so that fewer are larger
MAX_PICTURE_BYTES = 60_000
EXAMPLE_BYTES = 2500


def embedded_review(gallery: Gallery, decided: Labels) -> dict[str, Any]:
    """What `assets/file_store.js` works from."""
    labels = gallery.labels
    rows = _card_rows(gallery)
    classes = np.concatenate([labels.given[rows], labels.proposed[rows]])
    classes, counts = np.unique(classes[classes >= 0], return_counts=True)
    commonest = [labels.names[label] for label in classes[np.argsort(-counts)][:MAX_CLASSES_WITH_EXAMPLES]]
    examples = {name: gallery.examples(name, decided).tolist() for name in commonest}
    example_rows = [row for found in examples.values() for row in found]

    urls: dict[int, str] = {}
    if labels.dataset and len(rows):
        pictures = Pictures(labels.dataset)
        urls |= pictures.data_urls(labels.sample_id[example_rows].tolist(), EXAMPLE_BYTES)
        share = min(CARD_BYTES // len(rows), MAX_PICTURE_BYTES)
        urls |= pictures.data_urls(labels.sample_id[rows].tolist(), share)
    elsewhere = decided.copy()
    elsewhere[rows] = UNDECIDED
    return {
        "cards": gallery.cards(rows, decided),
        "examples": list(examples.items()),
        "pictures": {row: urls.get(labels.sample_id[row]) for row in [*rows.tolist(), *example_rows]},
        "progress": progress(labels, elsewhere),
        "formatVersion": FORMAT_VERSION,
        "run": labels.fingerprint,
        "data": labels.info.data_fingerprint,
    }


def _card_rows(gallery: Gallery) -> Rows:
    labels, order = gallery.labels, gallery.order
    suspects = order[(labels.flagged & labels.is_training)[order]]
    chosen = np.zeros(len(labels), dtype=bool)
    chosen[suspects[fair_share(labels.given[suspects])]] = True
    for others in (labels.unlabelled, labels.flagged & ~labels.is_training):
        chosen[order[others[order]][:MAX_OTHERS]] = True
    copies = gallery.copies
    members = copies.rows[_turns(copies.group[copies.rows]) < MAX_GROUP_MEMBERS]
    first_groups = copies.group[members[_turns(copies.kind[members]) < MAX_OTHERS]]
    chosen[members[np.isin(copies.group[members], first_groups)]] = True
    return order[chosen[order]]


def fair_share(given: Labels) -> Rows:
    """Which of the suspects, most suspect first, get a place.

    Half of the places go to the most suspect overall. Classes take turns at the other half, so that one
    very noisy class cannot leave the filters of all the others empty.
    """
    turn = _turns(given)
    turn[: MAX_SUSPECTS // 2] = -1
    return np.sort(np.argsort(turn, kind="stable")[:MAX_SUSPECTS])


def _turns(values: np.ndarray) -> Rows:
    """For each value, how many equal ones come before it."""
    by_value = np.argsort(values, kind="stable")
    turn = np.empty(len(values), dtype=np.intp)
    turn[by_value] = np.arange(len(values)) - np.searchsorted(values[by_value], values[by_value])
    return turn
