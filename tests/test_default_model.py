"""The default: the top of the audit's transformer, trained on kept tokens, never worse than its probe."""

import json
import logging
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits

import winnow
from tests.tiny import TINY, weights, with_weights, write_shapes
from winnow.data_pipelines.index import Dataset, Samples
from winnow.trainer.commands.export.model import write_timm
from winnow.trainer.config import OptimizerSettings
from winnow.trainer.models import token_cache
from winnow.trainer.models.network import Network
from winnow.trainer.models.optimizer import build_optimizer
from winnow.trainer.models.trunk import embedded
from winnow.trainer.recipes import derived
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.stopping import Stopped
from winnow.trainer.training import backbone_trial, feature_pass
from winnow.trainer.training.forecast import in_words
from winnow.trainer.training.held_out import held_out_rows, is_clearly_better
from winnow.trainer.training.loop import Trainer


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    file = with_weights("test_vit", tmp_path_factory.mktemp("weights"))["model.weights"]
    backbone = {"audit.model": "test_vit", "audit.weights": file, "audit.image_size": 32}
    return backbone | {"epochs": 2, "batch_size": 16, "data.workers": 1, "metrics.port": None}


@pytest.fixture(scope="module")
def finished(shapes, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("default") / "run"
    winnow.train(shapes, folder, settings=settings)
    return RunFolder(folder)


def same_weights(first, second):
    return all(torch.equal(tensor, weights(second)[name]) for name, tensor in weights(first).items())


@pytest.mark.parametrize("options", [{}, {"qkv_bias": False, "reg_tokens": 2, "init_values": 0.5}])
@pytest.mark.parametrize("frozen_stages", [2, 3])
def test_tokens_give_the_features_and_gradients_of_their_images(options, frozen_stages):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=5, img_size=32, depth=3, **options)
    for parameter in model.blocks.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    network, images = Network(model, frozen_stages), 255 * torch.rand(3, 3, 32, 32)
    tokens = model.blocks[: network.trunk_depth](embedded(model, network.normalised(images)))
    assert not tokens.requires_grad
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    whole, top = (
        [logits := network(inputs)[1], *torch.autograd.grad(logits.square().sum(), trained)]
        for inputs in (images, tokens)
    )
    torch.testing.assert_close(top, whole, atol=1e-4, rtol=1e-3)


def test_each_block_learns_at_a_share_of_the_next_ones_rate():
    network = Network(timm.create_model("test_vit", depth=3))
    settings = OptimizerSettings(name="adamw", head_lr_factor=3.0, layer_decay=0.5)
    groups = build_optimizer(network, settings).param_groups
    factors = {parameter: group["lr_factor"] for group in groups for parameter in group["params"]}
    model = network.model
    layers = [model.patch_embed.proj, *(block.norm1 for block in model.blocks), model.norm, model.head]
    assert [factors[layer.weight] for layer in layers] == [0.125, 0.25, 0.5, 1, 1, 3]


def test_only_the_last_block_and_the_head_are_trained(finished, settings):
    published = safetensors.torch.load_file(settings["audit.weights"])
    changed = {name for name, tensor in weights(finished.path).items() if not tensor.equal(published[name])}
    changed.remove("pos_embed")  # fitted to the image size
    assert {name.removeprefix("blocks.").partition(".")[0] for name in changed} == {"5", "norm", "head"}
    summary = finished.read_summary()
    assert summary.test_accuracy == 1 and summary.delivered_epoch == 2 and summary.held_out.images == 10


