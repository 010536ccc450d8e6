"""Evidence from a model's own log-probabilities, averaged over its training. It stands in for a probe's."""

import torch
from torch import Tensor

from winnow.trainer.audit.evidence import Evidence
from winnow.trainer.samples.mixture import reliability
from winnow.trainer.samples.table import SampleTable


def evidence_of(table: SampleTable, flattens_strays: bool, is_trained_on: bool = True) -> Evidence:
    scores, count = table.settled.evidence, table.class_count
    classes = torch.cat([table.labels[:, None].long(), scores.classes[:-1].long()], dim=1)
    given, rivals = scores.given[:-1], scores.scores[:-1].float()
    others = count - classes.shape[1]
    rest = scores.rest[:-1].float() if others else torch.minimum(given, rivals.amin(dim=1))
    # A flat prediction has its mean for its best score. That is a sign only if the method teaches it.
    no_class = (given + rivals.sum(dim=1) + others * rest) / count if flattens_strays else rest - 100
    if is_trained_on:
        given = _without_lean(given, rivals, rest, table)
    return Evidence(classes, torch.column_stack([given, rivals, rest, no_class]), torch.ones_like(given))


def _without_lean(given: Tensor, rivals: Tensor, rest: Tensor, table: SampleTable) -> Tensor:
    """The given labels' scores, less what memorising has added to them.

    As many labels lose to a rival as the loss mixture doubts, and most of them by as much as any other class.
    """
    doubted = int((reliability(table.mean_loss, table.labels.long(), table.class_count) < 0.5).sum())
    if not doubted:
        return given
    best = rivals.amax(dim=1)
    margins = given - best
    margins -= margins[table.seen].kthvalue(doubted).values.relu()
    losing = table.seen & (margins <= 0)
    stretch = 2 * (best - rest)[losing].median() / (-margins[losing].median()).clamp(min=1e-3)
    return best + torch.where(losing, margins * stretch.clamp(min=1), margins)
