"""Settings derived from the data and the hardware, for those that a recipe leaves open."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import to_2tuple
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Samples, Split
from winnow.trainer.config import USUAL_CROP_SHARE, Recipe
from winnow.trainer.methods import method_class, needs_pixels
from winnow.trainer.methods.base import RunFacts
from winnow.trainer.models.network import check_image_sizes
from winnow.trainer.models.pixels import PIXELS
from winnow.trainer.models.trunk import has_trunk, trunk_depth
from winnow.trainer.recipes.loading import flatten
from winnow.trainer.runtime.ranks import Ranks

BACKBONE = "vit_base_patch14_reg4_dinov2.lvd142m"
_BACKBONE_SIZE = 168
_TUNED_ON_A_CPU, _TUNED_ON_A_GPU = 1, 4  # of its blocks
_REFERENCE_BATCH = 64
_STEPS_AN_EPOCH = 40  # fewer would leave a small set too few updates
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 2000


class _Choices:
    """The recipe's settings, whose open ones are filled one by one."""

    def __init__(self, recipe: Recipe) -> None:
        self.values = flatten(recipe)
        self.derived: dict[str, Any] = {}

    def __call__(self, key: str, value: Any) -> Any:
        """The setting, which becomes `value` if it is still open."""
        if self.values[key] is None:
            self.values[key] = self.derived[key] = value
        return self.values[key]


