"""The audit through its commands, on images."""

import logging
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageEnhance

from tests.processes import Assign
from tests.test_faults import damage
from tests.tiny import TINY, with_weights
from winnow import WinnowError, audit, pack, predict, train
from winnow.trainer.audit import label_audit
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.stopping import Stopped
from winnow.trainer.telemetry import console
from winnow.trainer.telemetry.findings import describe_result
from winnow.trainer.training import feature_pass
from winnow.trainer.training.refit import refit

AS_GIVEN = TINY | {"noise.kind": "none", "noise.rate": 0}


@pytest.fixture(autouse=True)
def messages(caplog):
    caplog.set_level(logging.INFO, "winnow")


@pytest.fixture
def source(shapes_folder, tmp_path):
    return shutil.copytree(shapes_folder, tmp_path / "source")


def column(file, name):
    table = pq.read_table(file).to_pydict()
    return dict(zip(table["key"], table[name], strict=True))


def test_audit_writes_the_same_table_on_one_rank_and_on_two(shapes, jobs, tmp_path):
    settings = {"runtime.precision": "fp32"}
    first, second = tmp_path / "one/run", tmp_path / "two/run"
    summary = audit(shapes, first, settings=TINY | settings)
    # With chunks of the usual size, the first rank would have all of the probe's rows.
    chunks = [
        Assign(f"winnow.trainer.{name}", "CHUNK_ROWS", 16)
        for name in ("audit.features", "models.feature_file")
    ]
    job = jobs.start(
        *chunks, ranks=2, settings=settings | {"audit_only": True, "model.weights": None}, out=second
    )
    assert "Reusing" not in job.expect(0)
    for name in ("labels.parquet", "evaluation_labels.parquet"):
        one, two = (pq.read_table(folder / name).to_pydict() for folder in (first, second))
        assert one["verdict"] == two["verdict"]
        assert one["clean_probability"] == pytest.approx(two["clean_probability"], abs=0.002)
    assert summary.method == "audit" and summary.detection.f1 > 0.9
    assert (first / "report.html").exists()
    with pytest.raises(WinnowError, match="holds no model"):
        predict(first, tmp_path)
    with pytest.raises(WinnowError, match="audit_only"):
        train(shapes, first, settings=TINY | settings)


def test_near_copies_are_grouped_and_conflicts_and_leaks_are_counted(tmp_path, caplog):
    rng, source = np.random.default_rng(0), tmp_path / "source"

    def save(image, key, **options):
        (source / key).parent.mkdir(parents=True, exist_ok=True)
        image.save(source / key, **options)

    photos = [
        Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype=np.uint8)).resize((96, 96)) for _ in range(14)
    ]
    for number, photo in enumerate(photos):
        save(photo, f"{'train' if number < 12 else 'test'}/{'ab'[number % 2]}/{number}.png")
    save(photos[0].resize((60, 60)), "train/b/resized.png")
    save(photos[2], "test/a/encoded.jpg", quality=50)
    save(ImageEnhance.Color(photos[4]).enhance(0.7), "val/a/recoloured.png")
    save(photos[6].crop((3, 3, 93, 93)), "train/a/cropped.png")
    save(photos[8], "train/a/same.png")
    summary = train(source, tmp_path / "run", settings=AS_GIVEN | with_weights("test_resnet", tmp_path))
    kinds, groups = (column(tmp_path / "run/duplicates.parquet", name) for name in ("kind", "group"))
    expected = {
        "train/b/resized.png": (0, "conflicting_labels"),
        "test/a/encoded.jpg": (2, "shared_with_test"),
        "val/a/recoloured.png": (4, "shared_with_val"),
        "train/a/cropped.png": (6, "copies"),
        "train/a/same.png": (8, "copies"),
    }
    for key, (number, kind) in expected.items():
        assert kinds[key] == kind and groups[key] == groups[f"train/a/{number}.png"]
    assert summary.copies.model_dump() == {
        "groups": 5,
        "images": 10,
        "conflicting_groups": 1,
        "leaked": {"val": 1, "test": 1},
    }
    predictions = predict(tmp_path / "run", source / "test")
    right = [label == key[0] for key, label, _ in predictions if "encoded" not in key]
    assert summary.test_accuracy_without_leaks == np.mean(right)
    assert "Leak: 1 test images" in caplog.text and "without the copies" in caplog.text


