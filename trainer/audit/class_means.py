"""Each image's cosine to the mean of each class, with the image itself taken out of the means."""

from typing import NamedTuple

import torch
from torch import Tensor

from winnow.trainer.audit.features import Features, own_chunks
from winnow.trainer.audit.products import dot_products
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.runtime.ranks import Ranks


class Nearness(NamedTuple):
    nearest: Tensor  # the class whose mean is nearest
    to_nearest: Tensor
    to_likeliest: Tensor  # the cosine to the class that the image is believed to be


def nearness(features: Features, groups: Tensor, pooled: SoftLabels, count: int, ranks: Ranks) -> Nearness:
    """`pooled` holds the beliefs about each group of copies, at the row that names the group."""
    sums = pooled.weights.new_zeros(count + 1, features.shape[1])
    for rows, chunk in own_chunks(features, groups, ranks, "averaging classes"):
        sums += pooled.weighted_sums(rows, chunk, count + 1)
    sums = ranks.sum(sums)
    squared_lengths = sums.square().sum(dim=1)

    found = Nearness(torch.zeros_like(groups), *sums.new_zeros(2, len(groups)))
    for rows, chunk in own_chunks(features, groups, ranks, "comparing with classes"):
        own, products = pooled.dense(groups[rows], count + 1), dot_products(chunk, sums)
        # An image is in the means of only these few classes.
        classes = pooled.classes[groups[rows]]
        share, product = own.gather(1, classes), products.gather(1, classes)
        without = _cosines(product - share, squared_lengths[classes] - share * (2 * product - share))
        cosines = _cosines(products, squared_lengths).scatter_(1, classes, without)[:, :-1]
        found.to_nearest[rows], found.nearest[rows] = cosines.max(dim=1)
        found.to_likeliest[rows] = cosines.gather(1, own[:, :-1].argmax(dim=1, keepdim=True))[:, 0]
    return Nearness(*map(ranks.merge, found))


def _cosines(products: Tensor, squared_lengths: Tensor) -> Tensor:
    return products * squared_lengths.clamp(min=0.01).rsqrt()
