import csv
import json
import shutil
import sys

import pytest
import safetensors.torch
import timm
import torch

from tests.fake_runs import FORMULA, make_dataset, make_run
from tests.servers import library
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.cli import main
from winnow.trainer.commands.export import export
from winnow.trainer.models.weights import load_delivered_model
from winnow.trainer.runs.label_table import LabelTable


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def audit(tmp_path, dataset):
    return make_run(tmp_path / "audit", dataset, epochs=0)


def trained_run(folder, dataset, model_name="test_resnet", **model_arguments):
    run = make_run(folder, dataset, model_name=model_name)
    model = timm.create_model(model_name, num_classes=len(dataset.manifest.classes), **model_arguments)
    model(torch.randn(4, 3, 32, 32))  # moves BatchNorm's statistics off their defaults
    safetensors.torch.save_file(model.state_dict(), str(run.model))
    return run


def expected_labels(run):
    return {
        row["key"]: None if row["verdict"] == "out_of_distribution" else row["suggested_label"]
        for row in read_parquet(run.labels).to_pylist()
    }


def decisions_for(run, decisions):
    entries = [{"key": key, "decision": decision} for key, decision in decisions.items()]
    return {"format_version": 1, "run": LabelTable(run).fingerprint, "decisions": entries}


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["fixed.csv", "fixed.parquet"])
def test_pack_and_train_accept_the_corrected_table(tmp_path, audit, name):
    (table,) = export(audit, labels=tmp_path / "elsewhere" / name)
    expected = expected_labels(audit)
    assert read_labels(table) == expected

    pack(table, tmp_path / "repacked")
    repacked = Dataset(tmp_path / "repacked")
    names = [repacked.manifest.classes[label] for label in repacked.samples().label]
    kept = {key: label for key, label in expected.items() if label}
    assert dict(zip(repacked.keys.to_pylist(), names, strict=True)) == kept


def test_no_cell_of_the_csv_is_a_formula(tmp_path, audit):
    (table,) = export(audit, labels=tmp_path / "fixed.csv")
    header, *rows = csv.reader(table.read_text().splitlines())
    assert header == ["key", "path", "label"]
    assert f"'{FORMULA}" in {label for _, _, label in rows}
    assert not any(cell.startswith("=") for row in rows for cell in row)


def test_paths_are_left_out_where_they_are_not_known(tmp_path):
    dataset = make_dataset(tmp_path, images=10)
    run = make_run(tmp_path / "run", dataset)
    manifest = dataset.manifest.model_copy(update={"root": None})
    (dataset.folder / "dataset.json").write_text(manifest.model_dump_json())
    assert read_parquet(export(run)[1]).column_names == ["key", "label"]
    shutil.rmtree(dataset.folder)
    assert read_parquet(export(run)[1]).column_names == ["key", "label"]


def test_a_rejected_suggestion_keeps_the_given_label(tmp_path, audit):
    rows = read_parquet(audit.labels).to_pylist()
    accepted, rejected, *_ = (row for row in rows if row["verdict"] == "mislabeled")
    kept = next(row for row in rows if row["verdict"] == "out_of_distribution")
    decisions = {accepted["key"]: "accept", rejected["key"]: "reject", kept["key"]: "reject"}
    (tmp_path / "decisions.json").write_text(json.dumps(decisions_for(audit, decisions)))
    assert main(["export", str(audit.path), "--decisions", str(tmp_path / "decisions.json")]) == 0
    exported = read_parquet(audit.path / "export" / "labels.parquet").to_pylist()
    assert {row["key"]: row["label"] for row in exported} == expected_labels(audit) | {
        row["key"]: row["given_label"] for row in (rejected, kept)
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run": "0" * 32}, "another run"),
        ({"format_version": 99}, "newer Winnow"),
        ({"decisions": [{"key": "nope.jpg", "decision": "accept"}]}, "such as 'nope.jpg'"),
        ({"decisions": [{"key": "a.jpg", "decision": "maybe"}]}, "decisions.0.decision"),
    ],
)
def test_bad_decisions_are_refused(tmp_path, audit, change, message):
    (tmp_path / "decisions.json").write_text(json.dumps(decisions_for(audit, {}) | change))
    with pytest.raises(WinnowError, match=message):
        export(audit, decisions=tmp_path / "decisions.json")
    assert not (audit.path / "export").exists()