@pytest.mark.parametrize("command", [audit, train], ids=["by a probe", "by training"])
def test_unlabelled_images_and_test_labels_are_judged(command, source, tmp_path):
    (source / "train/Not sure").mkdir()
    for key in ("blue/0", "green/1", "red/2"):
        (source / f"train/{key}.jpg").rename(source / f"train/Not sure/{key.replace('/', '-')}.jpg")
    (source / "test/blue/0.jpg").rename(source / "test/red/blue.jpg")
    settings = AS_GIVEN | {"epochs": 6, "optimizer.lr": 0.05}
    summary = command(source, tmp_path / "run", unlabelled="not sure", settings=settings)
    run = RunFolder(tmp_path / "run")
    assert (summary.samples, summary.unlabelled) == (97, 3) and "Not sure" not in run.read_info().classes
    given, suggested = (column(run.labels, name) for name in ("given_label", "suggested_label"))
    assert [suggested[key] for key in sorted(given) if given[key] == "Not sure"] == ["blue", "green", "red"]
    assert column(run.evaluation_labels, "suggested_label")["test/red/blue.jpg"] == "blue"
    assert summary.evaluation_verdicts == {"test": {"clean": 21, "mislabeled": 1, "out_of_distribution": 0}}


def test_a_damaged_unlabelled_image_gets_no_suggestion(source, tmp_path):
    (source / "train/yellow").rename(source / "train/none")
    data = pack(source / "train", tmp_path / "packed", unlabelled="none")
    row = data.keys.to_pylist().index("none/3.jpg")
    damage(tmp_path / "packed", [row])
    audit(data.folder, tmp_path / "run", settings=AS_GIVEN)
    run = RunFolder(tmp_path / "run")
    for table in (pq.read_table(run.labels), refit(run, {})):
        (damaged,) = (each for each in table.to_pylist() if each["key"] == "none/3.jpg")
        assert (damaged["verdict"], damaged["suggested_label"]) == ("clean", "none")


def test_labels_may_give_an_unlabelled_image_a_class_or_take_one_away(source, tmp_path):
    (source / "train/yellow").rename(source / "train/none")
    shutil.rmtree(source / "test")
    data = pack(source / "train", tmp_path / "packed", unlabelled="none").folder
    (tmp_path / "new.csv").write_text("key,label\nnone/3.jpg,red\nblue/0.jpg,none\nblue/4.jpg,\n")
    summary = audit(data, tmp_path / "run", labels=tmp_path / "new.csv", settings=AS_GIVEN)
    given = column(tmp_path / "run/labels.parquet", "given_label")
    assert (given["none/3.jpg"], given["blue/0.jpg"]) == ("red", "none") and "blue/4.jpg" not in given
    assert (summary.samples, summary.unlabelled) == (74, 25)
    with pytest.raises(WinnowError, match="those labelled 'none'"):
        audit(data, tmp_path / "other", unlabelled="red", settings=AS_GIVEN)


def test_kept_features_are_reused_only_for_the_same_backbone_and_while_whole(shapes, tmp_path, caplog):
    def reads(out, settings):
        caplog.clear()
        audit(shapes, tmp_path / out, settings=AS_GIVEN | settings)
        return "Reading 122 images" in caplog.text

    weights = with_weights("test_resnet", tmp_path)
    assert reads("first", weights) and not reads(
        "second", weights | {"noise.kind": "symmetric", "noise.rate": 0.2}
    )
    assert not reads("far/away", weights | {"audit.features_from": str(tmp_path / "second")})
    assert reads("larger", weights | {"data.image_size": 40})
    for part in tmp_path.glob("*/features/*"):
        part.write_bytes(part.read_bytes()[:-1] + b"!")
    assert reads("after damage", weights)
    file = tmp_path / "test_resnet.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(3) + b"\x3f")
    assert reads("other weights", weights)