def test_the_trunk_sees_each_image_once_and_the_run_says_how_long_it_will_take(
    shapes, settings, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(token_cache, "embedded", None)  # the audit's pass must have supplied every token
    with caplog.at_level(logging.INFO, "winnow"):
        winnow.train(shapes, tmp_path, settings=settings | {"epochs": 1})
    assert caplog.text.index("This will take less than a minute") < caplog.text.index("Reading 122 images")
    assert [in_words(seconds) for seconds in (60, 600, 9000)] == [
        "about a minute",
        "about 10 minutes",
        "about 2.5 hours",
    ]


def test_tokens_that_do_not_fit_are_computed_again_alike(shapes, settings, finished, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=50_000)
    monkeypatch.setattr(token_cache.shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr(feature_pass, "shares_trunk", lambda job: False)
    winnow.train(shapes, tmp_path, settings=settings)
    torch.testing.assert_close(weights(tmp_path), weights(finished.path), atol=2e-3, rtol=0)


def test_a_resumed_run_equals_an_unbroken_one_without_the_first_weights(
    shapes, settings, finished, tmp_path, monkeypatch
):
    def stop(trainer, steps):
        if trainer.progress.total_steps == 8:
            raise Stopped("stopped")

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Trainer, "_stop_if_needed", stop)
        winnow.train(shapes, tmp_path, settings=settings)
    sizes = {file.name[:5]: file.stat().st_size for file in tmp_path.glob("checkpoints/*.safetensors")}
    assert sizes.keys() == {"const", "epoch"}
    assert not any(".blocks.0." in name for name in safetensors.torch.load_file(max(tmp_path.glob("*/e*rs"))))
    summary = winnow.train(shapes, tmp_path, settings=settings | {"audit.weights": "gone.safetensors"})
    assert same_weights(tmp_path, finished.path) and summary.held_out == finished.read_summary().held_out


def test_two_ranks_share_their_tokens_and_reach_the_weights_of_one(jobs, shapes, settings, tmp_path):
    own = (
        dict.fromkeys([*TINY, "data.held_out_share"])
        | settings
        | {"noise.kind": "none", "noise.rate": 0, "model.pretrained": True}
    )
    own |= {"model.weights": None, "optimizer.name": "sgd", "runtime.precision": "fp32"}
    jobs.start(without_the_trunk, ranks=2, settings=own).expect(0)
    winnow.train(shapes, tmp_path / "alone", settings=own)
    torch.testing.assert_close(weights(jobs.out), weights(tmp_path / "alone"), atol=2e-3, rtol=0.01)


def without_the_trunk():
    token_cache.embedded = None


def test_damaged_frozen_weights_are_not_resumed_from(shapes, settings, finished, tmp_path):
    run = RunFolder(shutil.copytree(finished.path, tmp_path / "run"))
    run.summary.unlink()
    (run.checkpoints / "constants.safetensors").write_bytes(b"cut short")
    with pytest.raises(winnow.WinnowError, match=r"Every checkpoint .* is damaged"):
        winnow.train(shapes, run.path, settings=settings)


def test_no_epochs_deliver_the_probe_as_a_model(shapes, shapes_folder, settings, tmp_path):
    summary = winnow.train(shapes, tmp_path / "run", settings=settings | {"epochs": 0})
    assert summary.delivered_epoch == 0 and summary.test_accuracy == summary.probe_accuracy == 1
    assert winnow.evaluate(tmp_path / "run", shapes_folder / "test", tmp_path / "measures").accuracy == 1
    (tmp_path / "run" / "summary.json").unlink()
    assert winnow.train(shapes, tmp_path / "run", settings=settings | {"epochs": 0}).test_accuracy == 1
    assert RunFolder(tmp_path / "run").read_config()["model"]["weights"] == settings["audit.weights"]
    with pytest.raises(winnow.WinnowError, match="epochs=0 delivers the probe"):
        winnow.train(shapes, tmp_path / "plain", method="ce", settings=settings | {"epochs": 0})


@pytest.mark.parametrize("evidence", [{}, {"data.val_share": 0.2}])
def test_training_that_spoils_the_probe_is_not_delivered(shapes, settings, tmp_path, evidence, monkeypatch):
    def spoil(trainer, drawn, finish=Trainer._finish_epoch):
        trainer.method.network.classifier.weight.data.neg_()
        finish(trainer, drawn)

    monkeypatch.setattr(Trainer, "_finish_epoch", spoil)
    summary = winnow.train(shapes, tmp_path, settings=settings | evidence | {"epochs": 1})
    assert RunFolder(tmp_path).read_metrics()[-1].test_accuracy < 0.5
    assert summary.delivered_epoch == 0 and summary.test_accuracy == 1
    assert weights(tmp_path)["blocks.5.norm1.weight"].eq(1).all()


def test_without_a_test_split_held_out_images_bracket_the_accuracy(settings, tmp_path, caplog):
    source = write_shapes(tmp_path / "source", train=300, test=0)
    noise = {"noise.kind": "symmetric", "noise.rate": 0.3, "epochs": 1}
    with caplog.at_level(logging.INFO, "winnow"):
        held = winnow.train(source, tmp_path / "run", settings=settings | noise).held_out
    assert held.images == 30 and held.interval[0] < 0.7 < held.interval[1] and held.accuracy_by_audit > 0.9
    assert "Accuracy on 30 held-out training images" in caplog.text
    totals = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())
    assert totals["images_per_second"] * totals["seconds"] == pytest.approx(270)


def test_predict_gives_the_probabilities_of_plain_timm_on_the_export(settings, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(8):  # fine detail, which packing's smaller JPEG would lose
        (folder := tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(272, 272, 3), dtype=np.uint8)).save(folder / f"{number}.jpg")
    own = {"audit.image_size": 128, "epochs": 0, "runtime.precision": "fp32"}
    winnow.train(tmp_path / "photos", tmp_path / "run", settings=settings | own)
    write_timm(RunFolder(tmp_path / "run"), tmp_path / "timm")
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for key, label, probability in winnow.predict(tmp_path / "run", tmp_path / "photos"):
        chances = model(transform(Image.open(tmp_path / "photos" / key))[None]).softmax(dim=1)[0]
        assert chances[int(label)].item() == pytest.approx(probability, abs=0.03)


