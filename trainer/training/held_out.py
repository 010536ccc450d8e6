"""Training images that a run without a val split keeps from its model, to measure that model by."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from winnow.data_pipelines.index import Samples
from winnow.trainer.audit.evidence import CANDIDATES
from winnow.trainer.audit.verdicts import Posterior
from winnow.trainer.models.predictions import Predictions
from winnow.trainer.runs.evaluation import wilson_interval
from winnow.trainer.runs.folder import HeldOut

_SMALLEST_CLASS = 10
_SIGNIFICANCE = 0.1
_MAX_CLASS_SHIFT = 0.1  # total variation between two sets' shares of the classes


def held_out_rows(
    train: Samples, groups: NDArray[np.int64], share: float, learnt: NDArray[np.bool_] | bool = False
) -> NDArray[np.bool_]:
    """Whole groups, in the order of their digests, so that other labels or more images change little.

    A small class needs all of its images, and no class gives up more than half. A group comes no further from
    `share` than none at all. What the model has `learnt` in some other way can measure nothing, and if
    the rest has another mix of classes, as when only one class is new, nothing is held out.
    """
    labels, groups = train.label, np.unique(groups, return_inverse=True)[1]
    sizes, lengths = np.bincount(labels), np.bincount(groups)
    spare = np.where(sizes < _SMALLEST_CLASS, 0, sizes // 2)

    def groups_of(members: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.bincount(groups[members], minlength=len(lengths)) > 0

    _, pairs, together = np.unique(groups * len(sizes) + labels, return_inverse=True, return_counts=True)
    least_digests = np.full(len(lengths), np.iinfo(np.uint64).max)
    np.minimum.at(least_digests, groups, train.digest)
    # Mixed again, because the least of many digests is small, and large groups would all come first.
    order = np.argsort(least_digests * np.uint64(0x9E3779B97F4A7C15), kind="stable")
    wanted = round(share * len(train))
    order = order[~(groups_of(together[pairs] > spare[labels]) | (lengths > 2 * wanted))[order]]
    chosen = np.isin(groups, order[lengths[order].cumsum() - lengths[order] / 2 <= wanted])
    too_many = np.bincount(labels[chosen], minlength=len(sizes)) > spare
    chosen &= ~groups_of(too_many[labels])[groups]
    unseen = chosen & ~groups_of(np.broadcast_to(learnt, len(train)))[groups]
    if not unseen.any():
        return unseen
    usual, left = (np.bincount(labels[rows], minlength=len(sizes)) / rows.sum() for rows in (chosen, unseen))
    return unseen & (np.abs(usual - left).sum() / 2 <= _MAX_CLASS_SHIFT)


def is_clearly_better(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> bool:
    """A sign test on where each of two models is right. Wrong labels weaken it, but favour neither."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    return bool(wins and bdtr(losses, wins + losses, 0.5) < _SIGNIFICANCE)


def measure_held_out(predictions: Predictions, believed: Posterior | None) -> HeldOut | None:
    """`believed` is the audit's posterior for the same images, if it can judge them."""
    if not (read := predictions.confidence > 0).any():
        return None
    right, by_audit = int(predictions.is_right.sum()), None
    if believed:
        is_predicted = believed.classes.cpu().numpy() == predictions.likeliest[:, :1]
        chances = believed.probabilities[:, CANDIDATES].cpu().numpy()
        by_audit = float((is_predicted * chances).sum(axis=1)[read].mean())
    images = int(read.sum())
    return HeldOut(
        images=images,
        accuracy=right / images,
        interval=wilson_interval(right, images),
        accuracy_by_audit=by_audit,
    )
