"""What `train` and `audit` take, and what they say of it."""

import csv
import json
import re
import shutil

import pandas as pd
import pyarrow as pa
import pytest
from torchvision.datasets import ImageFolder

import winnow
from tests.tiny import TINY, flags
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.cli import main
from winnow.trainer.recipes.loading import SHIPPED, load_request
from winnow.trainer.recipes.unused import warn_of_unused
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.label_table import LabelTable

AUDIT = {key: TINY[key] for key in ("model.name", "model.pretrained", "data.image_size", "metrics.port")}
ONE_EPOCH = AUDIT | {"method": "ce", "epochs": 1}


@pytest.fixture(scope="module")
def frame(shapes_folder):
    files = sorted(shapes_folder.glob("train/*/*"))
    return pd.DataFrame(
        {
            "id": [file.stem for file in files],
            "colour": [file.parent.name for file in files],
            "category": "shape",
            "loss": [int(file.stem) for file in files],
            "=site": "=1+1",
        }
    )


@pytest.fixture(scope="module")
def audited(frame, shapes_folder, tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("audited"))
    winnow.audit(frame, run.path, images=shapes_folder / "train", label_column="colour", settings=AUDIT)
    return run


def test_other_columns_reach_the_label_table(audited):
    rows = {row["key"]: row for row in read_parquet(audited.labels).to_pylist()}
    assert len(rows) == 100
    assert rows["red/6.jpg"].items() >= {"id": "6", "source_loss": 6, "source_category": "shape"}.items()


def test_other_columns_are_exported_as_text_and_read_back(audited, tmp_path):
    (table,) = winnow.export(audited.path, labels=tmp_path / "labels.csv", apply="reviewed")
    rows = {row["key"]: row for row in csv.DictReader(table.read_text().splitlines())}
    assert rows["red/6.jpg"].items() >= {"id": "6", "source_loss": "6", "'=site": "'=1+1"}.items()
    assert read_labels(table)["red/6.jpg"] == "red"
    assert winnow.pack(table, tmp_path / "again").manifest.samples == {"train": 100}


@pytest.mark.parametrize("is_repacked", [False, True])
def test_a_run_on_exported_labels_keeps_what_the_reviewer_settled(audited, tmp_path, is_repacked):
    (tmp_path / "decided.csv").write_text("key,label\nred/6.jpg,blue\nred/2.jpg,\n")
    first = shutil.copytree(audited.path, tmp_path / "first")
    (table,) = winnow.export(first, labels=tmp_path / "labels.csv", decisions=tmp_path / "decided.csv")
    data, labels = (table, None) if is_repacked else (audited.packed_data, table)
    second = RunFolder(tmp_path / "second")
    winnow.audit(data, second.path, labels=labels, settings=AUDIT)
    suggested = {row["key"]: row["suggested_label"] for row in read_parquet(second.labels).to_pylist()}
    assert suggested["red/6.jpg"] == "red"
    assert read_labels(winnow.export(second.path, apply="all")[0])["red/6.jpg"] == "blue"


def test_a_flipped_bit_in_the_label_table_is_named_or_harmless(audited, tmp_path):
    run = RunFolder(shutil.copytree(audited.path, tmp_path / "run"))
    content, whole = run.labels.read_bytes(), LabelTable(run).table
    for at in [*range(0, len(content), 61), *range(len(content) - 12, len(content))]:
        run.labels.write_bytes(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        try:
            assert LabelTable(run).table.equals(whole)
        except WinnowError as error:
            assert "labels.parquet is missing or damaged" in str(error)


def test_a_run_on_data_in_memory_can_be_repeated_in_silence(audited, tmp_path, capsys):
    assert main(["train", "--check", "--config", str(audited.config), "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out == "The recipe is valid.\n"


def test_a_torch_dataset_is_trained_on_and_known_again(shapes_folder, tmp_path):
    data = {split: ImageFolder(shapes_folder / split) for split in ("train", "test")}
    summary = winnow.train(data, tmp_path, settings=ONE_EPOCH)
    assert summary.samples == 100 and summary.test_accuracy is not None
    assert winnow.train(data, tmp_path, settings=ONE_EPOCH) == summary
    with pytest.raises(WinnowError, match=f"--data {tmp_path}/dataset"):
        winnow.train(data["test"], tmp_path, settings=ONE_EPOCH)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [1, 2]}, "this list. Give a path.*pandas.*Hugging Face.*torch"),
        ({"data": "photos", "labels": pa.table({"key": ["a"]})}, "labels is a Table, where a path"),
        ({"data": "photos", "model": "resnet18"}, "model is a str, where a torch.nn.Module"),
    ],
)
def test_anything_else_is_named(tmp_path, arguments, message):
    with pytest.raises(WinnowError, match=message):
        winnow.train(out=tmp_path, **arguments)


