import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.tiny import CPU, ONE_RANK, TINY, run, train_command
from winnow import WinnowError, audit, predict, train
from winnow.data_pipelines.index import TRUTH_NO_CLASS
from winnow.trainer.audit.noise_model import Posterior
from winnow.trainer.audit.probe import probe
from winnow.trainer.audit.ridge import Ridge, SoftLabels
from winnow.trainer.audit.scoring import calibration_error, score_detection
from winnow.trainer.audit.verdicts import Verdicts, judge
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.runs.folder import VERDICTS
from winnow.trainer.samples.table import SampleTable


def feature_file(features):
    file = FeatureFile(features.shape[1], CPU)
    file.append(torch.arange(len(features)), torch.as_tensor(features))
    return file


def clusters(truth, spread=1.0):
    rng = np.random.default_rng(0)
    return rng.normal(size=(truth.max() + 1, 32))[truth] + spread * rng.normal(size=(len(truth), 32))


def verdicts_for(features, labels):
    table = SampleTable(torch.tensor(labels), int(labels.max()) + 1)
    with feature_file(features) as file:
        probe(file, table, ONE_RANK)
    return judge(table, held_out=True)


def test_held_out_scores_equal_a_refit_without_the_sample():
    torch.manual_seed(0)
    features, labels = torch.randn(30, 5).half().double(), torch.randint(3, (30, 1))
    soft = SoftLabels(labels, torch.ones(30, 1))
    with feature_file(features) as file:
        ridge = Ridge(file, ONE_RANK, 0.5)
        fit = ridge.fit(soft, 3)
        ((_, scores),) = ridge.held_out_scores(fit, soft)
    design, targets = (
        torch.cat([features, torch.ones(30, 1)], dim=1),
        soft.dense(torch.arange(30), 3).double(),
    )
    penalty = torch.diag(torch.tensor([1.0] * 5 + [0.0])) * 0.5 * features.var(dim=0, correction=0).sum()
    refit = torch.linalg.solve(design[1:].T @ design[1:] + penalty, design[1:].T @ targets[1:])
    assert torch.allclose(scores[0] + fit.shares, (design[0] @ refit).float(), atol=1e-4)


@pytest.mark.parametrize("classes", [2, 12])
@pytest.mark.parametrize("kind", ["symmetric", "next class"])
def test_wrong_labels_are_found_with_honest_probabilities(kind, classes):
    rng, truth = np.random.default_rng(1), np.arange(600) % classes
    shift = rng.integers(1, classes, 600) if kind == "symmetric" else 1
    labels = (truth + shift * (rng.random(600) < 0.25)) % classes
    detection = score_detection(verdicts_for(clusters(truth), labels), labels, truth)
    assert detection.f1 > 0.95
    assert detection.suggestion_accuracy > 0.95
    assert detection.calibration_error < 0.04


@pytest.mark.parametrize("spread", [1.0, 2.5, 1000.0], ids=["easy", "hard", "no signal"])
def test_right_labels_are_left_alone_however_little_the_features_say(spread):
    truth = np.arange(600) % 12
    assert (verdicts_for(clusters(truth, spread), truth).verdict > 0).mean() < 0.02


def test_clean_data_in_which_one_class_dominates_is_left_alone():
    truth = np.r_[[0] * 760, np.arange(135) % 9 + 1]
    assert verdicts_for(clusters(truth, 2.0), truth).clean_probability.mean() > 0.98


def test_a_class_too_small_to_judge_is_trusted_by_verdict_and_probability_alike():
    truth = np.arange(400) % 4
    labels = np.r_[4, 5, 5, truth[3:]]  # they look just like the common classes
    verdicts = verdicts_for(clusters(truth), labels)
    assert not verdicts.verdict.any() and verdicts.clean_probability.min() > 0.5


def test_a_rare_class_keeps_its_labels():
    truth = np.r_[np.arange(1000) % 4, [4] * 5]
    assert not verdicts_for(clusters(truth, 1.5), truth).verdict[truth == 4].any()


def test_rare_classes_that_the_features_barely_show_keep_their_labels_among_many_wrong_ones():
    rng, truth = np.random.default_rng(1), np.r_[np.arange(3000) % 7, np.arange(30) % 3 + 7]
    labels = np.where(rng.random(len(truth)) < 0.3, rng.permutation(truth), truth)
    verdicts = verdicts_for(clusters(truth, 2.5), labels)
    right, flagged, rare = labels == truth, verdicts.verdict > 0, labels >= 7
    assert flagged[right & rare].mean() <= 2 * flagged[right & ~rare].mean()
    assert score_detection(verdicts, labels, truth).f1 > 0.7


@pytest.mark.parametrize(("members", "strays"), [(20, 10), (20, 200)])
def test_plainly_wrong_labels_in_a_rare_class_are_still_found(members, strays):
    rng, truth = np.random.default_rng(1), np.r_[np.arange(4000) % 5, [5] * members]
    labels = np.where(rng.random(len(truth)) < 0.1, rng.permutation(truth), truth)
    labels[:strays] = 5
    flagged = verdicts_for(clusters(truth), labels).verdict > 0
    assert flagged[:strays].mean() > 0.75
    assert flagged[(truth == 5) & (labels == 5)].mean() <= 0.1


