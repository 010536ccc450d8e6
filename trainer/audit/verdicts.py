"""From probabilities to a verdict on each label."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.audit.noise_channel import GIVEN, NO_CLASS, OTHERS
from trainer.audit.noise_model import infer_true_classes
from trainer.run_folder import VERDICTS
from trainer.table import SampleTable

_SUSPECT_BELOW = 0.6  # a missed wrong label costs a little more than a false alarm
_TOLERATED_FALSE_ALARMS = 0.04


class Verdicts(NamedTuple):
    verdict: NDArray[np.int64]  # positions in `VERDICTS`
    suggested: NDArray[np.int64]
    clean_probability: NDArray[np.float32]
    no_class_probability: NDArray[np.float32]


def judge(table: SampleTable, held_out: bool) -> Verdicts:
    posterior = infer_true_classes(table, held_out)
    classes, probabilities = posterior.classes.cpu().numpy(), posterior.probabilities.cpu().numpy()
    labels, clean, no_class = classes[:, GIVEN], probabilities[:, GIVEN], probabilities[:, NO_CLASS]
    flagged = _spare_hard_classes(clean < _SUSPECT_BELOW, clean, labels)
    best_other = classes[:, 1:][np.arange(len(labels)), probabilities[:, OTHERS].argmax(axis=1)]
    kind = np.where(
        no_class > (1 - clean) / 2, VERDICTS.index("out_of_distribution"), VERDICTS.index("mislabeled")
    )
    return Verdicts(
        np.where(flagged, kind, VERDICTS.index("clean")),
        np.where(flagged, best_other, labels),
        clean,
        no_class,
    )


def _spare_hard_classes(
    flagged: NDArray[np.bool_], clean: NDArray[np.float32], labels: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Flag a class's labels, worst first, only until it would lose too many of its right ones.

    That is half of them; for a rare class, which the model knows least, little more than other classes lose.
    """
    order = np.lexsort((clean, labels))
    right_in_class = np.bincount(labels, clean)
    usual = max(_TOLERATED_FALSE_ALARMS, 1.5 * clean[flagged].sum() / clean.sum())
    allowed = right_in_class * np.where(right_in_class < right_in_class.max() / 10, usual, 0.5)
    before_class = np.cumsum(right_in_class) - right_in_class
    right_lost = np.empty(len(clean))
    right_lost[order] = np.cumsum(clean[order], dtype=np.float64) - before_class[labels[order]]
    return flagged & (right_lost <= allowed[labels])
