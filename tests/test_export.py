import csv
import json
import resource
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from tests.fake_runs import FORMULA, change_column, exported_changes, make_dataset, make_run
from tests.servers import library
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading.views import timm_crop_share
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.storage import locate
from winnow.data_pipelines.tables import read_parquet, write_csv, write_parquet
from winnow.trainer.cli import main
from winnow.trainer.commands.export import export
from winnow.trainer.models.weights import load_delivered_model
from winnow.trainer.runs.decisions import Change, Decisions, decisions_path
from winnow.trainer.runs.label_table import LabelTable
from winnow.trainer.runs.review_table import ReviewTable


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


def rows_with(run, verdict):
    return [row for row in read_parquet(run.labels).to_pylist() if row["verdict"] == verdict]


def write_table(path, labels):
    write_csv(locate(path), ["key", "label"], labels.items())
    return path


def stored(run):
    return Decisions(ReviewTable(LabelTable(run), run.read_summary()))


def decisions_for(run, decisions):
    """As version 0.1.0's page wrote them."""
    entries = [{"key": key, "decision": decision} for key, decision in decisions.items()]
    return {"format_version": 1, "run": LabelTable(run).fingerprint, "decisions": entries}


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["fixed.csv", "fixed.parquet"])
def test_pack_and_train_accept_the_corrected_table(tmp_path, audit, name):
    (table,) = export(audit, labels=tmp_path / "elsewhere" / name, apply="all")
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
    assert header == ["key", "path", "label", "given_label", "decided_by"]
    assert f"'{FORMULA}" in {row[2] for row in rows}
    assert not any(cell.startswith("=") for row in rows for cell in row)


def test_paths_are_left_out_where_they_are_not_known(tmp_path):
    dataset = make_dataset(tmp_path, images=10)
    run = make_run(tmp_path / "run", dataset)
    manifest = dataset.manifest.model_copy(update={"root": None})
    (dataset.folder / "dataset.json").write_text(manifest.model_dump_json())
    assert "path" not in read_parquet(export(run)[1]).column_names
    shutil.rmtree(dataset.folder)
    assert "path" not in read_parquet(export(run)[1]).column_names


def test_with_no_decisions_only_sure_suggestions_apply_and_nothing_is_dropped(audit):
    # Sure; the label may be right; a third class may be.
    for name, chances in [("clean", (0.06, 0.2, 0.01)), ("suggested", (0.935, 0.8, 0.95))]:
        change_column(audit, f"{name}_probability", lambda _, chances=chances: (chances * 14)[:40])
    suspects = rows_with(audit, "mislabeled")
    sure = {row["key"]: row["suggested_label"] for row in suspects if row["clean_probability"] == 0.06}
    assert 0 < len(sure) < len(suspects)
    assert exported_changes(audit) == sure
    assert exported_changes(audit, apply="reviewed") == {}
    assert len(exported_changes(audit, apply="all")) == 16


def test_sure_suggestions_apply_in_a_run_that_did_not_record_their_chance(tmp_path):
    run = make_run(tmp_path / "run", make_dataset(tmp_path, images=20, held_out=1), epochs=0)
    write_parquet(run.labels, read_parquet(run.labels).drop_columns("suggested_probability"))
    sure = {row["key"] for row in rows_with(run, "mislabeled") if row["clean_probability"] <= 0.15}
    assert sure and exported_changes(run).keys() == sure


def test_only_decisions_apply_and_they_stay_with_the_run(tmp_path, audit, capsys):
    accepted, rejected, *_ = rows_with(audit, "mislabeled")
    kept, dropped, *_ = rows_with(audit, "out_of_distribution")
    decisions = {accepted["key"]: "accept", dropped["key"]: "accept"}
    decisions |= {rejected["key"]: "reject", kept["key"]: "reject"}
    (tmp_path / "decisions.json").write_text(json.dumps(decisions_for(audit, decisions)))
    assert main(["export", str(audit.path), "--decisions", str(tmp_path / "decisions.json")]) == 0
    message = capsys.readouterr().out
    assert "By the reviewer: 1 changed, 1 dropped, 2 kept." in message
    assert "unreviewed: 0 changed, 0 dropped." in message and "left as given: 12." in message

    (tmp_path / "decisions.json").unlink()
    expected = {accepted["key"]: accepted["suggested_label"], dropped["key"]: None}
    assert exported_changes(audit) == expected
    everything = exported_changes(audit, apply="all")
    assert len(everything) == 14 and not everything.keys() & {rejected["key"], kept["key"]}
    deciders = read_parquet(audit.path / "export/labels.parquet")["decided_by"].to_pylist()
    assert Counter(deciders) == {"reviewer": 4, "winnow": 12, None: 24}

    change_column(audit, "suggested_label", lambda column: column.to_pylist()[::-1])
    assert exported_changes(audit) == expected


def test_a_plain_table_of_decisions_adds_to_the_earlier_ones(tmp_path, audit):
    first, second, *_ = (row["key"] for row in rows_with(audit, "clean") if row["given_label"] != FORMULA)
    assert exported_changes(audit, decisions=write_table(tmp_path / "a.csv", {first: FORMULA})) == {
        first: FORMULA
    }
    table = write_table(tmp_path / "b.csv", {second: ""})
    assert exported_changes(audit, decisions=table) == {first: FORMULA, second: None}
    with pytest.raises(WinnowError, match="Did you mean '007'"):
        export(audit, decisions=write_table(tmp_path / "c.csv", {first: "", second: "0007"}))
    assert exported_changes(audit) == {first: FORMULA, second: None}


