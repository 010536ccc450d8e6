"""Checks on what became of each class's images."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.images import NOT_AN_IMAGE
from winnow.data_pipelines.sources.base import some_of

_MIN_COPIES, _COPY_SHARE = 3, 0.9


class Loss(NamedTuple):
    """A training image that had a label and was rejected."""

    label: str
    key: str
    reason: str

    @property
    def was_an_image(self) -> bool:
        """Notes and captions among a class's images are no loss."""
        return has_image_suffix(self.key) or not self.reason.startswith((*NOT_AN_IMAGE, "not a file"))


def refuse_heavy_losses(source: str, losses: Iterable[Loss], kept: Mapping[str, int]) -> None:
    images = [loss for loss in losses if loss.was_an_image]
    counts = Counter(loss.label for loss in images)
    if hit := [label for label, lost in counts.most_common() if lost > kept.get(label, 0)]:
        example = next(loss for loss in images if loss.label == hit[0])
        others = f" The same goes for {some_of(hit[1:])}." if hit[1:] else ""
        raise WinnowError(
            f"{source}: the class '{hit[0]}' loses {counts[hit[0]]:,} of its "
            f"{counts[hit[0]] + kept.get(hit[0], 0):,} training images, such as {example.key} "
            f"({example.reason}).{others} Restore or convert them, or go on without them with --allow-losses."
        )


def refuse_copied_folder(source: str, classes: list[str], labels: np.ndarray, digests: np.ndarray) -> None:
    """A folder such as all/ or "cat - Copy/" is no class: nearly all its files lie in other folders too."""
    order = np.lexsort((labels, digests))
    labels, digests = labels[order], digests[order]
    is_first = np.append(True, (digests[1:] != digests[:-1]) | (labels[1:] != labels[:-1]))
    owner = labels[is_first]  # of each distinct image in each folder
    _, image, folders = np.unique(digests[is_first], return_inverse=True, return_counts=True)
    copies = np.bincount(owner, folders[image] > 1, len(classes))
    copies[copies < np.maximum(_MIN_COPIES, _COPY_SHARE * np.bincount(owner, minlength=len(classes)))] = 0
    if copies.any():
        name = classes[len(classes) - 1 - copies[::-1].argmax()]  # of equals, "cat - Copy" comes after "cat"
        raise WinnowError(
            f"{source}: {name}/ holds a copy of its siblings ({copies.max():,.0f} of its images are in other "
            f"folders too). Move {name}/ away. If it is a class, add --labels-from folders."
        )
