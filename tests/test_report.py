import base64
import io
import json
import re
import shutil
from html import unescape
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from PIL import Image

from tests.fake_runs import MARKUP, add_copies, change_column, exported_changes, make_dataset, make_run
from winnow import export, pack, report
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.cli import main
from winnow.trainer.report.embedded import fair_share
from winnow.trainer.report.pictures import encode_within
from winnow.trainer.report.run_page import write_report
from winnow.trainer.runs.folder import CopyCounts, Detection, DoubleClass


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data"))


def page_of(run):
    summary = run.read_summary()
    run.summary.unlink()  # as it is when the trainer calls
    write_report(run, summary)
    return run.report.read_text()


def text_of(page, section=None):
    part = re.search(rf'<section id="{section}".*?</section>' if section else "<main>.*</footer>", page, re.S)
    return unescape(" ".join(re.sub("<[^>]*>", " ", part[0]).split()))


def embedded_in(page):
    return json.loads(re.search('<script id="page-data".*?>(.*?)</script>', page)[1])["embedded"]


def pictures_in(page):
    """Of each card; None where the image could not be read."""
    embedded = embedded_in(page)
    urls = [embedded["pictures"][str(card["row"])] for card in embedded["cards"]]
    return [url and Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def test_the_page_opens_with_the_finding_and_shows_the_most_suspect_first(tmp_path, dataset):
    run = make_run(tmp_path, dataset)
    page = page_of(run)
    assert "16 of 40 labels look wrong" in text_of(page)
    assert "In the wrong class 12 In no class 4 Estimated noise 40.0%" in text_of(page)
    assert "share of wrong" not in text_of(page, "charts")  # a second estimate
    rows = read_parquet(run.labels).sort_by("clean_probability").to_pylist()
    suspects = [row for row in rows if row["verdict"] != "clean"]
    assert [card["key"] for card in embedded_in(page)["cards"]] == [row["key"] for row in suspects]
    assert MARKUP not in page
    assert "fit: wrong" in text_of(page, "charts")
    for row, picture in zip(suspects, pictures_in(page), strict=True):
        shown = np.asarray(picture.convert("L"), dtype=float)
        original = np.asarray(Image.open(f"{dataset.manifest.root}/{row['key']}").convert("L"))
        assert np.abs(shown - original).mean() < 15


def test_an_audit_of_two_clean_images(tmp_path):
    dataset = make_dataset(tmp_path, ["a", "b"], images=2)
    run = make_run(tmp_path / "run", dataset, noise=0, epochs=0, mixture=None)
    run.features.unlink()
    page = page_of(run)
    assert "None of the 2 labels looks wrong" in text_of(page)
    assert re.findall('<section id="(.*?)"', page) == ["charts"]


@pytest.mark.parametrize("losses", [[np.nan], [np.nan, 1, np.inf, 2], [0.0], [1e30, 0.5]])
def test_odd_losses_leave_no_hole_in_a_chart(tmp_path, dataset, losses):
    run = make_run(tmp_path, dataset, epochs=1)
    change_column(run, "loss", lambda column: np.resize(losses, len(column)))
    change_column(run, "clean_probability", lambda column: np.full(len(column), np.nan))
    run.metrics.write_text(run.metrics.read_text().replace('"total":3.4', '"total":NaN'))
    lines = re.findall('points="([^"]*)"', page_of(run))
    assert lines
    assert all(re.fullmatch(r"[\d., ]+", line) for line in lines)


def test_damaged_images_and_missing_shards_get_a_placeholder(tmp_path):
    dataset = make_dataset(tmp_path, images=10)
    run = make_run(tmp_path / "run", dataset, noise=1)
    first = dataset.samples()[:1]
    shard = dataset.shard_path(first.shard[0])
    with shard.open("r+b") as file:
        file.seek(first.offset[0] + 20)
        file.write(b"damage")
    assert pictures_in(report([run.path]).read_text()).count(None) == 1
    for shard in dataset.folder.glob("*.tar"):
        shard.unlink()
    assert pictures_in(page_of(run)) == [None] * 10


def test_detection_scores_are_shown(tmp_path, dataset):
    scores = {"precision": 0.5, "recall": 0.25, "f1": 0.333, "calibration_error": 0.02}
    missing = dict.fromkeys(["auroc", "suggestion_accuracy", "out_of_distribution_auroc"])
    detection = Detection(known=40, wrong=32, found=8, flagged=16, **scores, **missing)
    run = make_run(tmp_path, dataset, detection=detection)
    page = page_of(run)
    assert "Precision 50.0% Recall 25.0% F1 33.3% Calibration error" in text_of(page, "detection")


def test_the_first_screen_counts_copies_and_tells_validation_leaks_from_test_leaks(tmp_path):
    dataset = make_dataset(tmp_path, images=20, held_out=1)
    run = make_run(tmp_path / "run", dataset, noise=0)
    val, test = (int(dataset.samples(split).id[0]) for split in ("val", "test"))
    train = dataset.samples("train").id.tolist()
    # Version 0.1.0 gave both kinds of leak one name.
    leaks = [("shared_with_test", [train[0], val]), ("shared_with_test", [train[1], test])]
    add_copies(run, dataset, [*leaks, ("conflicting_labels", train[2:11]), ("copies", train[11:13])])
    page = page_of(run)
    counts = (
        "Groups of copies 4 Shared with the test set 1 Shared with the validation set 1 Conflicting labels 1"
    )
    assert counts in text_of(page)
    assert len(embedded_in(page)["cards"]) == 15


def test_leaks_and_findings_about_classes_are_shown(tmp_path, dataset):
    keys = dataset.keys.to_pylist()
    run = make_run(
        tmp_path,
        dataset,
        test_accuracy_without_leaks=0.5,
        copies=CopyCounts(groups=3, images=6, conflicting_groups=0, leaked={"val": 3, "test": 0}),
        same_classes=[["007", MARKUP]],
        double_classes=[DoubleClass(label=MARKUP, examples=(keys[:2], keys[2:5]))],
    )
    page = page_of(run)
    assert "Without leaks 50.0%" in text_of(page) and MARKUP not in page
    assert re.findall(r"Leak: (\d+ \w+)", text_of(page)) == ["3 validation"]
    assert f"007 and {MARKUP} look like one class. {MARKUP} looks like two" in text_of(page, "class-findings")
    assert list(map(unescape, re.findall('<img src="data:image/jpeg[^"]*" alt="(.*?)"', page))) == keys[:5]


def test_labels_that_cannot_be_judged_get_no_count_no_estimate_and_no_change(tmp_path, dataset):
    run, other = (
        make_run(tmp_path / "a", dataset, can_judge=False),
        make_run(tmp_path / "b", dataset, noise=0.2),
    )
    text = text_of(report(run.path).read_text())
    assert "cannot tell" in text and not re.search("looks? (wrong|right)|noise|[Ff]lagged|40.0%", text)
    comparison = report([run.path, other.path], tmp_path / "page.html").read_text()
    assert "40 cannot tell" in text_of(comparison, "results") and 'id="overlap"' not in comparison
    assert exported_changes(run, apply="all") == {}


def test_collapsed_or_broken_features_leave_the_map_out(tmp_path):
    dataset = make_dataset(tmp_path, images=120)
    run = make_run(tmp_path / "run", dataset, noise=0)
    for value in (1, np.nan):
        features = {"sample_id": np.arange(120), "features": np.full((120, 8), value, dtype=np.float16)}
        run.features.write_bytes(safetensors.numpy.save(features))
        assert '<section id="map"' not in report([run.path]).read_text()


def test_a_map_that_cannot_be_drawn_does_not_fail_the_report(tmp_path, monkeypatch, caplog):
    run = make_run(tmp_path / "run", make_dataset(tmp_path, images=120), noise=0)
    features = {"sample_id": np.arange(120), "features": np.eye(120, dtype=np.float16)}
    run.features.write_bytes(safetensors.numpy.save(features))
    monkeypatch.setattr("sklearn.manifold.TSNE.fit_transform", lambda *_: 1 / 0)
    assert '<section id="map"' not in report([run.path]).read_text()
    assert "no map of the images: ZeroDivisionError" in caplog.text


def test_five_thousand_classes_and_many_flags_give_a_bounded_page(tmp_path):
    samples = SimpleNamespace(id=np.arange(50_000), label=np.arange(50_000) % 5000)
    dataset = SimpleNamespace(
        folder=tmp_path / "gone",
        manifest=SimpleNamespace(classes=[f"class {number}" for number in range(5000)], fingerprint="f"),
        keys=pa.array(f"{number}.jpg" for number in samples.id),
        samples=lambda split: samples,
    )
    run = make_run(tmp_path, dataset)
    run.features.unlink()
    page = page_of(run)
    assert "This file holds 2,000 of the 20,000 flagged images" in text_of(page)
    assert len(page.encode()) < 1.5e6


def test_a_picture_that_compresses_badly_still_fits_its_share():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (400, 400, 3), dtype=np.uint8) * 255)
    noise.info["comment"] = b"x" * 50_000
    assert len(encode_within(noise, 7000)) <= 7000


