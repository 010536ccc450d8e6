import json
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from tests.fake_runs import MARKUP
from tests.tiny import TINY
from winnow import Evaluation, WinnowError, evaluate, pack, train
from winnow.trainer.cli import main
from winnow.trainer.runs.evaluation import measure, wilson_interval
from winnow.trainer.runs.folder import RunFolder


@pytest.fixture
def photos(shapes_folder, tmp_path):
    return shutil.copytree(shapes_folder / "test", tmp_path / "photos")


def test_the_measures_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    classes, truth = list("abcdefgh"), rng.choice(8, 500, p=np.arange(1, 9) / 36)
    scores = rng.normal(size=(500, 8)) + 1.5 * np.eye(8)[truth]
    predicted, keys = scores.argmax(axis=1), list(map(str, range(500)))
    result = measure(classes, keys, [classes[at] for at in truth], np.argsort(-scores)[:, :5], scores.max(1))
    assert result.accuracy == metrics.accuracy_score(truth, predicted)
    assert result.top5_accuracy == metrics.top_k_accuracy_score(truth, scores, k=5)
    assert result.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(truth, predicted))
    precision, recall, *_ = metrics.precision_recall_fscore_support(truth, predicted)
    assert result.per_class == dict(zip(classes, recall, strict=True))
    assert {each.label: each.precision for each in result.classes} == dict(
        zip(classes, precision, strict=True)
    )
    matrix = metrics.confusion_matrix(truth, predicted) * (1 - np.eye(8))
    assert {(pair.label, pair.predicted): pair.images for pair in result.confusions} == {
        (classes[given], classes[other]): matrix[given, other] for given, other in np.argwhere(matrix)
    }
    surest = [row for row in np.argsort(-scores.max(axis=1)) if truth[row] != predicted[row]]
    assert [int(mistake.key) for mistake in result.mistakes] == surest[:48]


@pytest.mark.parametrize(("right", "total"), [(0, 1), (1, 1), (3, 10), (22, 22), (870, 1000)])
def test_the_interval_is_wilsons(right, total):
    expected = binomtest(right, total).proportion_ci(method="wilson")
    assert wilson_interval(right, total) == pytest.approx(tuple(expected))


def test_a_source_with_splits_is_measured_on_its_test_split(colour_run, shapes_folder, shapes):
    accuracy = RunFolder(colour_run).read_summary().test_accuracy
    for source in (shapes_folder, shapes):
        result = evaluate(colour_run, source)
        assert (result.split, result.images, result.accuracy, result.trained_on) == ("test", 22, accuracy, 0)
    everything = evaluate(colour_run, shapes_folder, split="all")
    assert (everything.images, everything.trained_on) == (122, 100)
    with pytest.raises(WinnowError, match="has only test, train"):
        evaluate(colour_run, shapes, split="val")


def test_only_what_the_model_learnt_from_counts_as_trained_on(shapes_folder, tmp_path):
    source, run, dropped = shapes_folder / "train", tmp_path / "run", tmp_path / "labels.csv"
    dropped.write_text("key,label\nblue/0.jpg,\n")
    summary = train(source, run, method="ce", labels=dropped, settings=TINY | {"epochs": 1})
    shutil.rmtree(run / "dataset")
    shrunk = pack(source, tmp_path / "shrunk", short_side=34).folder
    assert evaluate(run, source).trained_on == 99 - summary.held_out.images < 99
    # Other images have the same keys.
    assert evaluate(run, shapes_folder / "test").trained_on == 0
    assert evaluate(run, shrunk).trained_on == 99 - summary.held_out.images


def test_a_run_reports_the_same_for_its_best_epoch(shapes_folder, photos, tmp_path):
    (photos / "blue/0.jpg").rename(photos / "red/0.jpg")
    data = pack(shapes_folder / "train", tmp_path / "packed", test=photos, val=shapes_folder / "test").folder
    run = RunFolder(tmp_path / "run")
    for _ in ("trained", "resumed after its last epoch"):
        run.summary.unlink(missing_ok=True)
        summary = train(data, run.path, method="ce", settings=TINY | {"epochs": 2})
        kept, again = (
            Evaluation.model_validate_json(run.test_evaluation.read_text()),
            evaluate(run.path, data),
        )
        assert kept.accuracy == summary.test_accuracy < 1
        assert (kept.classes, kept.confusions, kept.top5_accuracy) == (again.classes, again.confusions, 1)
        section = run.report.read_text().partition('<section id="measures">')[2].partition("</section>")[0]
        assert section.count("data:image/jpeg") == len(again.mistakes) and "red/0.jpg" in section


def test_an_untidy_table(colour_run, photos, tmp_path, capsys):
    (photos / "broken.jpg").write_text("<html>")
    rows = {
        "blue/0.jpg": "Blue",
        "blue/4.jpg": "red",
        "red/2.jpg": "red",
        "green/1.jpg": MARKUP,
        "green/5.jpg": "",
        "green/9.jpg": "-1",
        "green/13.jpg": "Not sure",
        "broken.jpg": "red",
        "gone.jpg": "red",
    }
    table, out = tmp_path / "table.csv", tmp_path / "out"
    table.write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in rows.items()))
    command = ["evaluate", colour_run, table, "--images", photos, "--unlabelled", "not sure", "--out", out]
    assert main(list(map(str, command))) == 0
    result = json.loads((out / "evaluation.json").read_text())
    assert (result["accuracy"], result["known_class_accuracy"]) == (2 / 4, 2 / 3)
    assert result["per_class"] == {"blue": 1, "red": 0.5, MARKUP: 0}
    assert [mistake["key"] for mistake in result["mistakes"]] == ["blue/4.jpg", "green/1.jpg"]
    assert list(result["left_out"]) == list(rows)[4:]
    page = (out / "evaluation.html").read_text()
    assert page.count("data:image/jpeg") == 2 and MARKUP not in page and "&lt;/script&gt;" in page
    assert "lacks their classes" in capsys.readouterr().out
    with pytest.raises(WinnowError, match="no column 'kind'"):
        evaluate(colour_run, table, label_column="kind")


def test_one_class_is_enough_if_the_model_has_it(colour_run, photos):
    for name in ("blue", "green", "yellow"):
        shutil.rmtree(photos / name)
    result = evaluate(colour_run, photos)
    assert (result.per_class, result.balanced_accuracy, result.split) == ({"red": 1}, 1, None)
    with pytest.raises(WinnowError, match="folder that holds the class folders"):
        evaluate(colour_run, photos / "red")
    (photos / "red").rename(photos / "crimson")
    with pytest.raises(WinnowError, match="the model has none of them"):
        evaluate(colour_run, photos)


@pytest.mark.parametrize("name", ["evaluation.json", "evaluation.html"])
def test_it_replaces_its_own_files_until_they_are_edited(colour_run, photos, name):
    out = photos / "results"
    assert evaluate(colour_run, photos, out).per_class == evaluate(colour_run, photos, out).per_class
    (out / name).write_text("mine")
    before = {file: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(WinnowError, match=f"{name} exists"):
        evaluate(colour_run, photos, out)
    with pytest.raises(WinnowError, match="takes a folder"):
        evaluate(colour_run, photos, out / name)
    assert {file: file.read_bytes() for file in out.iterdir()} == before
