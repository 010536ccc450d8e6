"""What it means for a run that it starts from an earlier one."""

import logging

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.index import Samples
from winnow.data_pipelines.sources.base import some_of
from winnow.trainer.config import Recipe
from winnow.trainer.models.earlier_model import EarlierModel
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.label_table import LabelTable
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.data import RunData
from winnow.trainer.training.duplicates import EVALUATION_SPLITS

log = logging.getLogger("winnow")


def earlier_model(recipe: Recipe, data: RunData, ranks: Ranks) -> EarlierModel | None:
    if recipe.model.start_from is None:
        return None
    model = EarlierModel(RunFolder(recipe.model.start_from), data.classes)
    if ranks.is_leader:
        new = f" New classes: {some_of(model.new_classes)}." if model.new_classes else ""
        log.info("Starting from the model of %s.%s", model.run.path, new)
        _warn_of_leaks(model.run, data)
    return model


def was_learnt(earlier: RunFolder, samples: Samples) -> NDArray[np.bool_] | None:
    """Whether that run trained on each image. None if its data is gone."""
    labels = LabelTable(earlier)
    if not labels.dataset:
        return None
    return np.isin(samples.digest, labels.dataset.samples().digest[labels.sample_id[labels.trained_on]])


def _warn_of_leaks(earlier: RunFolder, data: RunData) -> None:
    for split in EVALUATION_SPLITS:
        if (seen := was_learnt(earlier, data.splits[split])) is not None and seen.any():
            log.warning(
                "Leak: %s was trained on %s of this run's %s images, which flatters any accuracy there.",
                *(earlier.path, f"{seen.sum():,}", split),
            )
