"""Look-alikes that passed for copies but rightly have different labels, such as one shirt in two greys.

The members of a group that share a label are a part, and each part is one row of a probe. A real copy's part
is pulled towards its twin's label, so of two real copies only one can have its own label for its best class.
"""

import torch
from torch import Tensor

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.features import Features
from winnow.trainer.audit.probe import best_classes
from winnow.trainer.runtime.ranks import Ranks

_OTHER_IMAGES = 20_000  # that the probe learns from, besides the groups in question


def without_variants(
    features: Features, groups: Tensor, labels: Tensor, teaching: Tensor, count: int, ranks: Ranks
) -> Tensor:
    """`groups`, split wherever the features back two of a group's labels. Only `teaching` rows are learnt."""
    parts = named_by_a_member(groups * (count + 1) + labels + 1, teaching)
    is_first = parts == torch.arange(len(parts), device=parts.device)
    contested = is_first & _has_several(groups, is_first & (labels >= 0))
    if not contested.any() or (is_first & teaching).sum() < 2:
        return groups
    # No other set's label has a say in what is learnt, or in how the training images are split.
    learnt = is_first & teaching
    draws = torch.from_numpy(keyed_rng("variants").random(len(parts))).to(parts.device)
    learnt &= _has_several(groups, learnt) | (draws * learnt.sum() < _OTHER_IMAGES)
    rows = (contested | learnt).nonzero()[:, 0]
    best = torch.full_like(labels, -1)
    best[rows] = best_classes(features, rows, labels[rows], learnt[rows], count, ranks)
    backed = contested & (best == labels)
    leaving = backed & torch.where(
        teaching, _has_several(groups, backed & teaching), _has_several(groups, backed)
    )
    # A part that is not backed goes with the variant that it looks like.
    codes = groups * (count + 1) + best[parts] + 1
    follows = torch.isin(codes, codes[leaving & teaching]) | (~teaching & torch.isin(codes, codes[leaving]))
    return torch.where(follows, codes, groups * (count + 1))


def named_by_a_member(groups: Tensor, preferred: Tensor) -> Tensor:
    """For each row, the first preferred row of its group, or else the group's first row."""
    groups = groups.unique(return_inverse=True)[1]
    keys = torch.arange(len(groups), device=groups.device) + len(groups) * ~preferred
    firsts = torch.zeros_like(keys).scatter_reduce_(0, groups, keys, "amin", include_self=False)
    return firsts[groups] % len(groups)


def _has_several(groups: Tensor, members: Tensor) -> Tensor:
    """For each row, whether its group has more than one of `members`."""
    return groups[members].bincount(minlength=int(groups.max()) + 1)[groups] > 1