def test_the_backbone_is_not_loaded_again_for_images_that_are_still_damaged(shapes, tmp_path, caplog):
    data = shutil.copytree(shapes, tmp_path / "data")
    damage(data, [17])
    audit(data, tmp_path / "first", settings=AS_GIVEN)
    caplog.clear()
    assert audit(data, tmp_path / "second", settings=AS_GIVEN).damaged_images == 1
    assert "Reading" not in caplog.text and "Damaged image" in caplog.text
    assert audit(shapes, tmp_path / "mended", settings=AS_GIVEN).damaged_images == 0


def test_a_stopped_pass_resumes_and_shows_its_progress_in_a_log(shapes, tmp_path, caplog, monkeypatch):
    def write_then_stop(*arguments, write=feature_pass.write_part):
        write(*arguments)
        monkeypatch.setattr(feature_pass, "write_part", write)
        raise Stopped("Stopped.")

    monkeypatch.setattr(feature_pass, "write_part", write_then_stop)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    settings = AS_GIVEN | {"runtime.device_batch_size": 2}
    with pytest.raises(WinnowError, match="Stopped"):
        audit(shapes, tmp_path / "run", settings=settings)
    assert audit(shapes, tmp_path / "run", settings=settings).verdicts["clean"] == 100
    assert "Reading 58 images" in caplog.text and "reading features: 100%" in caplog.text


def test_a_refit_repeats_the_audit_but_for_what_was_decided(shapes, tmp_path):
    audit(shapes, tmp_path / "run", settings=TINY)
    run = RunFolder(tmp_path / "run")
    before = pq.read_table(run.labels).to_pydict()
    assert refit(run, {})["clean_probability"].to_pylist() == pytest.approx(
        before["clean_probability"], abs=0.002
    )
    row = before["verdict"].index("mislabeled")
    assert refit(run, {before["key"][row]: before["given_label"][row]})["verdict"][row].as_py() == "clean"
    shutil.rmtree(run.kept_features)
    with pytest.raises(WinnowError, match="needs the features"):
        refit(run, {})


@pytest.mark.parametrize("method", ["auto", "gce"])
@pytest.mark.parametrize("has_probe", [True, False])
def test_a_run_shows_one_noise_estimate(method, has_probe, shapes, tmp_path):
    settings = TINY | with_weights("test_resnet", tmp_path) | {"audit.probe": has_probe, "optimizer.lr": 0.05}
    summary = train(shapes, tmp_path / "run", method=method, settings=settings)
    rates = [epoch.estimated_noise_rate for epoch in RunFolder(tmp_path / "run").read_metrics()]
    assert summary.evidence == ("probe" if has_probe else "training")
    for rate in rates if has_probe else rates[-1:]:
        assert rate == pytest.approx(summary.estimated_noise_rate, abs=1e-6)
    assert ("lower bound" in describe_result(summary.model_copy(update={"can_judge": True}))) != has_probe
    if has_probe:
        assert audit(shapes, tmp_path / "audit", settings=settings).detection == summary.detection


def test_labels_that_nothing_predicts_are_not_called_clean(source, tmp_path, caplog):
    for number, file in enumerate(sorted(source.glob("train/*/*"))):
        (folder := tmp_path / "random" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        file.rename(folder / file.name)
    assert not audit(tmp_path / "random", tmp_path / "run", settings=AS_GIVEN).can_judge
    assert "Cannot tell" in caplog.text and "look wrong" not in caplog.text


@pytest.mark.parametrize(
    "settings", [{"model.name": "inception_v3"}, {"model.name": "test_vit", "data.start_size": 24}]
)
def test_a_size_that_the_model_cannot_take_is_refused_and_leaves_the_folder_free(shapes, tmp_path, settings):
    with pytest.raises(WinnowError, match="cannot take images of"):
        audit(shapes, tmp_path, settings=TINY | settings)
    assert audit(shapes, tmp_path, settings=TINY).samples == 100


def test_the_fitted_head_learns_both_names_of_classes_that_look_like_one(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(label_audit, "same_classes", lambda *_: torch.tensor([0, 0, 2, 3]))
    settings = AS_GIVEN | with_weights("test_resnet", tmp_path) | {"epochs": 0}
    summary = train(shapes, tmp_path / "run", settings=settings)
    assert summary.same_classes == [["blue", "green"]] and summary.test_accuracy > 0.9