def test_one_noisy_class_leaves_room_for_the_others():
    assert fair_share(np.repeat([0, 1], [5000, 10])).tolist() == [*range(1990), *range(5000, 5010)]


def test_a_report_with_images_is_kept_when_the_data_is_gone(tmp_path):
    dataset = make_dataset(tmp_path, images=10)
    run = make_run(tmp_path / "run", dataset)
    before = report([run.path]).read_text()
    shutil.rmtree(dataset.folder)
    assert report([run.path]).read_text() == before
    assert "The data set was not found" in report([run.path], tmp_path / "bare.html").read_text()


def test_a_data_set_that_was_packed_again_lends_no_wrong_pictures(tmp_path, dataset):
    run = make_run(tmp_path, dataset)
    change_column(run, "key", lambda keys: keys.to_pylist()[::-1])
    assert pictures_in(page_of(run)) == [None] * 16


def test_a_comparison_shows_differences_and_overlap(tmp_path, dataset, monkeypatch):
    runs = [
        make_run(tmp_path / "a" / "run", dataset, noise=0.5),
        make_run(tmp_path / "b" / "run", dataset, noise=0.25, model_name=MARKUP),
        make_run(tmp_path / "c" / "audit", make_dataset(tmp_path, images=10), epochs=0),
    ]
    monkeypatch.chdir(tmp_path)
    page = report([run.path for run in runs]).read_text()
    assert page == (tmp_path / "comparison.html").read_text()
    assert "did not all use the same data set" in page and MARKUP not in page
    assert text_of(page, "settings").endswith(f"c/audit model.name resnet18 {MARKUP} resnet18")
    assert text_of(page, "overlap").endswith("Agreement a/run b/run 40 0 10 10 0 50.0%")
    assert "best" not in text_of(page, "results")


