"""What is wrong with the classes themselves: two names for one thing, or one name for two things."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from winnow.trainer.audit.evidence import CANDIDATES, GIVEN, REST, Evidence, beats_chance
from winnow.trainer.audit.features import Features, read_rows

_FEWEST, _MOST = 8, 200  # images of a class, or of a half of one, that are compared
_CONFUSED_SHARE = 0.15
_SAME_MEAN = 0.02  # a squared distance between means, over the variance within a class
_SMALLER_HALF = 0.2
_APART = 0.7  # of the median distance between classes
_GAP = 4.5  # between the halves, in standard deviations along the line that joins them


class Halves(NamedTuple):
    label: int
    first: Tensor  # rows, the most typical first
    second: Tensor


def same_classes(features: Features, rows: Tensor, evidence: Evidence, count: int) -> Tensor:
    """For each class, the largest class that cannot be told from it. That is usually itself.

    `evidence` is that of `rows`, from a probe that learnt the labels as they were given.
    """
    labels, predicted = evidence.classes[:, GIVEN], evidence.predicted
    # Without evidence all classes look alike, and joining those that it confuses would make it seem right.
    if not beats_chance(labels, predicted, torch.ones_like(labels).double(), count):
        return torch.arange(count, device=labels.device)
    sizes, wrong = labels.bincount(minlength=count), labels != predicted
    codes, confused = (labels * count + predicted)[wrong].unique(return_counts=True)
    common = codes[confused >= (_CONFUSED_SHARE * sizes[codes // count]).clamp(min=3)]
    commonest = confused.new_zeros(count).scatter_reduce_(0, codes // count, confused, "amax") / sizes.clamp(
        min=1
    )
    # Where most classes are partly filed under another, any two look nearer than they are.
    # The lower quartile is not moved by the few classes that really are one.
    dilution = (1 - 2 * float(commonest.quantile(0.25))) ** 2 if count >= _FEWEST else 1
    # A class that is half filed under another is predicted as that one, and must still count as itself.
    above_rest = evidence.scores[:, CANDIDATES] - evidence.scores[:, REST, None]
    is_close = above_rest[:, GIVEN] > above_rest.amax(dim=1) / 2
    alike = []
    for pair in {tuple(sorted(divmod(code, count))) for code in common.tolist()}:
        either = is_close | torch.isin(predicted, labels.new_tensor(pair))  # leaves out others' wrong labels
        first, second = (_some((either & (labels == label)).nonzero()[:, 0]) for label in pair)
        if (
            min(len(first), len(second)) >= _FEWEST
            and not _are_separated(
                _preference(evidence.take(first), pair), _preference(evidence.take(second), pair)
            )
            and _have_one_mean(read_rows(features, rows[first]), read_rows(features, rows[second]), dilution)
        ):
            alike.append(pair)
    edges = np.array(alike, dtype=np.int64).reshape(-1, 2).T
    _, components = connected_components(coo_array((np.ones(len(alike)), tuple(edges)), (count, count)))
    by_size = sizes.argsort(descending=True, stable=True).cpu().numpy()
    largest = by_size[np.unique(components[by_size], return_index=True)[1]]
    return torch.from_numpy(largest[components]).to(labels.device)


def _some(rows: Tensor) -> Tensor:
    """Evenly spread, because the first images of a class may all be of one kind."""
    count = min(len(rows), _MOST)
    return rows[torch.arange(count, device=rows.device) * len(rows) // max(count, 1)]


def _preference(evidence: Evidence, pair: tuple[int, ...]) -> Tensor:
    """The score of the first class, less that of the second."""
    signs = (evidence.classes == pair[0]).float() - (evidence.classes == pair[1]).float()
    return (signs * (evidence.scores[:, CANDIDATES] - evidence.scores[:, REST, None])).sum(dim=1)


def _are_separated(first: Tensor, second: Tensor, deviations: float = 1.5) -> bool:
    """Whether the area under the ROC curve is above chance, by so many standard deviations."""
    area = float((first[:, None] > second).float().mean())
    return area > 0.5 + deviations * math.sqrt((1 / len(first) + 1 / len(second)) / 12)


def _have_one_mean(first: Tensor, second: Tensor, dilution: float) -> bool:
    # Two classes that swap many labels have near means, but still differ along their main axis.
    one, other = _main_axis(torch.cat([first, second])).split([len(first), len(second)])
    if _are_separated(one, other, 2.5) or _are_separated(other, one, 2.5):
        return False
    variance = (first.var(dim=0).sum() + second.var(dim=0).sum()) / 2
    by_chance = 1 / len(first) + 1 / len(second)
    distance = (first.mean(dim=0) - second.mean(dim=0)).square().sum() / variance
    return bool(distance - by_chance < dilution * max(by_chance, _SAME_MEAN))


def double_classes(features: Features, rows: Tensor, labels: Tensor) -> Iterator[Halves]:
    """Classes whose trusted `rows` fall into two groups, about as far apart as two classes are."""
    order = labels.argsort(stable=True)
    present, sizes = labels[order].unique_consecutive(return_counts=True)
    if len(present) < 2:
        return
    members = [_some(part) for part in rows[order].split(sizes.tolist())]
    means = torch.stack([read_rows(features, part).mean(dim=0) for part in members])
    usual_distance = float(torch.pdist(means[:1000]).median())
    for label, part in zip(present.tolist(), members, strict=True):
        if len(part) < 2 * _FEWEST:
            continue
        images = read_rows(features, part)
        side = _two_means(images)
        if min(side.sum(), (~side).sum()) < max(_FEWEST, _SMALLER_HALF * len(part)):
            continue
        # Among many dimensions any images fall apart, unless each is left out of its own half's mean.
        products = (images @ images.T).fill_diagonal_(0)
        first, second = (products[:, half].sum(dim=1) / (half.sum() - half.int()) for half in (side, ~side))
        along = first - second
        squared_distance = along[side].mean() - along[~side].mean()
        gap = squared_distance / ((along[side].var() + along[~side].var()) / 2).sqrt()
        if gap > _GAP and squared_distance > (_APART * usual_distance) ** 2:
            ranked = along.argsort(descending=True)
            yield Halves(label, part[ranked][side[ranked]], part[ranked][~side[ranked]].flip(0))


def _two_means(images: Tensor) -> Tensor:
    """Which side each image is on. It starts from the first principal axis, so nothing is random."""
    side = _main_axis(images) > 0
    for _ in range(5):
        means = torch.stack([images[side].mean(dim=0), images[~side].mean(dim=0)]).nan_to_num()
        side = torch.cdist(images, means).argmin(dim=1) == 0
    return side


def _main_axis(images: Tensor) -> Tensor:
    """Each image's place along the first principal axis."""
    centred = images - images.mean(dim=0)
    return torch.linalg.eigh(centred @ centred.T).eigenvectors[:, -1]
