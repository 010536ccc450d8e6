"""What a Python caller supplies in place of a setting: data in memory, and a module of its own."""

import logging

from torch import nn

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.detect import Data
from winnow.trainer.models.own_model import looks_trained, own_name
from winnow.trainer.recipes.loading import Request, with_settings
from winnow.trainer.runs.folder import RunFolder

log = logging.getLogger("winnow")


def with_held_data(request: Request, data: Data) -> Request:
    """The recipe names the packed copy, so that the run's config.json can repeat the run."""
    out = request.recipe.out
    places = {"data.path": str(RunFolder(out or ".").packed_data), "data.layout": None}
    return request._replace(recipe=with_settings(request.recipe, places), held_data=data)


def with_own_model(request: Request, module: nn.Module) -> Request:
    name = own_name(module)
    if request.recipe.audit_only:
        raise WinnowError("An audit takes no model. Give a module's features to winnow.find_label_issues.")
    settings = {"model.name": name, "model.weights": None, "model.frozen_stages": 0}
    if replaced := sorted(request.written & settings.keys()):
        verb = "have" if replaced[1:] else "has"
        log.warning("%s %s no effect: the module is trained as it was given.", ", ".join(replaced), verb)
    if "model.pretrained" not in request.given:
        settings["model.pretrained"] = looks_trained(module)
        start = "pretrained" if settings["model.pretrained"] else "untrained"
        log.info("The module is taken for %s. If that is wrong, set model.pretrained.", start)
    return request._replace(
        recipe=with_settings(request.recipe, settings),
        given=request.given - settings.keys() | {"model.name"},
        own_model=module,
    )