@pytest.mark.parametrize("column", ["note", "given_label"])
def test_no_column_is_guessed_to_hold_decisions(tmp_path, audit, column):
    write_csv(locate(tmp_path / "a.csv"), ["key", column], [(rows_with(audit, "clean")[0]["key"], "")])
    with pytest.raises(WinnowError, match="no column is named `label`"):
        export(audit, decisions=tmp_path / "a.csv")
    assert not decisions_path(audit).exists()


def test_a_file_given_again_does_not_take_back_a_later_decision(tmp_path, audit):
    key = next(row["key"] for row in rows_with(audit, "clean") if row["given_label"] != FORMULA)
    table = write_table(tmp_path / "old.csv", {key: ""})
    export(audit, decisions=table)
    stored(audit).decide(Change(labels={key: FORMULA}))
    assert exported_changes(audit, decisions=table) == {key: FORMULA}


def test_nor_does_a_file_that_agreed_with_the_run_when_it_was_first_given(tmp_path, audit):
    key = next(row["key"] for row in rows_with(audit, "clean") if row["given_label"] != FORMULA)
    stored(audit).decide(Change(labels={key: None}))
    table = write_table(tmp_path / "old.csv", {key: ""})
    for _ in range(2):
        export(audit, decisions=table)
    assert len(stored(audit).done) == 2
    stored(audit).decide(Change(labels={key: FORMULA}))
    assert exported_changes(audit, decisions=table) == {key: FORMULA}


def test_a_run_that_cannot_store_decisions_still_exports_them(tmp_path, audit, caplog):
    (audit.path / ".decisions.lock").mkdir()
    key = rows_with(audit, "clean")[0]["key"]
    assert exported_changes(audit, decisions=write_table(tmp_path / "a.csv", {key: ""})) == {key: None}
    assert "for this export only" in caplog.text


def test_a_write_that_was_cut_short_loses_no_other_decision(audit):
    first, second, third, *_ = (row["key"] for row in rows_with(audit, "clean"))
    path = decisions_path(audit)
    stored(audit).decide(Change(labels={first: None}))
    path.write_bytes(path.read_bytes() + b'{"labels":{"cut sh')
    stored(audit).decide(Change(labels={second: None}))
    path.write_bytes(path.read_bytes().rstrip())
    stored(audit).decide(Change(labels={third: None}))
    assert exported_changes(audit) == dict.fromkeys([first, second, third])
    whole = path.read_bytes()
    for line, message in [
        (b"rubbish\n", "is damaged at byte 0"),
        (b'{"format_version":3}\n', "newer Winnow"),
    ]:
        path.write_bytes(line + whole)
        with pytest.raises(WinnowError, match=message):
            export(audit)


def test_decisions_on_test_images_go_to_a_table_of_their_own(tmp_path):
    dataset = make_dataset(tmp_path, images=10, held_out=2)
    run = make_run(tmp_path / "run", dataset, epochs=0)
    key = dataset.keys[dataset.samples("test").id[0]].as_py()
    assert len(export(run, apply="all")) == 2
    stored(run).decide(Change(labels={key: None}))
    training, evaluation = (read_labels(path) for path in export(run, labels=tmp_path / "fixed.csv"))
    assert len(training) == 10 and len(evaluation) == 4
    assert [key for key, label in evaluation.items() if not label] == [key]
    export(run)
    stored(run).step("undo")
    export(run)
    assert all(read_labels(run.path / "export/labels-evaluation.csv").values())


def test_an_edited_export_is_not_overwritten(audit):
    table, _ = export(audit)
    export(audit, apply="all")
    table.write_bytes(edited := table.read_bytes().replace(b",007,", b",,", 1))
    with pytest.raises(WinnowError, match="may have been edited"):
        export(audit, apply="all")
    assert table.read_bytes() == edited
    export(audit, apply="all", overwrite=True)
    assert read_labels(table) == expected_labels(audit)


@pytest.mark.parametrize("target", ["--labels=fixed.csv", "--timm=timm"])
def test_no_room_for_temporary_files_ends_in_a_sentence(tmp_path, dataset, capsys, monkeypatch, target):
    run = trained_run(tmp_path / "run", dataset)
    monkeypatch.chdir(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status = main(["export", str(run.path), target])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 74 and capsys.readouterr().err.endswith("Free some space there, or set TMPDIR.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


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
    assert not (audit.path / "export").exists() and not decisions_path(audit).exists()


def test_bad_requests_are_refused(tmp_path, audit):
    for arguments, message in [
        ({"labels": tmp_path / "fixed.xlsx"}, "must end in .csv or .parquet"),
        ({"timm": tmp_path / "model"}, "has no model"),
        ({"decisions": tmp_path / "absent.json"}, "does not exist"),
        ({"apply": "some"}, "Choose one of: reviewed, confident, all"),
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
    export(audit, labels=table, apply="all", overwrite=True)
    export(audit, labels=table, apply="all")  # the same content again loses nothing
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


@pytest.mark.parametrize(("size", "side"), [(96, 32), (64, 32), (224, 256), (160, 352)])
def test_timm_crops_the_square_that_training_saw(size, side):
    ramp = np.broadcast_to(np.arange(side, dtype=np.float32) + 0.5, (side, side))
    crop = timm.data.create_transform(size, crop_pct=timm_crop_share(size, 0.875), normalize=False)
    resize, centre = crop.transforms[:2]
    row = np.array(centre(resize(Image.fromarray(ramp.copy()))))[0] / side
    assert row.mean() == pytest.approx(0.5, abs=1e-4)
    assert np.ptp(row) * size / (size - 1) == pytest.approx(0.875, abs=0.012)
