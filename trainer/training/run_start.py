"""Begin a run in its folder, or make sure that the folder holds this very run."""

import json
import logging
from typing import Any

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import exists
from winnow.trainer.config import OWN_MODEL, SOURCE_OPTIONS, Recipe, is_operational, resolved
from winnow.trainer.models.network import normalisation
from winnow.trainer.recipes.derived import derive_settings, unbuilt
from winnow.trainer.recipes.loading import Request, as_it_was_run, flatten, with_settings
from winnow.trainer.runs.folder import RESTORE, RunFolder, RunInfo, reading, write_json
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.data import RunData, packing_side

log = logging.getLogger("winnow")

# A command may change these, as when files have moved. The data's fingerprint guards what comes of them.
_HOW_DATA_IS_READ = {f"data.{name}" for name in (*SOURCE_OPTIONS, "labels")}


def refuse_foreign_folder(run: RunFolder) -> None:
    outputs = (run.config, run.metrics, run.model, run.labels, run.report, run.summary, run.checkpoints)
    if not exists(run.info) and (
        taken := [path.name for path in (*outputs, run.test_evaluation, run.learnt) if exists(path)]
    ):
        raise WinnowError(
            f"{run.path} already holds {taken[0]}, and is not a run folder. Choose another --out."
        )


def saved_settings(run: RunFolder, request: Request) -> dict[str, Any]:
    """The settings that a run began with. They win over today's defaults and shipped recipes.

    A command that itself asks for something else is refused. Where and how fast is left to the command.
    """
    if not run.has_results():
        return {}
    if not exists(run.config):
        raise WinnowError(
            f"{run.path} holds a run whose {run.config.name} is gone, so it cannot be told from this one. "
            "Restore that file, or choose another --out."
        )
    recipes, wanted = run.read_info().recipes, flatten(request.recipe)
    with reading(run.config, RESTORE):
        config = flatten(type(request.recipe).model_validate(as_it_was_run(run.read_config())))
    left_out = _HOW_DATA_IS_READ - request.given
    saved = {key: value for key, value in config.items() if key in left_out or not is_operational(key)}
    differing = [
        key for key in saved if wanted[key] != saved[key] and (key in left_out or wanted[key] is not None)
    ]
    changes = [
        f"{key} was {json.dumps(saved[key])}, now {json.dumps(wanted[key])}"
        for key in differing
        if key in request.given
    ]
    if request.shipped and recipes is not None and request.shipped != recipes:
        changes.append(f"its recipe was {', '.join(recipes) or 'none'}, now {', '.join(request.shipped)}")
    if changes:
        raise WinnowError(
            f"{run.path} holds a run with other settings: {'; '.join(changes)}. Choose another --out."
        )
    if differing:
        kept = ", ".join(f"{key}={json.dumps(saved[key])}" for key in differing)
        log.info("%s keeps the settings that it began with: %s", run.path, kept)
    if config["model.weights"] == config["audit.weights"] is not None:  # one was derived from the other
        saved["model.weights"] = wanted["model.weights"] or wanted["audit.weights"] or config["model.weights"]
    return saved


def open_run(run: RunFolder, recipe: Recipe, request: Request, data: RunData, ranks: Ranks) -> dict[str, Any]:
    """Record what the run is. Returns the values derived for the settings that the recipe leaves open."""
    info = run.read_info() if run.has_results() else None
    if info and info.data_fingerprint != data.fingerprint:
        raise WinnowError(f"{run.path} holds a run on other data or labels. Choose another --out.")
    if exists(run.summary):
        return {}
    if (recipe.model.name or "").startswith(OWN_MODEL) and request.own_model is None:
        raise WinnowError(
            f"model.name is {recipe.model.name}, a module of your own. "
            "Call winnow.train from Python, and pass that module as `model`."
        )
    derived = derive_settings(recipe, data.splits, ranks, request.own_model)
    complete = with_settings(recipe, derived)
    name = resolved(complete.model.name)
    mean, std = normalisation(unbuilt(name) if request.own_model is None else request.own_model)
    write_json(
        run.info,
        RunInfo(
            dataset=str(data.dataset.folder),
            data_fingerprint=data.fingerprint,
            classes=data.classes,
            model_name=name,
            image_size=resolved(complete.data.image_size),
            crop_share=resolved(complete.data.crop_share),
            bicubic=resolved(complete.data.bicubic),
            short_side=data.dataset.manifest.short_side,
            pixel_scale=data.dataset.manifest.pixel_scale,
            mean=mean,
            std=std,
            unlabelled=data.unlabelled_name,
            group_column=data.group_column,
            recipes=info.recipes if info else request.shipped,
            packing_side=info.packing_side if info else packing_side(recipe),
        ),
    )
    write_json(run.config, complete)
    return derived
