"""Whether small images are so far from photographs that their own pixels judge the labels better.

Both kinds of features judge a sample of the training images. The backbone's are kept, so little is wasted.
"""

import logging
from typing import Any

import numpy as np
import torch

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.probe import agrees_with_probe
from winnow.trainer.audit.thumbnails import THUMBNAIL_SIDE
from winnow.trainer.models.pixels import PIXELS, PIXELS_SIZE
from winnow.trainer.recipes.derived import BACKBONE
from winnow.trainer.training.feature_pass import image_features
from winnow.trainer.training.held_out import is_clearly_better
from winnow.trainer.training.job import Job

log = logging.getLogger("winnow")

_LARGEST_SIDE = 64
_FEWEST, _MOST = 100, 600  # images

# Pixels do well only where images are aligned, which mirroring or a tight crop would undo.
_FOR_PIXELS = {
    "audit.model": PIXELS,
    "audit.image_size": PIXELS_SIZE,
    "data.flip": False,
    "data.crop_share": 1.0,
}


def reconsidered(job: Job) -> dict[str, Any]:
    """Settings to start again with, or none."""
    recipe, train, ranks = job.recipe, job.data.train, job.ranks
    is_default = recipe.audit.model == BACKBONE and not recipe.audit_backbone.weights
    is_small = np.median(np.minimum(train.width, train.height)) <= _LARGEST_SIDE
    if not (is_default and is_small and len(train) >= _FEWEST):
        return {}
    sample = train[np.sort(keyed_rng("backbone trial").permutation(len(train))[:_MOST])]
    found = image_features(job, sample)
    rows = np.unique(sample.digest, return_index=True)[1]  # a copy would give its label away
    rows = rows[found.present[rows]]
    if len(rows) < _FEWEST:
        return {}
    labels, count = torch.tensor(sample.label[rows], device=ranks.device).long(), len(job.data.classes)
    by_pixels, by_backbone = (
        agrees_with_probe(features.reshape(len(rows), -1).astype(np.float16), labels, count, ranks)
        .cpu()
        .numpy()
        for features in (found.thumbnails[rows, :THUMBNAIL_SIDE], found.features[rows])
    )
    if not ranks.leader_decides(lambda: is_clearly_better(by_pixels, by_backbone), bool):
        return {}
    if ranks.is_leader:
        log.info("These images' own pixels predict their labels better than the backbone's features do.")
    return _FOR_PIXELS
