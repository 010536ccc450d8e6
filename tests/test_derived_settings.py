"""The rules of docs/training.md, and the learning-rate schedule, against values worked by hand."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch

import winnow
from tests.tiny import ONE_RANK, TINY
from winnow.data_pipelines.index import Samples
from winnow.trainer.config import OptimizerSettings
from winnow.trainer.models.optimizer import learning_rate
from winnow.trainer.recipes.derived import BACKBONE, derive_settings
from winnow.trainer.recipes.loading import load_recipe

EIGHT_GPUS = replace(ONE_RANK, world_size=8, device=torch.device("cuda", 0))
RESNET = {"model.name": "resnet18.tv_in1k"}


def derived(settings, count=2640, classes=81, side=256, ranks=ONE_RANK, val=0, test=1):
    columns = {column.name: np.full(count, side) for column in fields(Samples)}
    train = Samples(**columns | {"label": np.arange(count) % classes})
    return derive_settings(
        load_recipe(settings=settings), {"train": train, "val": train[:val], "test": train[:test]}, ranks
    )


@pytest.mark.parametrize(
    ("settings", "data", "expected"),
    [
        ({}, {}, {"model.name": BACKBONE, "audit.model": BACKBONE, "data.image_size": 168, "epochs": 12}),
        ({}, {}, {"model.frozen_stages": 12, "model.cache_trunk": True, "data.crop_share": 1.0}),
        ({}, {}, {"batch_size": 64, "warmup_epochs": 0, "optimizer.name": "adamw", "optimizer.lr": 0.001}),
        ({}, {"count": 10**6, "ranks": EIGHT_GPUS}, {"model.frozen_stages": 9, "model.cache_trunk": False}),
        ({}, {"count": 10**6}, {"epochs": 3, "data.held_out_share": 0.002}),
        ({}, {}, {"data.held_out_share": 0.1}),
        ({}, {"val": 5, "test": 0}, {"data.held_out_share": 0}),
        ({"epochs": 0}, {}, {"data.held_out_share": 0}),
        ({"method": "ce"}, {}, {"data.held_out_share": 0, "model.name": "resnet18.tv_in1k"}),
        ({"method": "ce"}, {"test": 0}, {"data.held_out_share": 0.1}),
        ({"data.image_size": 64}, {}, {"model.name": "resnet18.tv_in1k", "audit.image_size": 168}),
        ({"mixup.alpha": 0.2}, {}, {"model.cache_trunk": False}),
        (
            {"audit.weights": "vit.safetensors"},
            {},
            {"model.name": BACKBONE, "model.weights": "vit.safetensors"},
        ),
        (
            {"model.weights": "net.safetensors"},
            {},
            {"model.name": "resnet18.tv_in1k", "model.frozen_stages": 0},
        ),
        (RESNET, {"side": 32}, {"data.image_size": 96}),
        (RESNET, {}, {"data.image_size": 160, "audit.model": BACKBONE, "data.crop_share": 0.875}),
        (RESNET, {}, {"smoothing": 0.2, "optimizer.lr": 0.016, "optimizer.head_lr_factor": 3}),
        ({"method": "ce"}, {}, {"warmup_epochs": 2, "optimizer.lr": 0.002, "optimizer.head_lr_factor": 10}),
        (
            {"method": "ce"},
            {"count": 100, "classes": 4, "side": 20},
            {"batch_size": 16, "data.image_size": 64},
        ),
        ({"model.pretrained": False}, {}, {"epochs": 48, "warmup_epochs": 9, "optimizer.lr": 0.05}),
        (
            {"model.name": "vit_small_patch14_dinov2", "method": "ce"},
            {},
            {"optimizer.name": "adamw", "data.image_size": 126},
        ),
        (
            {"method": "ce"},
            {"count": 10**6, "ranks": EIGHT_GPUS},
            {"model.name": "resnet50.tv_in1k", "epochs": 8, "batch_size": 2048, "optimizer.lr": 0.064},
        ),
    ],
)
def test_settings_follow_the_data_the_hardware_and_the_method(settings, data, expected):
    assert expected.items() <= derived(settings, **data).items()


def test_a_given_setting_is_kept_and_the_others_follow_it():
    found = derived({"batch_size": 256, "method": "ce"})
    assert "batch_size" not in found and found["optimizer.lr"] == 0.008


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "cosine"}, {(0, 0): 1, (2, 0): 0.5, (3, 0): 0.5 - 0.5**1.5}),
        ({"schedule": "linear", "hold_epochs": 2.0}, {(1, 9): 1, (2, 0): 1, (3, 5): 0.25}),
        ({"schedule": "step", "milestones": [1, 3]}, {(0, 9): 1, (1, 0): 0.1, (3, 0): 0.01}),
        ({"schedule": "step", "ramp_epochs": 0.5}, {(0, 0): 0.2, (0, 3): 0.8, (0, 4): 1, (2, 0): 1}),
    ],
)
def test_the_learning_rate_by_epoch_and_step(settings, rates):
    optimizer = OptimizerSettings(**{"lr": 1.0, "ramp_epochs": 0.0} | settings)
    assert {at: learning_rate(optimizer, 4, *at, steps=10) for at in rates} == pytest.approx(rates)


def test_another_shipped_recipe_does_not_pass_for_the_runs_own(shapes, tmp_path):
    settings = TINY | {"epochs": 1}
    winnow.train(shapes, tmp_path, config="cub_snscl", settings=settings)
    with pytest.raises(winnow.WinnowError, match=r"its recipe was cub_snscl\.json, now cars_snscl\.json"):
        winnow.train(shapes, tmp_path, config="cars_snscl", settings=settings)
    assert winnow.train(shapes, tmp_path).method == "ce+snscl"
