"""From probabilities to a verdict on each label."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from winnow.trainer.audit.noise_channel import GIVEN, NO_CLASS, OTHERS
from winnow.trainer.audit.noise_model import infer_true_classes
from winnow.trainer.audit.sparing import SUSPECT_BELOW
from winnow.trainer.runs.folder import VERDICTS
from winnow.trainer.samples.table import SampleTable


class Verdicts(NamedTuple):
    verdict: NDArray[np.int64]  # positions in `VERDICTS`
    suggested: NDArray[np.int64]
    clean_probability: NDArray[np.float32]
    no_class_probability: NDArray[np.float32]


def judge(table: SampleTable, held_out: bool, doubt_means_no_class: bool = False) -> Verdicts:
    """Only a probe tells images of no class from hard ones, or a method that learns to be unsure of them."""
    posterior = infer_true_classes(table, held_out)
    classes, probabilities = posterior.classes.cpu().numpy(), posterior.probabilities.cpu().numpy()
    labels, clean, no_class = classes[:, GIVEN], probabilities[:, GIVEN], probabilities[:, NO_CLASS]
    flagged = clean < SUSPECT_BELOW
    best_other = classes[:, 1:][np.arange(len(labels)), probabilities[:, OTHERS].argmax(axis=1)]
    can_tell = doubt_means_no_class or bool(table.settled.probed_noise_rate > 0)
    is_outside = can_tell & (no_class > (1 - clean) / 2)
    kind = np.where(is_outside, VERDICTS.index("out_of_distribution"), VERDICTS.index("mislabeled"))
    return Verdicts(
        np.where(flagged, kind, VERDICTS.index("clean")),
        np.where(flagged, best_other, labels),
        clean,
        no_class,
    )
