"""What it means for a run that it starts from an earlier one."""

import logging

from winnow.data_pipelines.sources.base import some_of
from winnow.trainer.config import Recipe
from winnow.trainer.models.earlier_model import EarlierModel
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.learnt import StoredImages, inherit_learnt, was_learnt
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.data import RunData
from winnow.trainer.training.duplicates import EVALUATION_SPLITS

log = logging.getLogger("winnow")


def earlier_model(recipe: Recipe, run: RunFolder, data: RunData, ranks: Ranks) -> EarlierModel | None:
    if recipe.model.start_from is None:
        return None
    model = EarlierModel(RunFolder(recipe.model.start_from), data.classes)
    if ranks.is_leader:
        new = f" New classes: {some_of(model.new_classes)}." if model.new_classes else ""
        log.info("Starting from the model of %s.%s", model.run.path, new)
        inherit_learnt(run, model.run)
        _warn_of_leaks(model.run, data)
    return model


def _warn_of_leaks(earlier: RunFolder, data: RunData) -> None:
    for split in EVALUATION_SPLITS:
        seen = was_learnt(earlier, StoredImages.of(data.dataset, data.splits[split]))
        if seen is None:
            log.warning("Which images %s was trained on is not known, so leaks go unnoticed.", earlier.path)
            return
        if seen.any():
            log.warning(
                "Leak: %s was trained on %s of this run's %s images, which flatters any accuracy there.",
                *(earlier.path, f"{seen.sum():,}", split),
            )