def test_bad_requests_are_refused(tmp_path, audit):
    for arguments, message in [
        ({"labels": tmp_path / "fixed.xlsx"}, "must end in .csv or .parquet"),
        ({"timm": tmp_path / "model"}, "has no model"),
        ({"decisions": tmp_path / "absent.json"}, "does not exist"),
    ]:
        with pytest.raises(WinnowError, match=message):
            export(audit, **arguments)
    audit.summary.unlink()
    with pytest.raises(WinnowError, match="has not finished"):
        export(audit)


def test_runs_and_their_inputs_are_never_overwritten(tmp_path, dataset, audit):
    run = trained_run(tmp_path / "run", dataset)
    (tmp_path / "link.parquet").symlink_to(run.labels)
    (tmp_path / "input.csv").write_text("key,label")
    run.config.write_text(json.dumps({"data": {"path": None, "labels": str(tmp_path / "input.csv")}}))
    before = files_under(tmp_path) | files_under(dataset.folder)
    for arguments in [
        {"labels": run.labels},
        {"labels": tmp_path / "link.parquet"},
        {"labels": audit.labels},
        {"labels": dataset.folder / "index.parquet"},
        {"labels": tmp_path / "input.csv"},
        {"timm": run.checkpoints / "latest"},
        {"out": run.path},
        {"labels": tmp_path / "harmless.csv", "timm": run.path},
    ]:
        with pytest.raises(WinnowError, match="Export to another place"):
            export(run, overwrite=True, **arguments)
    assert files_under(tmp_path) | files_under(dataset.folder) == before


def test_a_file_of_the_user_is_replaced_only_on_request(tmp_path, audit):
    table = tmp_path / "labels.csv"
    table.write_text("mine")
    with pytest.raises(WinnowError, match="--overwrite"):
        export(audit, out=tmp_path)
    assert table.read_text() == "mine" and not (tmp_path / "labels.parquet").exists()
    export(audit, labels=table, overwrite=True)
    export(audit, labels=table)  # the same content again loses nothing
    assert read_labels(table) == expected_labels(audit)


@pytest.mark.parametrize(("name", "arguments"), [("test_resnet", {}), ("test_vit", {"img_size": 32})])
def test_plain_timm_loads_the_default_export(tmp_path, dataset, name, arguments):
    run = trained_run(tmp_path, dataset, name, **arguments)
    assert [path.name for path in export(run)] == ["labels.csv", "labels.parquet", "timm"]
    model = timm.create_model(f"local-dir:{tmp_path}/export/timm", pretrained=True).eval()
    assert model.pretrained_cfg["label_names"] == dataset.manifest.classes
    for use_test_size in (False, True):
        config = timm.data.resolve_model_data_config(model, use_test_size=use_test_size)
        assert tuple(config["input_size"]) == (3, 32, 32) and config["crop_pct"] == 0.8
        assert (*config["mean"], *config["std"]) == (0.4, 0.5, 0.6, 0.2, 0.25, 0.3)
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(model(images), load_delivered_model(run)(images))


def test_onnx_agrees_with_torch_at_any_batch_size(tmp_path, dataset):
    onnxruntime = library("onnxruntime")
    library("onnxscript")
    run = trained_run(tmp_path / "run", dataset)
    (file,) = export(run, onnx=tmp_path / "out" / "model.onnx")
    assert list(file.parent.iterdir()) == [file]
    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["label_names"]) == dataset.manifest.classes
    for batch_size in (1, 5):
        images = torch.randn(batch_size, 3, 32, 32)
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), load_delivered_model(run)(images))


def test_a_missing_onnx_extra_is_named_and_nothing_is_written(tmp_path, dataset, monkeypatch):
    run = trained_run(tmp_path / "run", dataset)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(WinnowError, match="pip install onnx onnxscript"):
        export(run, labels=tmp_path / "fixed.csv", onnx=tmp_path / "model.onnx")
    assert not (tmp_path / "fixed.csv").exists()