def derive_settings(
    recipe: Recipe, splits: Mapping[Split, Samples], ranks: Ranks, own_model: nn.Module | None = None
) -> dict[str, Any]:
    choose, train, pretrained = _Choices(recipe), splits["train"], recipe.model.has_weights
    has_probe = choose(
        "audit.probe", bool(recipe.audit_only or pretrained or recipe.audit.model or recipe.audit.weights)
    )
    from_probe = recipe.method == "auto" and pretrained and has_probe and not recipe.audit_only
    if recipe.epochs == 0 and not (from_probe or recipe.audit_only):
        raise WinnowError(
            "epochs=0 delivers the probe, which needs --method auto, pretrained weights and audit.probe."
        )
    name = _model_name(choose, recipe, from_probe, ranks)
    model = unbuilt(name) if own_model is None else own_model
    may_tune_top = from_probe and own_model is None and has_trunk(model)

    wanted = _training_size(train, ranks, from_probe and recipe.audit.model != PIXELS)
    if recipe.audit_only or may_tune_top:
        wanted = recipe.audit.image_size or _BACKBONE_SIZE
    if own_model is not None and (published := getattr(model, "pretrained_cfg", {})).get("fixed_input_size"):
        wanted = published["input_size"][-1]  # it is built already
    size = choose("data.image_size", _nearest_size(model, wanted))
    sizes = [recipe.data.start_size, size] if recipe.data.start_size else [size]
    if own_model is None:
        check_image_sizes(name, sizes, "data.image_size or data.start_size")
    if has_probe:
        _audit_backbone(choose, recipe, name, size)
    # As the audit frames its images, so that one pass serves both.
    choose("data.crop_share", 1.0 if may_tune_top else USUAL_CROP_SHARE)
    choose("data.bicubic", may_tune_top)
    tunes_top = _frozen_part(choose, recipe, model if own_model is None else None, may_tune_top, ranks)

    epochs = choose("epochs", _epochs(len(train), tunes_top) * (1 if pretrained else 4))
    largest = (256 if ranks.on_gpu else 64) * ranks.world_size
    batch_size = choose(
        "batch_size", int(np.clip(2 ** (len(train) // _STEPS_AN_EPOCH).bit_length() // 2, 16, largest))
    )
    needs_evidence = (from_probe and epochs) or not (len(splits["test"]) or recipe.audit_only)
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(train))
    choose("data.held_out_share", share if needs_evidence and not len(splits["val"]) else 0.0)

    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    optimizer = choose("optimizer.name", "sgd" if has_batch_norm else "adamw")
    facts = RunFacts(pretrained, has_probe, int(train.label.max()) + 1, batch_size, optimizer, tunes_top)
    general = {"warmup_epochs": max(0, min(epochs - 1, max(1, epochs // 5))), **_learning_rates(facts)}
    general["smoothing"] = 0.0
    for key, value in (general | method_class(recipe.method).default_settings(facts)).items():
        choose(key, value)
    return choose.derived


def _model_name(choose: _Choices, recipe: Recipe, from_probe: bool, ranks: Ranks) -> str:
    """`auto` trains the top of the audit's backbone. A file of weights or small images mean a ResNet."""
    backbone = recipe.audit.model or BACKBONE
    if recipe.audit_only:
        return choose("model.name", backbone)
    is_small = (recipe.data.image_size or math.inf) < (recipe.audit.image_size or _BACKBONE_SIZE)
    is_open = recipe.model.name is None and not (recipe.model.weights or recipe.data.start_size or is_small)
    if from_probe and is_open and has_trunk(unbuilt(backbone)):
        if recipe.audit.weights:
            choose("model.weights", recipe.audit.weights)
        choose("audit.model", backbone)
        return choose("model.name", backbone)
    return choose("model.name", "resnet50.tv_in1k" if ranks.on_gpu else "resnet18.tv_in1k")


def _audit_backbone(choose: _Choices, recipe: Recipe, name: str, size: int) -> None:
    # Whoever gives a file of weights may have no way to download others.
    is_own = recipe.audit_only or (recipe.model.weights and not recipe.audit.weights)
    backbone = choose("audit.model", name if is_own else BACKBONE)
    seen = choose(
        "audit.image_size", size if backbone == name else _nearest_size(unbuilt(backbone), _BACKBONE_SIZE)
    )
    if (backbone, seen) != (name, size):
        check_image_sizes(backbone, [seen], "audit.image_size")


def _frozen_part(choose: _Choices, recipe: Recipe, model: Any, may_tune_top: bool, ranks: Ranks) -> bool:
    """Says whether the model has a frozen trunk."""
    tuned = _TUNED_ON_A_GPU if ranks.on_gpu else _TUNED_ON_A_CPU
    frozen = choose("model.frozen_stages", max(2, 1 + len(model.blocks) - tuned) if may_tune_top else 0)
    has_frozen_trunk = trunk_depth(model, frozen) > 0
    can_cache = has_frozen_trunk and not needs_pixels(recipe)
    if choose("model.cache_trunk", can_cache and may_tune_top and not ranks.on_gpu) and not can_cache:
        raise WinnowError(
            "model.cache_trunk needs a vision transformer with frozen blocks (model.frozen_stages), and "
            "the method auto or ce with one plain view of each image."
        )
    return has_frozen_trunk


def _learning_rates(facts: RunFacts) -> dict[str, float]:
    scale = facts.batch_size / _REFERENCE_BATCH
    if facts.optimizer == "sgd":
        lr = (0.002 if facts.pretrained else 0.05) * min(scale, 32)
    else:
        lr = (2e-5 if facts.pretrained else 5e-4) * math.sqrt(scale)
    # Each class's weights learn from its share of a batch. With few classes, a fast head only jitters.
    head_factor = float(np.clip(facts.class_count / 8, 1, 10)) if facts.pretrained else 1.0
    return {"optimizer.lr": lr, "optimizer.head_lr_factor": head_factor, "optimizer.layer_decay": 1.0}


def _epochs(samples: int, tunes_top: bool) -> int:
    if tunes_top:
        return int(np.clip(round(600_000 / samples), 3, 12))
    return 12 if samples < 200_000 else 8


def unbuilt(name: str) -> Any:
    with torch.device("meta"):
        return timm.create_model(name)


def _training_size(train: Samples, ranks: Ranks, has_teacher: bool) -> int:
    """Pretrained filters need small images enlarged. A student needs more to follow what its teacher saw."""
    short_side = float(np.median(np.minimum(train.width, train.height)))
    factor, largest_on_a_cpu = (3, 160) if has_teacher else (2, 128)
    return int(np.clip(factor * short_side, 64, 224 if ranks.on_gpu else largest_on_a_cpu))


def _nearest_size(model: Any, wanted: int) -> int:
    wanted = max(wanted, getattr(model, "pretrained_cfg", {}).get("min_input_size", (0,))[-1])
    stride = to_2tuple(getattr(getattr(model, "patch_embed", None), "patch_size", 32))[0]
    return max(1, round(wanted / stride)) * stride
