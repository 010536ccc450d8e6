"""The shipped recipes, and the small networks that they name."""

import functools
import pickle

import pytest
import timm
import torch

from tests import miniatures
from tests.method_runs import train_case
from winnow.data_pipelines.packing.pack import pack
from winnow.trainer.config import ModelSettings
from winnow.trainer.models.network import build_network
from winnow.trainer.recipes.loading import SHIPPED, flatten, load_recipe

ALL = sorted(path.stem for path in SHIPPED.glob("*.json"))
COMPLETE = [name for name in ALL if load_recipe(name).out]
CIFAR100_PAIRS = load_recipe("cifar100_asymmetric_snscl").noise.pairs


def cifar100(folder):
    names = pickle.dumps({"fine_label_names": sorted(CIFAR100_PAIRS)})
    miniatures.write(miniatures.cifar100(folder) / "cifar-100-python/meta", names)
    return folder


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    builders = {"cifar100": cifar100, "fine_grained": miniatures.class_folders, "web": miniatures.webfg}

    @functools.cache
    def packed(name):
        folder = tmp_path_factory.mktemp(name)
        build = builders.get(name) or getattr(miniatures, name)
        return pack(build(folder / "source"), folder / "packed").folder

    return lambda recipe: packed(recipe.data.path.removeprefix("data/").partition("-")[0])


@pytest.mark.parametrize("name", COMPLETE)
def test_a_recipe_takes_a_step_on_a_miniature_of_its_data(name, miniature, tmp_path):
    recipe = load_recipe(name)
    assert recipe.out == f"runs/{name}"
    assert recipe.data.layout
    replaced = {
        "out",
        "data.path",
        "model.name",
        "model.pretrained",
        "data.image_size",
        "data.decoder",
        "metrics.port",
    }
    settings = {key: value for key, value in flatten(recipe).items() if key not in replaced}
    settings |= {"epochs": 1, "warmup_epochs": 0, "snscl.hidden_size": 16}
    trainer = train_case(miniature(recipe), tmp_path, recipe.method, settings)
    (epoch,) = trainer.progress.history
    assert not epoch.skipped_steps
    assert len(epoch.losses) > 1
    assert trainer.table.seen.all()
    assert trainer.table.mixture == (
        "guarded"
        if name in ("fine_grained_snscl", "food101n_snscl", "clothing1m_auto", "food101n_auto")
        else "paper"
    )


@pytest.mark.parametrize("name", sorted({*ALL} - {*COMPLETE}))
def test_a_recipe_that_cannot_run_alone_is_part_of_one_that_can(name):
    assert any(f'"{name}.json"' in (SHIPPED / f"{other}.json").read_text() for other in ALL)


def test_the_published_settings():
    food, clothing = load_recipe("food101n_pnp"), load_recipe("clothing1m_dividemix_snscl")
    assert (food.method, food.batch_size, food.epochs, food.optimizer.lr) == ("pnp-soft", 96, 50, 0.01)
    assert (food.pnp.smoothing, food.pnp.entropy_weight, food.pnp.consistency_weight) == (0.5, 0.75, 0.2)
    assert (clothing.method, clothing.batch_size, clothing.optimizer.lr) == ("dividemix+snscl", 32, 0.002)
    assert load_recipe("cifar80n_pnp").noise.held_out_classes == 20
    assert clothing.data.balance_classes
    cifar = load_recipe("cifar10_snscl")
    assert (cifar.batch_size, cifar.data.val_share, cifar.jocor.agreement) == (32, 0.1, 0.9)


@pytest.mark.parametrize("name", ["clothing1m_snscl", "food101n_snscl", "clothing1m_auto", "food101n_auto"])
def test_a_large_recipe_keeps_eight_gpus_busy(name):
    recipe = load_recipe(name)
    assert recipe.batch_size // 8 >= 128
    assert recipe.optimizer.lr / recipe.batch_size == pytest.approx(0.01 / 256)


def test_cifar100s_confusions_are_twenty_rings_of_five():
    assert sorted(CIFAR100_PAIRS.values()) == sorted(CIFAR100_PAIRS)
    assert len(CIFAR100_PAIRS) == 100
    for start in CIFAR100_PAIRS:
        ring = [start]
        while CIFAR100_PAIRS[ring[-1]] != start:
            ring.append(CIFAR100_PAIRS[ring[-1]])
        assert len(ring) == 5


@pytest.mark.parametrize(("name", "weights"), [("preact_resnet18", 11_172_170), ("seven_layer_cnn", 652_722)])
def test_a_small_network_is_a_timm_model(name, weights):
    network = build_network(ModelSettings(name=name, pretrained=False, frozen_stages=1), 10, 32).eval()
    images = 255 * torch.rand(2, 3, 32, 32)
    features, logits = network(images)
    assert features.shape == (2, 512)
    assert sum(parameter.numel() for parameter in network.parameters()) == weights
    assert {parameter.requires_grad for parameter in network.parameters()} == {True, False}

    restored = timm.create_model(name, num_classes=10).eval()
    restored.load_state_dict(network.model.state_dict())
    torch.testing.assert_close(restored((images - network.mean) / network.std), logits)
