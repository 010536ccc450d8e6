"""The constants whose effects `python -m benchmarks audit.sensitivity` measures. Others stand where used."""

from typing import NamedTuple


class Constants(NamedTuple):
    plausibility: float = 3.5
    """a: how closely a mistake on a hard image follows the evidence. At 0 it is a random slip."""
    most_plausible: float = 0.45
    """The limit of rho. Near 1, the errors of the evidence would pass for mistakes in the labels."""
    pair_share: float = 0.15
    """Two classes are a confused pair if at least this share of one has the other's label."""
    look_alike_share: float = 0.04
    """A pair must also make up this share of its label, since a large class always has a few look-alikes."""
    label_share: float = 0.25
    """This share of a label is enough, if it is five images or more, however large the other class."""
    unseen_variety: float = 1.0
    """Kappa: a class of n labels has kappa / n^2 images that look like none of its others."""
    stray_spread: float = 0.2
    """Tau: the mean and spread of a stray's typicality, and the least spread within the classes."""
    kernel_sharpness: float = 2.0
    """The probe's kernel is exp(this x (cosine - 1))."""
    small_class_stretch: float = 0.5
    """Ridge shrinks a small class's scores. A power of 1 would undo that, but they are noisier too."""
    softening: float = 0.6
    """A round learns the last one's probabilities to this power, so that an early mistake can be undone."""
    misfiled_gap: float = 0.2
    """An image whose cosine to another class's mean is higher by this much takes that class as its target."""
    misfiled_typicality: float = 0.95
    """That cosine must also be this share of the usual one in that class."""
    misfiled_score: float = 0.15
    """And the first round's probe must give it this score for that class."""


DEFAULTS = Constants()
