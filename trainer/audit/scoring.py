"""How well an audit did, where the truth is known."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from winnow.data_pipelines.index import TRUTH_NO_CLASS, TRUTH_UNKNOWN
from winnow.trainer.audit.verdicts import Verdicts
from winnow.trainer.runs.folder import Detection

_CALIBRATION_BINS = 10


def score_detection(
    verdicts: Verdicts, given: NDArray[np.int32], truth: NDArray[np.int32]
) -> Detection | None:
    known = truth != TRUTH_UNKNOWN
    if not known.any():
        return None
    verdicts, given, truth = Verdicts(*(column[known] for column in verdicts)), given[known], truth[known]
    wrong, flagged = given != truth, verdicts.verdict > 0
    found = wrong & flagged
    correctable = found & (truth >= 0)
    return Detection(
        known=len(truth),
        wrong=wrong.sum(),
        found=found.sum(),
        flagged=flagged.sum(),
        precision=found.sum() / max(1, flagged.sum()),
        recall=found.sum() / max(1, wrong.sum()),
        f1=2 * found.sum() / max(1, flagged.sum() + wrong.sum()),
        auroc=_auroc(wrong, -verdicts.clean_probability),
        calibration_error=calibration_error(verdicts.clean_probability, ~wrong),
        suggestion_accuracy=(verdicts.suggested == truth)[correctable].mean() if correctable.any() else None,
        out_of_distribution_auroc=_auroc(truth == TRUTH_NO_CLASS, verdicts.no_class_probability),
    )


def calibration_error(probabilities: NDArray[np.float32], outcomes: NDArray[np.bool_]) -> float:
    """The mean gap between what is stated and what happens, over ten bins of probability."""
    bins = (probabilities * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, probabilities - outcomes)).sum() / len(outcomes))


def _auroc(positive: NDArray[np.bool_], scores: NDArray[np.float32]) -> float | None:
    return float(roc_auc_score(positive, scores)) if 0 < positive.sum() < len(positive) else None
