"""The benefit of the doubt for classes that the model does not know well enough to judge."""

import torch
from torch import Tensor

from trainer.audit.noise_channel import GIVEN, totals

SUSPECT_BELOW = 0.6  # a missed wrong label costs a little more than a false alarm
_TOLERATED_FALSE_ALARMS = 0.04


def spare_hard_classes(probabilities: Tensor, labels: Tensor) -> Tensor:
    """A class's labels stay suspect, worst first, only until it would lose too many of its right ones.

    That is half of them; for a rare class, which the model knows least, little more than other classes lose.
    """
    clean = probabilities[:, GIVEN].double().clamp(min=1e-9)
    suspect = clean < SUSPECT_BELOW
    right = totals(labels, clean, int(labels.max()) + 1)
    usual = (1.5 * (clean * suspect).sum() / clean.sum()).clamp(min=_TOLERATED_FALSE_ALARMS)
    allowed = right * torch.where(right < right.max() / 20, usual, 0.5)

    order = (labels + clean / 2).argsort(stable=True)
    lost = torch.empty_like(clean)
    lost[order] = clean[order].cumsum(dim=0) - (right.cumsum(dim=0) - right)[labels[order]]
    spared = suspect & (lost > allowed[labels])

    raised = probabilities[spared] * ((1 - SUSPECT_BELOW) / (1 - probabilities[spared, GIVEN, None]))
    raised[:, GIVEN] = SUSPECT_BELOW
    probabilities[spared] = raised
    return probabilities
