"""Measures of class distributions that several methods share. Each gives a value for each image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


def smooth(targets: Tensor, amount: float) -> Tensor:
    """Spread `amount` of each target evenly over all classes."""
    return (1 - amount) * targets + amount / targets.shape[1]


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1)


def symmetric_kl(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """KL(p, q) + KL(q, p)."""
    first, second = first_logits.log_softmax(dim=1), second_logits.log_softmax(dim=1)
    return ((first.exp() - second.exp()) * (first - second)).sum(dim=1)


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """Of probabilities, in bits, so from 0 to 1. For targets only: its gradient at zero is not finite."""
    entr = torch.special.entr
    return (entr((first + second) / 2) - (entr(first) + entr(second)) / 2).sum(dim=1) / math.log(2)
