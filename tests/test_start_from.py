"""`--from`: a new run that starts from an earlier one."""

import re
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import winnow
from tests.tiny import TINY, flags, weights, with_weights
from winnow import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.trainer.cli import main
from winnow.trainer.models.earlier_model import EarlierModel
from winnow.trainer.models.network import Network, create_model
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.learnt import StoredImages, was_learnt
from winnow.trainer.training import feature_pass
from winnow.trainer.training.loop import Trainer

QUICK = {"epochs": 1, "data.workers": 1, "metrics.port": None}
STILL = QUICK | {"optimizer.lr": 1e-20}  # delivers the parameters that it starts with


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    monkeypatch.setattr("winnow.trainer.commands.train._write_report", lambda *_: None)


@pytest.fixture(scope="module")
def first(shapes_folder, tmp_path_factory):
    """A finished run of the default method, which packed its own data."""
    folder = tmp_path_factory.mktemp("first")
    source = shutil.copytree(shapes_folder, folder / "photos")
    settings = TINY | with_weights("test_vit", folder) | {"epochs": 2, "seed": 3, "data.flip": False}
    winnow.train(source, folder / "run", settings=settings)
    return folder / "run"


def test_it_goes_on_with_the_model_the_data_and_the_features(first, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_pass, "_extract", lambda *_: pytest.fail("The images were read again."))
    assert main(["train", f"--from={first}", f"--out={tmp_path}", *flags(STILL)]) == 0
    torch.testing.assert_close(weights(tmp_path), weights(first))
    columns = ["key", "given_label", "clean_probability"]
    assert pq.read_table(tmp_path / "labels.parquet", columns=columns).equals(
        pq.read_table(first / "labels.parquet", columns=columns)
    )
    assert RunFolder(tmp_path).read_config()["data"]["flip"] is False


def test_corrected_labels_are_judged_by_the_published_backbone(first, tmp_path):
    earlier = shutil.copytree(first, tmp_path / "earlier", ignore=shutil.ignore_patterns("features"))
    (tmp_path / "labels.csv").write_text("key,label\ntrain/blue/0.jpg,red\n")
    run = tmp_path / "run"
    winnow.train(out=run, start_from=earlier, labels=tmp_path / "labels.csv", settings=QUICK)
    assert sorted(part.name for part in run.glob("features/*")) == sorted(
        part.name for part in first.glob("features/*")
    )
    rows = pq.read_table(run / "labels.parquet").to_pylist()
    assert [row["key"] for row in rows if row["given_label"] not in row["key"]] == ["train/blue/0.jpg"]


@pytest.fixture
def other_classes(shapes_folder, tmp_path):
    """With zinc in place of blue, so that every class has another row."""
    source = shutil.copytree(shapes_folder / "train", tmp_path / "photos")
    (source / "blue").rename(source / "zinc")
    return source


def test_head_rows_follow_their_classes_and_the_image_size_may_change(first, other_classes, tmp_path):
    settings = STILL | {"data.image_size": 48}
    winnow.train(other_classes, tmp_path / "run", start_from=first, method="ce", settings=settings)
    before, after = weights(first), weights(tmp_path / "run")
    assert RunFolder(tmp_path / "run").read_info().classes == ["green", "red", "yellow", "zinc"]
    assert after.pop("pos_embed").shape != before.pop("pos_embed").shape
    for name in ("head.weight", "head.bias"):
        torch.testing.assert_close(after.pop(name)[:3], before.pop(name)[1:])
    torch.testing.assert_close(after, before)


def test_a_new_class_is_fitted_before_training_and_images_already_learnt_are_named(
    first, other_classes, tmp_path, caplog
):
    settings = STILL | {"data.val_share": 0.2}
    summary = winnow.train(other_classes, tmp_path / "run", start_from=first, settings=settings)
    assert summary.val_accuracy == 1
    assert re.search(r"was trained on 1[5-9] of this run's val images", caplog.text)  # it held a tenth out


def learnt_keys(run):
    return pq.read_table(run / "learnt.parquet")["key"].to_pylist()


@pytest.mark.parametrize("part", ["", "train"])
def test_images_are_known_again_however_they_are_packed(first, shapes_folder, tmp_path, part, caplog):
    shrunk = winnow.pack(shapes_folder / part, tmp_path / "shrunk", short_side=34).folder
    settings = QUICK | {"epochs": 0, "data.val_share": 0.2}
    winnow.train(shrunk, tmp_path / "run", start_from=first, settings=settings)
    assert ("of this run's val images" in caplog.text) == (not part)
    images = StoredImages.of(Dataset(shrunk), Dataset(shrunk).samples("train"))
    learnt = images.keys.filter(was_learnt(RunFolder(first), images, cautious=True)).to_pylist()
    assert sorted(key.removeprefix("train/") for key in learnt) == sorted(
        key.removeprefix("train/") for key in learnt_keys(first)
    )