def test_a_comparison_marks_the_better_run(tmp_path, dataset):
    runs = [make_run(tmp_path / str(score), dataset, test_accuracy=score).path for score in (0.7, 0.8)]
    results = text_of(report(runs, tmp_path / "page.html").read_text(), "results")
    assert "80.0% best" in results and results.count("best") == 1


def test_audits_before_and_after_a_correction_are_compared_image_by_image(tmp_path, dataset):
    before = make_run(tmp_path / "before", dataset, epochs=0)
    corrected = pack(export(before, apply="all")[0], tmp_path / "corrected")
    after = make_run(tmp_path / "after", corrected, epochs=0, noise=0)
    for run, epochs in ((before, 3), (after, 4)):
        settings = {"out": str(run.path), "epochs": epochs, "data": {"image_size": 32 * epochs}}
        run.config.write_text(json.dumps(settings))
    page = report([before.path, after.path], tmp_path / "page.html").read_text()
    assert "same data set" not in page
    assert text_of(page, "overlap").endswith("before after 36 12 0 12 0 0.0%")
    assert text_of(page, "settings").endswith("before after data.image_size 96 128")


def test_bad_requests_are_refused_and_change_nothing(tmp_path, dataset):
    first, second = (make_run(tmp_path / name, dataset) for name in "ab")
    before = report([first.path]).read_bytes()
    for runs, out, message in [
        ([tmp_path], None, "not a run folder"),
        ([first.path], first.labels, "must end in .html"),
        ([first.path, second.path], first.report, "is the report of the run"),
        ([first.path, first.path], tmp_path / "x.html", "named twice"),
    ]:
        with pytest.raises(WinnowError, match=message):
            report(runs, out)
    first.labels.write_bytes(b"cut short")
    with pytest.raises(WinnowError, match="missing or damaged"):
        report([first.path])
    assert first.report.read_bytes() == before


def test_the_command(tmp_path, dataset, capsys):
    run = make_run(tmp_path, dataset)
    assert main(["report", str(tmp_path)]) == 0
    assert str(run.report) in capsys.readouterr().out
    assert len(pictures_in(run.report.read_text())) == 16
