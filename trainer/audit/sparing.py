"""The benefit of the doubt for classes that the model does not know well enough to judge."""

import torch
from torch import Tensor

from winnow.trainer.audit.noise_channel import GIVEN, totals

SUSPECT_BELOW = 0.6  # a missed wrong label costs a little more than a false alarm
_TOLERATED_FALSE_ALARMS = 0.04
_RARITY = 20


def spare_hard_classes(probabilities: Tensor, labels: Tensor) -> Tensor:
    """A class's labels stay suspect, worst first, only until it would lose too many of its right ones.

    That is half of them; for a rare class, which the model knows least, little more than other classes lose.
    """
    clean, class_count = probabilities[:, GIVEN].double().clamp(min=1e-9), int(labels.max()) + 1
    suspect = clean < SUSPECT_BELOW
    right = totals(labels, clean, class_count)
    usual = (1.5 * (clean * suspect).sum() / right.sum()).clamp(min=_TOLERATED_FALSE_ALARMS)
    allowed = right * torch.where(_is_rare(right), usual, 0.5)

    # With n examples of a class, one in n of its images may look like none of them.
    examples = labels.bincount()
    risk = torch.maximum(clean, (_is_rare(examples) / examples.clamp(min=1))[labels]) * suspect
    at_stake = totals(labels, risk, class_count)
    at_stake *= at_stake > allowed
    rows = (suspect & (at_stake > 0)[labels]).nonzero()[:, 0]
    rows = rows[(labels[rows] + clean[rows] / 2).argsort(stable=True)]
    lost = risk[rows].cumsum(dim=0) - (at_stake.cumsum(dim=0) - at_stake)[labels[rows]]
    spared = rows[lost > allowed[labels[rows]]]

    raised = probabilities[spared] * ((1 - SUSPECT_BELOW) / (1 - probabilities[spared, GIVEN, None]))
    raised[:, GIVEN] = SUSPECT_BELOW
    probabilities[spared] = raised
    return probabilities


def _is_rare(sizes: Tensor) -> Tensor:
    return sizes < sizes.max() / _RARITY
