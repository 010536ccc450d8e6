"""The settings that a run takes from the one that it starts from (`--from`)."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset, is_packed
from winnow.data_pipelines.sources import shards
from winnow.data_pipelines.sources.base import Hints
from winnow.data_pipelines.sources.detect import images_folder, open_source
from winnow.data_pipelines.sources.groups import columns_of, has_groups
from winnow.data_pipelines.storage import exists, locate
from winnow.trainer.config import OWN_MODEL, SOURCE_OPTIONS, DataSettings, Recipe, is_operational
from winnow.trainer.recipes.loading import Request, as_it_was_run, flatten, with_settings
from winnow.trainer.runs.folder import RESTORE, RunFolder, reading

log = logging.getLogger("winnow")

_OF_THE_MODEL = (
    *("model.name", "model.pretrained", "model.weights"),
    *("data.image_size", "data.crop_share", "data.bicubic", "data.zoom", "data.flip"),
)
_OF_THE_AUDIT = ("audit.probe", "audit.model", "audit.weights", "audit.image_size")
_OF_THE_SOURCE = tuple(f"data.{name}" for name in ("path", *SOURCE_OPTIONS, "group_column", "unlabelled"))
# Together these give the same labels to train on, and the same images to validate on.
_OF_THE_LABELS = ("data.labels", "data.val_share", "seed")
_OF_THE_NOISE = ("noise.kind", "noise.rate", "noise.held_out_classes", "noise.pairs")


def with_inherited(request: Request) -> Request:
    """What the user set wins. A run that has begun has these settings itself, and needs the other no more."""
    recipe = request.recipe
    if recipe.model.start_from is None or recipe.out is None:
        return request
    earlier, run = RunFolder(recipe.model.start_from), RunFolder(recipe.out)
    if recipe.audit_only:
        raise WinnowError("An audit trains no model. To reuse a run's features, set audit.features_from.")
    if earlier.path == run.path:
        raise WinnowError(
            f"--from and --out are both {run.path}. Give the new run a folder of its own. "
            "To resume a run, repeat its command."
        )
    settings = _to_resume(request, earlier, run) if run.has_results() else _to_begin(request, earlier)
    return request._replace(recipe=with_settings(recipe, settings))


def _to_begin(request: Request, earlier: RunFolder) -> dict[str, Any]:
    if earlier.read_summary().method == "audit":
        raise WinnowError(
            f"{earlier.path} is an audit, and holds no model to start from. "
            f"To reuse its features, replace --from by --set audit.features_from={earlier.path}"
        )
    before = _recipe_of(earlier, request)
    _require_same_model(request, earlier)
    values = flatten(before) | {"audit.features_from": str(earlier.path), "data.layout": None}
    if before.audit.probe is None:  # a run of 0.1.0
        values["audit.probe"] = before.model.has_weights and None
    settings = {key: values[key] for key in _inherited_keys(request, before) if key not in request.given}
    if not _names_data(request):
        settings["data.path"] = _data_of(earlier, str(before.data.path))
    if "data.group_column" not in {*settings, *request.given}:
        settings["data.group_column"] = _group_column(request, earlier)
    return settings | {"model.start_from": str(earlier.path)}


def source_hints(data: DataSettings) -> Hints:
    images = images_folder(data.images)
    return Hints(data.label_column, None, data.split_column, images, data.labels_from, data.group_column)


def _group_column(request: Request, earlier: RunFolder) -> str | None:
    """The earlier run's, if the new source has it and was not packed with another."""
    data, column = request.recipe.data, earlier.read_info().group_column
    if data.group_column is not None or not column:
        return data.group_column
    if request.held_data is None and is_packed(str(data.path)):
        dataset = Dataset(str(data.path))
        if dataset.manifest.group_column:
            return None
        tables = [dataset.columns()]
    else:
        source = data.path if request.held_data is None else request.held_data
        tables = columns_of(open_source(source, replace(source_hints(data), group=column)))
    if has_groups(tables, column):
        return column
    log.warning(
        "%s kept the groups of '%s' together, but the new data has none under that name. "
        "If another column has them, name it with --group-column.",
        *(earlier.path, column),
    )
    return None


def _to_resume(request: Request, earlier: RunFolder, run: RunFolder) -> dict[str, Any]:
    """Only the places: `saved_settings` brings the rest, and refuses a start from another run."""
    before = _recipe_of(run, request)
    values, began_from = flatten(before), before.model.start_from
    keys = {key for key in _inherited_keys(request, before) if is_operational(key)} - request.given
    has_moved = began_from and not (exists(RunFolder(began_from).info) and exists(earlier.info))
    start_from = began_from if has_moved else str(earlier.path)
    return {key: values[key] for key in keys} | {"model.start_from": start_from}


def _inherited_keys(request: Request, before: Recipe) -> Iterator[str]:
    given, path = request.given, request.recipe.data.path
    yield from (*_OF_THE_MODEL, "audit.features_from")
    if "audit.model" not in given:
        yield from _OF_THE_AUDIT
    if not _names_data(request):
        yield from (*_OF_THE_SOURCE, "data.layout")
        if given.isdisjoint({"data.labels", *_OF_THE_NOISE}):
            yield from (*_OF_THE_LABELS, *_OF_THE_NOISE)
    elif path and str(locate(path)) == before.data.path:
        yield from _OF_THE_SOURCE


def _names_data(request: Request) -> bool:
    return "data.path" in request.given or request.held_data is not None


def _recipe_of(run: RunFolder, request: Request) -> Recipe:
    with reading(run.config, RESTORE):
        if not (config := run.read_config()):
            raise FileNotFoundError(run.config)
        return type(request.recipe).model_validate(as_it_was_run(config))


def _require_same_model(request: Request, earlier: RunFolder) -> None:
    trained, wanted = earlier.read_info().model_name, request.recipe.model.name
    # The name of a user's module ends in a digest of its shapes, which more classes change.
    is_own = trained.startswith(OWN_MODEL) and request.own_model is not None
    if "model.name" in request.given and wanted != trained and not is_own:
        raise WinnowError(f"--from: {earlier.path} trained {trained}, so its weights do not fit {wanted}.")


def _data_of(earlier: RunFolder, path: str) -> str:
    """Its source as that is now, or else the copy that it packed."""
    try:
        is_there = bool(shards.find(path)) or exists(locate(path))
    except WinnowError:
        is_there = False
    if is_packed(earlier.packed_data) and (not is_there or is_packed(path)):
        return str(earlier.packed_data)
    if not is_there:
        raise WinnowError(f"{earlier.path} was trained on {path}, which is gone. Name its place with --data.")
    return path