def test_a_run_remembers_what_its_ancestors_learnt(first, shapes_folder, tmp_path, caplog):
    second, third, quick = tmp_path / "second", tmp_path / "third", QUICK | {"epochs": 0}
    earlier = shutil.copytree(first, tmp_path / "earlier")
    winnow.train(shapes_folder / "test", second, start_from=earlier, settings=quick)
    shutil.rmtree(earlier)
    shutil.rmtree(second / "dataset")
    swapped = winnow.pack(shapes_folder / "test", tmp_path / "swapped", test=shapes_folder / "train").folder
    winnow.train(swapped, third, start_from=second, settings=quick)
    assert len(learnt_keys(first)) == 90 and "was trained on 90 of this run's test images" in caplog.text
    assert sorted(learnt_keys(third)) == sorted(learnt_keys(second))


def test_nothing_is_held_out_after_a_run_whose_images_are_unknown(first, shapes_folder, tmp_path):
    earlier = shutil.copytree(first, tmp_path / "earlier")
    (earlier / "learnt.parquet").write_text("damaged")
    for run in (tmp_path / "second", tmp_path / "third"):
        assert not winnow.train(
            shapes_folder, run, start_from=earlier, settings=QUICK | {"epochs": 0}
        ).held_out
        earlier = run


def test_a_second_network_starts_with_another_head(first):
    earlier = EarlierModel(RunFolder(first), ["red", "blue"])
    heads = [
        earlier.start(Network(create_model("test_vit", 2, 32)), has_backbone=False).classifier.weight
        for _ in range(2)
    ]
    assert torch.equal(heads[0], weights(first)["head.weight"][[2, 0]])
    assert not torch.equal(*heads)


def test_it_resumes_when_the_earlier_run_and_its_source_have_gone(first, tmp_path, monkeypatch):
    earlier = shutil.copytree(first, tmp_path / "earlier")
    config = earlier / "config.json"
    config.write_text(config.read_text().replace(str(first.parent / "photos"), str(tmp_path / "gone")))
    options = {"start_from": earlier, "settings": QUICK | {"epochs": 2}}
    winnow.train(out=tmp_path / "unbroken", **options)
    train_epoch = Trainer._train_epoch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Trainer, "_train_epoch", lambda self: 1 / 0 if self.progress.epoch else train_epoch(self)
        )
        winnow.train(out=tmp_path / "run", **options)
    with pytest.raises(WinnowError, match=r"model\.start_from was"):
        winnow.train(out=tmp_path / "run", **options | {"start_from": first})
    shutil.rmtree(earlier)
    assert main(["train", f"--from={earlier}", f"--out={tmp_path / 'run'}", "--check"]) == 0
    winnow.train(out=tmp_path / "run", **options)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_module_of_ones_own_may_gain_a_class(shapes, shapes_folder, other_classes, tmp_path):
    def module(classes):
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes))

    before, after = module(4), module(5)
    shutil.copytree(shapes_folder / "test" / "blue", other_classes / "blue")
    winnow.train(shapes, tmp_path / "a", model=before, method="ce", settings=QUICK | {"data.image_size": 16})
    winnow.train(
        other_classes, tmp_path / "b", model=after, method="ce", start_from=tmp_path / "a", settings=STILL
    )
    torch.testing.assert_close(after[0].weight, before[0].weight)
    torch.testing.assert_close(after[3].weight[:4], before[3].weight)


def test_what_cannot_be_started_from_is_refused(first, colour_run, tmp_path):
    def refused(message, earlier, out=tmp_path / "run", **settings):
        with pytest.raises(WinnowError, match=message):
            winnow.train(out=out, start_from=earlier, settings=settings)
        assert not (tmp_path / "run" / "run.json").exists()

    refused("is not a run folder", tmp_path / "nothing")
    refused("--from and --out are both", first, out=first / ".." / "run")
    refused("do not fit resnet18", first, **{"model.name": "resnet18"})
    refused("An audit trains no model", first, audit_only=True)
    refused(r"model\.start_from was null", first, out=colour_run)
    broken = RunFolder(shutil.copytree(first, tmp_path / "broken"))
    summary = broken.read_summary()
    broken.summary.write_text(summary.model_copy(update={"method": "audit"}).model_dump_json())
    refused("is an audit", broken.path)
    broken.summary.unlink()
    refused("has not finished", broken.path)


def test_a_cluster_job_needs_no_data_of_its_own(capsys):
    assert main(["k8s", "--image=winnow", "--from=runs/a", "--out=runs/b"]) == 0
    assert "--set=model.start_from=runs/a" in capsys.readouterr().out
