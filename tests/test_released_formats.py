"""What commit 4c0c4f6 wrote must open, predict, export and resume. See released/write_version_1.py."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import winnow
from tests.method_runs import train_case
from tests.tiny import newest_checkpoint, weights, write_shapes
from winnow.trainer.recipes import derived, loading
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training.checkpoints import current_name
from winnow.trainer.training.loop import Trainer

ARCHIVE = Path(__file__).parent / "released/version-1.tar.xz"
# What the commands that made the stopped runs and the audit set. All else was left to defaults.
GIVEN = {
    "model.name": "one_layer_cnn",
    "model.weights": "finished/model.safetensors",
    "data.image_size": 16,
    "data.decoder": "torchvision",
    "noise.kind": "symmetric",
    "noise.rate": 0.25,
    "runtime.precision": "fp32",
    "metrics.port": None,
}
STOPPED = {"auto": None, "recipe": "fine_grained_snscl.json"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version-1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def released(unpacked, tmp_path, monkeypatch):
    """A copy, in which the paths that the files record lead to the copy."""
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("*/*.json"):
        file.write_text(file.read_text().replace("/tmp/version-1", str(tmp_path)))
    monkeypatch.chdir(tmp_path)


def rows(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def test_a_packed_data_set_opens_whole_and_is_not_packed_again():
    before = Path("packed/dataset.json").read_bytes()
    dataset = winnow.pack("photos", "packed")
    assert Path("packed/dataset.json").read_bytes() == before
    labels = [dataset.manifest.classes[label] for label in dataset.samples().label]
    assert labels == [key.split("/")[1] for key in dataset.keys.to_pylist()] and len(labels) == 104
    assert winnow.audit("packed", "new", settings=GIVEN).damaged_images == 0


def test_a_finished_run_predicts_what_it_did():
    expected = [
        (r["key"], r["label"], pytest.approx(float(r["probability"]), abs=0.02))
        for r in rows("predictions.csv")
    ]
    assert [tuple(row) for row in winnow.predict("finished", "photos/test")] == expected


def test_a_run_that_starts_from_a_finished_one_knows_what_that_learnt():
    settings = {"epochs": 1, "data.held_out_share": 0.1, "metrics.port": None}
    assert winnow.train(out="next", start_from="finished", method="ce", settings=settings).held_out is None
    assert [winnow.evaluate(run, "packed", split="all").trained_on for run in ("finished", "next")] == [
        96,
        96,
    ]


def test_a_run_and_an_audit_report_compare_and_export():
    for run in ("finished", "audit"):
        assert "data:image/jpeg" in winnow.report(run).read_text()
        winnow.export(run)
        assert len(rows(f"{run}/export/labels.csv")) == 96
    assert "finished" in winnow.report(["finished", "audit"]).read_text()
    exported = safetensors.torch.load_file("finished/export/timm/model.safetensors")
    torch.testing.assert_close(exported, weights("finished"))


def test_a_decisions_file_gives_the_labels_that_it_did():
    winnow.export("finished", labels="again.csv", decisions="decisions.json")
    again, before = (
        {row["key"]: row["label"] for row in rows(file)} for file in ("again.csv", "exported.csv")
    )
    assert again == before


def test_the_command_of_a_finished_audit_changes_nothing():
    before = pq.read_table("audit/labels.parquet")
    assert winnow.audit("packed", "audit", settings=GIVEN) == RunFolder("audit").read_summary()
    assert pq.read_table("audit/labels.parquet") == before


def test_a_finished_run_writes_its_results_again_from_its_checkpoint():
    before = weights("finished")
    Path("finished/summary.json").unlink()
    assert winnow.train(config="finished/config.json").detection.f1 > 0.9
    torch.testing.assert_close(weights("finished"), before, rtol=0, atol=0)


@pytest.fixture
def later_defaults(monkeypatch, tmp_path):
    """A release in which a default, a derived value and a shipped recipe have all changed."""
    recipes = shutil.copytree(loading.SHIPPED, tmp_path / "recipes")
    recipe = json.loads((recipes / STOPPED["recipe"]).read_text()) | {"epochs": 7, "batch_size": 8}
    recipe |= {"mixture": "paper"}  # these three settings are newer than the saved config.json
    recipe["data"] |= {"val_share": 0.1, "balance_classes": True}
    (recipes / STOPPED["recipe"]).write_text(json.dumps(recipe))
    monkeypatch.setattr(loading, "SHIPPED", recipes)
    monkeypatch.setattr(derived, "_epochs", lambda *_: 5)
    model = loading.recipe_class()
    changed = type("Recipe", (model,), {"__annotations__": {"seed": int}, "seed": 9})
    monkeypatch.setattr(loading, "recipe_class", lambda: changed)


@pytest.mark.parametrize("name", STOPPED)
def test_a_run_stopped_inside_an_epoch_resumes_with_its_saved_settings(name, later_defaults, monkeypatch):
    run = RunFolder(f"stopped-{name}")
    saved, config, restored = newest_checkpoint(run.path), run.read_config(), {}

    def train(trainer, real=Trainer.train):
        assert trainer.progress.step > 0
        assert (trainer.table.mixture, len(trainer.table)) == ("guarded", 96)
        restored.update({key: tensor.clone() for key, tensor in trainer.state().items()})
        real(trainer)

    monkeypatch.setattr(Trainer, "train", train)
    summary = winnow.train("packed", run.path, config=STOPPED[name], settings=GIVEN)

    expected = {current_name(key, 1): tensor for key, tensor in saved.items()}
    torch.testing.assert_close(restored, {key: expected[key] for key in restored}, rtol=0, atol=0)
    resumed = run.read_config()
    assert (
        resumed["optimizer"] == config["optimizer"] | {"layer_decay": 1}
        and not resumed["data"]["held_out_share"]
    )
    assert all(resumed[key] == config[key] for key in ("seed", "epochs", "batch_size"))
    assert len(run.read_metrics()) == config["epochs"] and summary.detection.auroc > 0.99
    unbroken = safetensors.torch.load_file(f"unbroken-{name}.safetensors")
    torch.testing.assert_close(weights(run.path), unbroken, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": GIVEN | {"epochs": 3}}, "epochs was 12, now 3"),
        ({"config": "cub_snscl.json"}, "method was"),
    ],
)
def test_what_the_user_sets_must_still_agree(options, message):
    with pytest.raises(winnow.WinnowError, match=message):
        winnow.train("packed", "stopped-auto", **{"settings": GIVEN} | options)


def test_every_methods_checkpoint_has_the_tensors_that_it_needs_today(monkeypatch):
    data = winnow.pack(
        "photos", "with_trusted", trusted=write_shapes(Path("trusted"), 12, 0) / "train"
    ).folder
    monkeypatch.setattr(Trainer, "train", lambda trainer: None)
    for described, names in json.loads(Path("tensor_names.json").read_text()).items():
        case, settings = json.loads(described)
        needed = train_case(data, "scratch", case, settings | {"data.held_out_share": 0.0}).state().keys()
        assert not needed - {current_name(name, 1) for name in names}, case


def test_a_new_run_starts_from_a_finished_one():
    settings = {"epochs": 1, "optimizer.lr": 1e-20, "metrics.port": None}
    winnow.train(out="further", start_from="finished", settings=settings)
    after, before = (
        {name: tensor for name, tensor in weights(run).items() if name.endswith(("weight", "bias"))}
        for run in ("further", "finished")
    )
    torch.testing.assert_close(after, before)