def test_samples_left_out_of_the_noise_models_fit_are_judged_as_well_as_the_rest(monkeypatch):
    rng, truth = np.random.default_rng(1), np.arange(3000) % 6
    labels = (truth + (rng.random(3000) < 0.25)) % 6
    features = clusters(truth, 2.0)
    whole = verdicts_for(features, labels)
    monkeypatch.setattr("winnow.trainer.audit.noise_model._FIT_SAMPLES", 1000)
    sampled = verdicts_for(features, labels)
    assert 0 < np.abs(sampled.clean_probability - whole.clean_probability).mean() < 0.03
    assert score_detection(sampled, labels, truth).f1 > score_detection(whole, labels, truth).f1 - 0.02


def test_images_of_no_class_are_told_from_wrong_labels():
    rng, cluster = np.random.default_rng(1), np.arange(900) % 15
    outside, flipped = cluster >= 12, (rng.random(900) < 0.15) & (cluster < 12)
    labels = np.where(
        outside, rng.integers(12, size=900), (cluster + flipped * rng.integers(1, 12, 900)) % 12
    )
    names = np.array(VERDICTS)[verdicts_for(clusters(cluster), labels).verdict]
    assert (names[outside] == "out_of_distribution").mean() > 0.8
    assert (names[flipped] == "mislabeled").mean() > 0.9


@pytest.mark.parametrize("rows", [1, 10_000])
def test_a_full_temporary_folder_is_named(monkeypatch, rows):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(WinnowError, match=r"No space left.*TMPDIR"), FeatureFile(4, CPU) as file:
        file.append(torch.arange(rows), torch.ones(rows, 4))


def test_detection_scores_by_hand():
    clean = np.array([0.9, 0.2, 0.1, 0.7, 0.0])
    verdicts = Verdicts(np.array([0, 1, 1, 0, 1]), np.array([0, 1, 1, 0, 1]), clean, 1 - clean)
    scores = score_detection(verdicts, np.zeros(5, int), np.array([0, 0, 1, TRUTH_NO_CLASS, -1]))
    assert (scores.known, scores.precision, scores.recall, scores.f1, scores.auroc) == (
        4,
        0.5,
        0.5,
        0.5,
        0.75,
    )
    assert calibration_error(np.full(4, 0.75), np.array([True, False, True, False])) == 0.25


def test_audit_writes_the_same_table_on_one_rank_and_on_two(shapes, tmp_path):
    settings = {"runtime.precision": "fp32"}
    summary = audit(shapes, tmp_path / "one", settings=TINY | settings)
    result = run(train_command(shapes, tmp_path / "two", "auto", settings | {"audit_only": True}, ranks=2))
    assert result.returncode == 0, result.stderr
    one, two = (pq.read_table(tmp_path / name / "labels.parquet").to_pydict() for name in ("one", "two"))
    assert one["verdict"] == two["verdict"]
    # On 100 easy images, the last bits of the features decide which of them are the anchors.
    assert one["clean_probability"] == pytest.approx(two["clean_probability"], abs=0.15)
    assert summary.method == "audit" and summary.detection.f1 > 0.9
    assert (tmp_path / "one" / "report.html").exists()
    with pytest.raises(WinnowError, match="holds no model"):
        predict(tmp_path / "one", tmp_path)
    with pytest.raises(WinnowError, match="audit_only"):
        train(shapes, tmp_path / "one", settings=TINY | settings)


def test_duplicates_with_other_labels_and_in_the_test_split_are_listed(shapes_folder, tmp_path):
    source = shutil.copytree(shapes_folder, tmp_path / "source")
    shutil.copy(source / "train/blue/0.jpg", source / "train/red/conflict.jpg")
    shutil.copy(source / "train/blue/4.jpg", source / "test/blue/leak.jpg")
    shutil.copy(source / "train/blue/8.jpg", source / "train/blue/harmless.jpg")
    audit(source, tmp_path / "run", settings=TINY | {"noise.kind": "none", "noise.rate": 0})
    found = pq.read_table(tmp_path / "run" / "duplicates.parquet").to_pydict()
    assert dict(zip(found["key"], found["kind"], strict=True)) == {
        "train/blue/0.jpg": "conflicting_labels",
        "train/red/conflict.jpg": "conflicting_labels",
        "train/blue/4.jpg": "shared_with_test",
        "test/blue/leak.jpg": "shared_with_test",
    }


@pytest.mark.parametrize(
    "settings", [{"model.name": "inception_v3"}, {"model.name": "test_vit", "data.start_size": 24}]
)
def test_a_size_that_the_model_cannot_take_is_refused_and_leaves_the_folder_free(shapes, tmp_path, settings):
    with pytest.raises(WinnowError, match="cannot take images of"):
        audit(shapes, tmp_path, settings=TINY | settings)
    assert audit(shapes, tmp_path, settings=TINY).samples == 100


@pytest.mark.parametrize(
    ("probed_rate", "flattens", "verdict"),
    [(0, False, "mislabeled"), (0.2, False, "out_of_distribution"), (0, True, "out_of_distribution")],
)
def test_only_a_probe_or_pnp_calls_an_image_out_of_distribution(monkeypatch, probed_rate, flattens, verdict):
    posterior = Posterior(torch.tensor([[0, 1]]), torch.tensor([[0.1, 0.2, 0.0, 0.7]]), 1.0)
    monkeypatch.setattr("winnow.trainer.audit.verdicts.infer_true_classes", lambda *_: posterior)
    table = SampleTable(torch.tensor([0]), 2)
    table.settled.probed_noise_rate.fill_(probed_rate)
    assert judge(table, False, flattens).verdict.tolist() == [VERDICTS.index(verdict)]
