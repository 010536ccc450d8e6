"""Settings derived from the data and the hardware, for those that a recipe leaves open."""

import math
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import to_2tuple
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from winnow.data_pipelines.index import Samples
from winnow.trainer.config import Recipe
from winnow.trainer.methods import method_class
from winnow.trainer.methods.base import RunFacts
from winnow.trainer.models.network import check_image_sizes
from winnow.trainer.recipes.loading import flatten
from winnow.trainer.runtime.ranks import Ranks

_AUDIT_BACKBONE = "vit_base_patch14_reg4_dinov2.lvd142m"
_AUDIT_SIZE = 168
_REFERENCE_BATCH = 64
_STEPS_AN_EPOCH = 40  # fewer would leave a small set too few updates


def derive_settings(
    recipe: Recipe, train: Samples, ranks: Ranks, own_model: nn.Module | None = None
) -> dict[str, Any]:
    given = flatten(recipe)
    derived: dict[str, Any] = {}

    def choose(key: str, value: Any) -> Any:
        if given[key] is not None:
            return given[key]
        derived[key] = value
        return value

    pretrained = recipe.model.has_weights
    to_train = "resnet50.tv_in1k" if ranks.on_gpu else "resnet18.tv_in1k"
    if recipe.audit_only:
        name = choose("model.name", recipe.audit.model or _AUDIT_BACKBONE)
        wanted = recipe.audit.image_size or _AUDIT_SIZE
    else:
        name, wanted = choose("model.name", to_train), _training_size(train, ranks)
    model = unbuilt(name) if own_model is None else own_model
    if own_model is not None and (published := getattr(model, "pretrained_cfg", {})).get("fixed_input_size"):
        wanted = published["input_size"][-1]  # it is built already
    size = choose("data.image_size", _nearest_size(model, wanted))
    sizes = [recipe.data.start_size, size] if recipe.data.start_size else [size]
    if own_model is None:
        check_image_sizes(name, sizes, "data.image_size or data.start_size")

    has_probe = choose(
        "audit.probe", bool(recipe.audit_only or pretrained or recipe.audit.model or recipe.audit.weights)
    )
    if has_probe:
        # Whoever gives a file of weights may have no way to download others.
        is_own = recipe.audit_only or (recipe.model.weights and not recipe.audit.weights)
        backbone = choose("audit.model", name if is_own else _AUDIT_BACKBONE)
        seen = choose(
            "audit.image_size", size if backbone == name else _nearest_size(unbuilt(backbone), _AUDIT_SIZE)
        )
        if (backbone, seen) != (name, size):
            check_image_sizes(backbone, [seen], "audit.image_size")

    epochs = choose("epochs", _epochs(len(train)) * (1 if pretrained else 4))
    largest = (256 if ranks.on_gpu else 64) * ranks.world_size
    batch_size = choose(
        "batch_size", int(np.clip(2 ** (len(train) // _STEPS_AN_EPOCH).bit_length() // 2, 16, largest))
    )

    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    optimizer = choose("optimizer.name", "sgd" if has_batch_norm else "adamw")
    facts = RunFacts(pretrained, has_probe, int(train.label.max()) + 1, batch_size, optimizer)
    general = {"warmup_epochs": min(epochs - 1, max(1, epochs // 5)), **_learning_rates(facts)}
    for key, value in (general | method_class(recipe.method).default_settings(facts)).items():
        choose(key, value)
    return derived


def _learning_rates(facts: RunFacts) -> dict[str, float]:
    scale = facts.batch_size / _REFERENCE_BATCH
    if facts.optimizer == "sgd":
        lr = (0.002 if facts.pretrained else 0.05) * min(scale, 32)
    else:
        lr = (2e-5 if facts.pretrained else 5e-4) * math.sqrt(scale)
    # Each class's weights learn from its share of a batch. With few classes, a fast head only jitters.
    head_factor = float(np.clip(facts.class_count / 8, 1, 10)) if facts.pretrained else 1.0
    return {"optimizer.lr": lr, "optimizer.head_lr_factor": head_factor}


def _epochs(samples: int) -> int:
    return 12 if samples < 200_000 else 8


def unbuilt(name: str) -> Any:
    with torch.device("meta"):
        return timm.create_model(name)


def _training_size(train: Samples, ranks: Ranks) -> int:
    """Pretrained filters need small images enlarged, but more than twice only costs time."""
    short_side = float(np.median(np.minimum(train.width, train.height)))
    return int(np.clip(2 * short_side, 64, 224 if ranks.on_gpu else 128))


def _nearest_size(model: Any, wanted: int) -> int:
    wanted = max(wanted, getattr(model, "pretrained_cfg", {}).get("min_input_size", (0,))[-1])
    stride = to_2tuple(getattr(getattr(model, "patch_embed", None), "patch_size", 32))[0]
    return max(1, round(wanted / stride)) * stride
