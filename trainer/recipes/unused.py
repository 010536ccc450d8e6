"""Settings that the user gave, and that the rest of the recipe leaves without effect."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator

from winnow.trainer.config import SOURCE_OPTIONS, Recipe
from winnow.trainer.methods import METHODS, method_class, method_sections
from winnow.trainer.recipes.loading import flatten

log = logging.getLogger("winnow")

_OF_TRAINING = (
    *("method", "epochs", "warmup_epochs", "batch_size", "scoring_pass", "test_every", "model.frozen_stages"),
    *("data.start_size", "data.zoom", "data.flip", "data.skip_learnt", "data.balance_classes"),
    *("model.cache_trunk", "data.held_out_share", "smoothing"),
    *("optimizer", "checkpoint", "runtime.compile", "deepspeed", "mixture"),
)
_OF_THE_PROBE = ("audit.model", "audit.weights", "audit.image_size", "audit.features_from")
_OF_THE_STOCHASTIC_MODULE = ("snscl.hidden_size", "snscl.hidden_layers", "snscl.kl_weight")
_WITHOUT_WARM_UP = ("ce", "label-smoothing", "confidence-penalty")
_WITH_A_MIXTURE = ("co-teaching", "jocor", "cdr", "dividemix")

Rule = tuple[Collection[str], str]  # keys or whole sections, and why they have no effect


def warn_of_unused(recipe: Recipe, given: Collection[str], is_packed: bool) -> None:
    rules = [*(_audit_rules if recipe.audit_only else _training_rules)(recipe), *_shared_rules(recipe)]
    if is_packed:
        rules.append(([f"data.{name}" for name in SOURCE_OPTIONS], f"{recipe.data.path} is packed already"))
    by_reason = defaultdict(list)
    for key, value in flatten(recipe).items():
        reasons = [reason for keys, reason in rules if key in keys or key.partition(".")[0] in keys]
        if reasons and key in given and value is not None:
            by_reason[reasons[0]].append(key)
    for reason, keys in by_reason.items():
        log.warning("%s %s no effect: %s.", ", ".join(keys), "have" if keys[1:] else "has", reason)


def _audit_rules(recipe: Recipe) -> Iterator[Rule]:
    yield (*_OF_TRAINING, *method_sections()), "an audit trains nothing"
    yield ["data.crop_share", "data.bicubic"], "an audit sees each image's whole central square"
    if recipe.audit.image_size not in (None, recipe.data.image_size):
        yield ["data.image_size"], "an audit goes by audit.image_size"
    if recipe.audit.model not in (None, recipe.model.name):
        yield ["model"], "an audit goes by audit.model"
    if recipe.audit.weights:
        yield ["model.weights", "model.pretrained"], "an audit goes by audit.weights"


def _training_rules(recipe: Recipe) -> Iterator[Rule]:
    yield from _method_rules(recipe)
    schedule = recipe.optimizer.schedule
    if schedule == "step":
        yield ["optimizer.hold_epochs"], "the schedule is step, which falls at optimizer.milestones"
        if recipe.epochs and min(recipe.optimizer.milestones, default=0) >= recipe.epochs:
            yield ["optimizer.milestones"], f"the run ends after {recipe.epochs} epochs"
    else:
        yield ["optimizer.milestones"], f"the schedule is {schedule}. Add --set optimizer.schedule=step"
    if recipe.model.cache_trunk:
        yield (
            ["data.zoom", "data.flip"],
            "the model sees only the central crop. Add --set model.cache_trunk=false",
        )
    if recipe.audit.probe is False:
        yield _OF_THE_PROBE, "the run has no probe. Add --set audit.probe=true"


def _method_rules(recipe: Recipe) -> Iterator[Rule]:
    method, values = recipe.method, flatten(recipe)
    for section in method_sections().keys() - {method_class(method).settings_class().key}:
        if owners := [name for name, each in METHODS.items() if each.settings_class().key == section]:
            yield [section], f"the method is {method}, not {' or '.join(owners)}"
    if method in _WITHOUT_WARM_UP:
        yield ["warmup_epochs"], f"{method} trains every epoch alike"
    if method not in _WITH_A_MIXTURE and not method.endswith("+snscl"):
        yield ["mixture"], f"{method} does not learn from the mixture"
    if method != "auto":
        yield ["smoothing"], f"the method is {method}, not auto"
    if method == "auto":
        yield ["snscl.label_momentum"], "auto takes its corrected labels from the audit"
    elif not method.endswith("+snscl"):
        yield ["snscl"], f"the method is {method}, not {method}+snscl"
    if not values["snscl.correct_labels"]:
        yield ["snscl.label_momentum"], "snscl.correct_labels is false"
    if values["snscl.augmentation"] != "stochastic":
        yield _OF_THE_STOCHASTIC_MODULE, "snscl.augmentation is not stochastic"


def _shared_rules(recipe: Recipe) -> Iterator[Rule]:
    if recipe.model.weights and not recipe.model.pretrained:
        yield ["model.pretrained"], "the model starts from model.weights"
    if recipe.noise.kind != "asymmetric":
        yield ["noise.pairs"], "noise.kind is not asymmetric"
    if recipe.metrics.port is None:
        yield ["metrics.host"], "metrics.port is null"