def samples_of(labels):
    rng, columns = np.random.default_rng(0), dict.fromkeys(Samples.__annotations__, np.zeros(len(labels)))
    digests = rng.integers(2**64, size=len(labels), dtype=np.uint64)
    return Samples(**columns | {"label": np.array(labels), "digest": digests})


def test_held_out_groups_are_whole_and_spare_small_classes():
    train = samples_of([0] * 400 + [1] * 400 + [2] * 9 + [3] * 40)
    groups = np.concatenate([np.arange(809) // 4, np.full(40, 999)])  # one group is the whole of a class
    held = held_out_rows(train, groups, 0.1)
    assert 83 <= held.sum() <= 87 and not held[800:].any()
    assert not np.isin(groups[held], groups[~held]).any()


@pytest.mark.parametrize(("groups", "expected"), [(2, 0), (4, 0), (5, 600), (10, 300), (30, 300)])
def test_large_groups_do_not_take_the_training_set_with_them(groups, expected):
    assert held_out_rows(samples_of(np.arange(3000) % 7), np.arange(3000) % groups, 0.1).sum() == expected


@pytest.mark.parametrize(("share", "images"), [(0.0, None), (0.1, 10)])
def test_nothing_that_an_earlier_run_learnt_is_held_out(shapes_folder, settings, tmp_path, share, images):
    small = winnow.pack(shapes_folder, tmp_path / "small", short_side=24).folder  # under the derived size
    own = {key: value for key, value in settings.items() if key != "audit.image_size"} | {"epochs": 1}
    winnow.train(small, tmp_path / "first", settings=own | {"data.held_out_share": share})
    summary = winnow.train(out=tmp_path / "second", start_from=tmp_path / "first", settings=own)
    assert (summary.held_out and summary.held_out.images) == images and summary.delivered_epoch == 1


def test_what_is_left_unlearnt_is_held_out_only_if_it_has_the_usual_mix_of_classes():
    train, alone = samples_of(np.arange(3000) % 4), np.arange(3000)
    usual = held_out_rows(train, alone, 0.1)
    assert not held_out_rows(train, alone, 0.1, learnt=train.label < 3).any()
    assert not held_out_rows(train, alone, 0.1, learnt=train.label == 0).any()
    assert np.array_equal(held_out_rows(train, alone, 0.1, learnt=(train.label < 3) & ~usual), usual)
    assert np.array_equal(held_out_rows(train, alone, 0.1, learnt=alone < 1000), usual & (alone >= 1000))


def test_more_images_and_other_labels_hold_out_nearly_the_same():
    train, alone = samples_of(np.arange(3000) % 3), np.arange(3000)
    first = held_out_rows(train[:2000], alone[:2000], 0.1)
    later = held_out_rows(samples_of(np.arange(3000) % 5), alone, 0.1)[:2000]
    assert (first & later).sum() > 0.9 * first.sum()


@pytest.mark.parametrize(
    ("wins", "losses", "expected"), [(0, 0, False), (3, 0, False), (4, 0, True), (12, 9, False)]
)
def test_a_lead_that_chance_explains_is_no_lead(wins, losses, expected):
    first = np.array([True] * wins + [False] * losses + [True] * 50)
    assert is_clearly_better(first, np.where(np.arange(len(first)) < wins + losses, ~first, True)) is expected


@pytest.mark.parametrize(("knows", "chosen"), [(False, "pixels"), (True, "test_vit")])
def test_pixels_judge_small_images_that_the_backbone_cannot(tmp_path, monkeypatch, knows, chosen):
    digits = load_digits()
    for number in range(150):
        (folder := tmp_path / "digits" / str(digits.target[number])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[number] * 15).astype(np.uint8)).save(folder / f"{number}.png")
    data = winnow.pack(tmp_path / "digits", tmp_path / "packed").folder
    labels = Dataset(data).samples().label

    def features(job, samples, read=feature_pass.image_features):
        found = read(job, samples)
        found.features[:] = np.random.default_rng(0).normal(size=found.features.shape)
        found.features[np.arange(len(samples)), labels[samples.id]] += 20 * knows
        return found

    monkeypatch.setattr(backbone_trial, "image_features", features)
    for module in (derived, backbone_trial):
        monkeypatch.setattr(module, "BACKBONE", "test_vit")
    settings = {"model.pretrained": False, "audit.image_size": 32, "metrics.port": None}
    summary = winnow.audit(data, tmp_path / "run", settings=settings)
    assert RunFolder(tmp_path / "run").read_config()["audit"]["model"] == chosen
    assert knows or (summary.can_judge and summary.verdicts["clean"] > 145)
