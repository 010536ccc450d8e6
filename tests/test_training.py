"""The main job, through the calls and commands that users type."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests import miniatures
from tests.method_runs import train_case
from tests.processes import Before, free_ports
from tests.tiny import BIN, ROOT, SPLIT_INVARIANT, TINY, flags, newest_checkpoint, run, weights
from winnow import WinnowError, export, pack, predict, train
from winnow.trainer.cli import main
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training import job
from winnow.trainer.training.epoch_feed import image_size

NO_NOISE = {"noise.kind": "none", "noise.rate": 0}
FROM_SCRATCH = {"method": "ce+snscl", "model.weights": None}


@pytest.fixture(scope="module")
def finished(shapes_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(shapes_folder, folder, method="ce+snscl", settings=TINY | {"epochs": 8, "warmup_epochs": 2})
    return folder


def test_a_run_writes_its_outputs_and_finds_the_wrong_labels(finished, shapes_folder):
    summary = json.loads((finished / "summary.json").read_text())
    assert summary["samples"] == 100 and summary["test_accuracy"] > 0.9 and summary["detection"]["f1"] > 0.9
    assert summary["estimated_noise_rate"] == pytest.approx(0.3, abs=0.05)
    assert summary["images_per_second"] > 0 and summary["seconds"] > 0
    labels = pq.read_table(finished / "labels.parquet").to_pylist()
    keys = [str(path.relative_to(shapes_folder)) for path in shapes_folder.glob("train/*/*")]
    assert sorted(row["key"] for row in labels) == sorted(keys)
    assert np.mean([row["suggested_label"] == row["key"].split("/")[1] for row in labels]) > 0.9
    assert all(
        (row["verdict"] == "clean") == (row["suggested_label"] == row["given_label"]) for row in labels
    )
    assert len((finished / "metrics.jsonl").read_text().splitlines()) == 8


def test_the_summary_is_written_last(shapes, tmp_path, monkeypatch):
    written, replace = [], Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda partial, to: written.append(Path(to).name) or replace(partial, to)
    )
    train(shapes, tmp_path, settings=TINY | {"epochs": 1})
    assert written.index("summary.json") == len(written) - 1
    assert {"report.html", "labels.parquet", "model.safetensors"} < set(written)


def test_a_finished_run_is_left_as_it_is_and_its_config_repeats_it(finished, tmp_path):
    before = (finished / "summary.json").read_bytes()
    train(config=finished / "config.json")
    assert (finished / "summary.json").read_bytes() == before
    train(config=finished / "config.json", out=tmp_path)
    assert all(torch.equal(tensor, weights(finished)[name]) for name, tensor in weights(tmp_path).items())


def test_predict_agrees_with_evaluation_and_names_what_it_cannot_read(
    finished, shapes_folder, tmp_path, capsys
):
    images = shutil.copytree(shapes_folder / "test", tmp_path / "images")
    (images / "page.jpg").write_text("<html>")
    Image.new("CMYK", (9, 300), (0, 210, 210, 30)).save(images / "=odd, name.tiff")
    assert main(["predict", str(finished), str(images), "--out", str(tmp_path / "out.csv")]) == 0
    assert "page.jpg" in capsys.readouterr().out
    rows = {row["key"]: row for row in csv.DictReader((tmp_path / "out.csv").open())}
    assert rows.pop("'=odd, name.tiff")["label"] == "red"
    accuracy = np.mean([row["label"] == key.split("/")[0] for key, row in rows.items()])
    assert (len(rows), accuracy) == (22, RunFolder(finished).read_summary().test_accuracy)
    assert all(0.25 <= float(row["probability"]) <= 1 for row in rows.values())


def test_predict_overwrites_nothing_but_predictions(finished, shapes_folder):
    with pytest.raises(WinnowError, match="other than predictions"):
        predict(finished, shapes_folder, finished / "config.json")


def test_exported_labels_train_without_repacking(finished, tmp_path):
    export(finished, labels=tmp_path / "corrected.csv", apply="all")
    train(finished / "dataset", tmp_path / "run", labels=tmp_path / "corrected.csv", settings=TINY | NO_NOISE)
    first, second = (
        pq.read_table(folder / "labels.parquet").to_pylist() for folder in (finished, tmp_path / "run")
    )
    kept = {row["key"]: row["suggested_label"] for row in first if row["verdict"] != "out_of_distribution"}
    assert {row["key"]: row["given_label"] for row in second} == kept


@pytest.mark.parametrize(
    ("row", "message"),
    [("train/blue/0.jpg,mauve", "'mauve', which is not a class"), ("x.jpg,red", "such as 'x.jpg'")],
)
def test_a_label_table_that_does_not_fit_is_refused(shapes, tmp_path, row, message):
    (tmp_path / "labels.csv").write_text(f"key,label\n{row}\n")
    with pytest.raises(WinnowError, match=message):
        train(shapes, tmp_path / "run", labels=tmp_path / "labels.csv", settings=TINY)


def test_the_truth_never_reaches_training(shapes, tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr(job, "Job", lambda *parts, real=job.Job: jobs.append(real(*parts)) or jobs[0])
    summary = train(
        shapes,
        tmp_path,
        settings=TINY | {"noise.kind": "open-set", "noise.rate": 0, "epochs": 1, "warmup_epochs": 0},
    )
    assert (jobs[0].data.splits["train"].truth == -1).all()
    assert (summary.detection.wrong, jobs[0].table.class_count, len(jobs[0].data.splits["test"])) == (
        25,
        3,
        17,
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"scoring_pass": True, "snscl.key_momentum": 0.9, "snscl.momentum_backbone": True}],
    ids=["one-pass", "paper"],
)
def test_three_ranks_and_accumulation_reach_the_weights_of_one_rank(shapes, jobs, tmp_path, settings):
    settings = SPLIT_INVARIANT | settings
    alone = train(shapes, tmp_path / "one", method="ce+snscl", settings=TINY | settings)
    # 16 divides by neither 3 ranks nor micro-batches of 4.
    settings |= FROM_SCRATCH | {"runtime.device_batch_size": 4}
    jobs.start(ranks=3, settings=settings, out=tmp_path / "many").expect(0)
    one, many = newest_checkpoint(tmp_path / "one"), newest_checkpoint(tmp_path / "many")
    assert one["method.queue.written"][:-1].sum() > 100
    for name in one.keys() - {"method.queue.written"}:
        assert torch.allclose(one[name].float(), many[name].float(), rtol=0.01, atol=1e-3), name
    assert RunFolder(tmp_path / "many").read_summary().test_accuracy == alone.test_accuracy
    measures = [
        json.loads((tmp_path / name / "test_evaluation.json").read_text()) for name in ("one", "many")
    ]
    assert measures[0]["classes"] == measures[1]["classes"] and measures[1]["images"] == 22


def dump_state(trainer):
    torch.save(trainer.state(), f"{trainer.run.path}/rank{trainer.ranks.rank}.pt")


def test_two_ranks_hold_identical_queues_and_tables(jobs, tmp_path):
    when_trained = Before("winnow.trainer.training.loop:Trainer.test_predictions", None, dump_state)
    jobs.start(when_trained, ranks=2, settings=FROM_SCRATCH).expect(0)
    first, second = (torch.load(tmp_path / "run" / f"rank{rank}.pt") for rank in (0, 1))
    assert first["method.queue.slots"].any() and first["table.loss"].any()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def test_the_clothing_command_runs_as_typed(tmp_path):
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    command = [
        BIN / "deepspeed",
        f"--master_port={free_ports(1)[0]}",
        "launch/train.py",
        "--config",
        "clothing1m_snscl.json",
    ]
    without_data = run(command, cwd=tmp_path)
    assert without_data.returncode != 0
    assert "data/clothing1m" in without_data.stderr and "noisy_train_key_list.txt" in without_data.stderr
    assert "Traceback" not in without_data.stderr

    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "clothing1m").symlink_to(miniatures.clothing1m(tmp_path / "download"))
    smaller = {"model.name": "test_resnet", "model.pretrained": False, "data.image_size": 32, "epochs": 2}
    result = run([*command, *flags(smaller)], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert RunFolder(tmp_path / "runs" / "clothing1m_snscl").read_summary().method == "ce+snscl"


def test_the_best_model_on_the_validation_split_is_delivered(shapes_folder, tmp_path, monkeypatch):
    source = shutil.copytree(shapes_folder, tmp_path / "source")
    (source / "test").rename(source / "val")
    scores, seen = iter([0.2, 0.9, 0.5]), []

    def accuracy(passes, network, samples):
        seen.extend([network.classifier.weight.clone()] if len(samples) else [])
        return next(scores) if len(samples) else None

    monkeypatch.setattr("winnow.trainer.models.passes.Passes.accuracy", accuracy)
    assert train(source, tmp_path / "run", settings=TINY).val_accuracy == 0.9
    assert torch.equal(weights(tmp_path / "run")["fc.weight"], seen[1])


def test_auto_starts_from_a_probe_of_given_weights(finished, shapes, tmp_path):
    pretrained = {"model.weights": str(finished / "model.safetensors"), "model.frozen_stages": 5}
    settings = TINY | pretrained | {"epochs": 1, "warmup_epochs": None, "optimizer.lr": 1e-9}
    summary = train(shapes, tmp_path, settings=settings)
    assert summary.method == "auto" and summary.test_accuracy > 0.9 and summary.detection.f1 > 0.9
    assert summary.probe_accuracy == summary.test_accuracy  # nothing was learnt after it
    frozen = [name for name in weights(finished) if not name.startswith("fc.")]
    assert all(torch.equal(weights(tmp_path)[name], weights(finished)[name]) for name in frozen)


ABLATED = {"epochs": 6, "warmup_epochs": 3, "noise.rate": 0.1}


@pytest.fixture(scope="module")
def unablated(shapes, tmp_path_factory):
    return train_case(shapes, tmp_path_factory.mktemp("unablated"), "ce+snscl", ABLATED)


@pytest.mark.parametrize(
    "change",
    [
        {"snscl.correct_labels": False},
        {"snscl.weighted_queue": False},
        {"snscl.augmentation": "none"},
        {"snscl.augmentation": "strong"},
        {"data.start_size": 8},
        {"data.skip_learnt": 0.9},
    ],
    ids=str,
)
def test_each_ablation_and_shortcut_changes_training_and_still_learns(shapes, unablated, tmp_path, change):
    changed = train_case(shapes, tmp_path, "ce+snscl", ABLATED | change)
    assert changed.progress.history[-1].test_accuracy > 0.9
    assert not torch.equal(*(each.method.network.classifier.weight for each in (changed, unablated)))


def test_progressive_resizing_ends_at_the_full_size():
    recipe = load_recipe(settings={"epochs": 7, "data.image_size": 224, "data.start_size": 128})
    assert [image_size(recipe, epoch) for epoch in range(7)] == [128, 128, 176, 176, 224, 224, 224]


def test_a_recipe_that_needs_larger_images_than_were_packed_is_refused(shapes_folder, tmp_path):
    packed = pack(shapes_folder, tmp_path / "small", short_side=24).folder
    with pytest.raises(WinnowError, match="--short-side 37"):
        train(packed, tmp_path / "run", settings=TINY)


def test_a_folder_of_other_files_is_never_overwritten(shapes, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(WinnowError, match="not a run folder"):
        train(shapes, tmp_path, settings=TINY)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