@pytest.mark.parametrize("command", ["train", "audit"])
def test_a_refusals_advice_can_be_typed_to_its_command(shapes_folder, tmp_path, capsys, command):
    for name, colour in (("part_1", "red"), ("part_2", "blue"), ("-1", "green")):
        shutil.copytree(shapes_folder / "test" / colour, tmp_path / "in" / name)
    settings = flags(ONE_EPOCH if command == "train" else AUDIT)
    typed = [command, "--data", str(tmp_path / "in"), "--out", str(tmp_path / "run"), *settings]
    assert main(typed) == 2
    advice = re.search(r"add (--labels-from \w+)", capsys.readouterr().err)[1]
    assert main([*typed, *advice.split(), "--unlabelled", ""]) == 0
    assert sorted(RunFolder(tmp_path / "run").read_info().classes) == ["-1", "part_1", "part_2"]
    assert json.loads((tmp_path / "run/config.json").read_text())["data"]["labels_from"] == "folders"


def test_a_run_resumes_as_advised_after_its_source_changed(shapes_folder, tmp_path):
    source, run = shutil.copytree(shapes_folder, tmp_path / "in"), RunFolder(tmp_path / "run")
    winnow.train(source, run.path, settings=ONE_EPOCH)
    model = run.model.read_bytes()
    for file in (run.summary, run.model, run.labels):
        file.unlink()
    for change in ((source / "train/red/2.jpg").unlink, lambda: shutil.rmtree(source)):
        change()
        with pytest.raises(WinnowError) as refusal:
            winnow.train(source, run.path, settings=ONE_EPOCH)
        assert "delete" not in str(refusal.value)
    winnow.train(re.search(r"use --data (\S+)\. ", str(refusal.value))[1], run.path, settings=ONE_EPOCH)
    assert run.model.read_bytes() == model


def test_a_run_resumes_without_the_options_that_its_source_was_read_with(frame, shapes_folder, tmp_path):
    source, run = tmp_path / "table.csv", RunFolder(tmp_path / "run")
    frame[:16].assign(colour=["a", "b", "c", "unsure"] * 4).to_csv(source, index=False)
    (tmp_path / "fix.csv").write_text(f"key,label\n{frame.colour[0]}/{frame.id[0]}.jpg,b\n")
    options = {"images": shapes_folder / "train", "label_column": "colour", "unlabelled": "unsure"}
    settings = ONE_EPOCH | {"data.crop_share": 0.1}  # which packs at another size
    winnow.train(source, run.path, labels=tmp_path / "fix.csv", settings=settings, **options)
    model, config = run.model.read_bytes(), run.read_config()
    for file in (run.summary, run.model):
        file.unlink()
    winnow.train(source, run.path, settings={"metrics.port": None})
    assert (run.model.read_bytes(), run.read_config()) == (model, config)
    with pytest.raises(WinnowError, match="other options"):
        winnow.train(source, run.path, label_column="category")


def said(caplog, config=None, settings=None, is_packed=False):
    request = load_request(config, settings)
    warn_of_unused(request.recipe, request.written, is_packed)
    return caplog.messages


@pytest.mark.parametrize(
    ("context", "key", "value", "reason"),
    [
        ({}, "gce.q", 0.7, "the method is auto, not gce"),
        ({"method": "ce"}, "snscl.queue_size", 8, "not ce+snscl"),
        ({"method": "ce"}, "warmup_epochs", 1, "every epoch alike"),
        ({"audit_only": True}, "epochs", 3, "an audit trains nothing"),
        ({"audit_only": True}, "data.crop_share", 0.5, "whole central square"),
        ({}, "optimizer.milestones", [3], "the schedule is cosine"),
        ({"optimizer.schedule": "step", "epochs": 3}, "optimizer.milestones", [3], "ends after 3 epochs"),
        ({"optimizer.schedule": "step"}, "optimizer.hold_epochs", 2.0, "the schedule is step"),
        ({"audit.probe": False}, "audit.image_size", 64, "no probe"),
        ({}, "noise.pairs", {"a": "b"}, "not asymmetric"),
        ({}, "data.images", "photos", "packed already"),
    ],
)
def test_a_setting_without_effect_is_said_with_its_reason(caplog, context, key, value, reason):
    (message,) = said(caplog, None, context | {key: value}, is_packed=True)
    assert message.startswith(f"{key} has no effect") and reason in message


def test_settings_that_act_and_shipped_recipes_are_silent(caplog):
    said(caplog, None, {"method": "gce+snscl", "gce.q": 0.5, "snscl.queue_size": 8, "mixup.alpha": 0.2})
    for recipe in SHIPPED.glob("*snscl.json"):
        said(caplog, recipe.name, {"method": "ce"})
    assert caplog.messages == []


def test_a_run_says_it_too(audited, caplog):
    winnow.audit(audited.packed_data, audited.path, settings={"optimizer.momentum": 0.9})
    assert "optimizer.momentum has no effect: an audit trains nothing." in caplog.messages
