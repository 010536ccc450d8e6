"""The audit's mathematics, on made-up features."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.tiny import CPU, ONE_RANK
from winnow import WinnowError, find_label_issues
from winnow.data_pipelines.index import TRUTH_NO_CLASS
from winnow.trainer.audit import neighbours
from winnow.trainer.audit.class_findings import same_classes
from winnow.trainer.audit.evidence import Evidence
from winnow.trainer.audit.label_audit import Samples, audit_features, audit_table
from winnow.trainer.audit.ridge import Ridge
from winnow.trainer.audit.scoring import calibration_error, score_detection
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.audit.verdicts import Verdicts, judge
from winnow.trainer.models.feature_file import FeatureFile, temporary_array
from winnow.trainer.runs.folder import VERDICTS
from winnow.trainer.samples.table import SampleTable


def clusters(truth, spread=1.0, width=32):
    rng = np.random.default_rng(0)
    return rng.normal(size=(truth.max() + 1, width))[truth] + spread * rng.normal(size=(len(truth), width))


def audit_of(features, labels, sets=None, known=None):
    sets = np.zeros_like(labels) if sets is None else sets
    samples = Samples(torch.tensor(labels), torch.tensor(sets), torch.arange(len(labels)), known)
    return audit_features(features, samples, int(labels.max()) + 1, ONE_RANK)


def verdicts_for(features, labels):
    return judge(audit_of(features, labels).posterior, labels)


def flagged_in(table):
    return table["verdict"].to_numpy() != "clean"


def test_held_out_scores_equal_a_refit_without_the_sample(monkeypatch):
    monkeypatch.setattr("winnow.trainer.audit.ridge._BAND", 2)
    torch.manual_seed(0)
    features, labels = torch.randn(30, 5).half().double(), torch.randint(3, (30, 1))
    soft = SoftLabels(labels, torch.ones(30, 1))
    with FeatureFile(5, CPU) as file:
        file.append(torch.arange(30), features)
        ridge = Ridge(file, torch.ones(30, dtype=torch.bool), torch.tensor([0.5]), ONE_RANK)
        moments = ridge.moments(soft, 3)
        ((_, scores),) = ridge.held_out_scores(moments, 0, soft)
    design, targets = (
        torch.cat([features, torch.ones(30, 1)], dim=1),
        soft.dense(torch.arange(30), 3).double(),
    )
    penalty = torch.diag(torch.tensor([1.0] * 5 + [0.0])) * 0.5 * features.var(dim=0, correction=0).sum()
    refit = torch.linalg.solve(design[1:].T @ design[1:] + penalty, design[1:].T @ targets[1:])
    assert torch.allclose(scores[0] + moments.means, (design[0] @ refit).float(), atol=1e-4)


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


def test_a_class_of_five_images_keeps_its_labels_but_for_an_odd_one():
    truth = np.r_[np.arange(1000) % 4, [4] * 5]
    assert (verdicts_for(clusters(truth, 1.5), truth).verdict[truth == 4] == 0).sum() >= 4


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
    monkeypatch.setattr("winnow.trainer.audit.noise_model._FITTED_SAMPLES", 1000)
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


def test_a_sample_of_features_is_spread_over_the_rows_that_may_be_drawn():
    rows = torch.arange(20_000)
    with FeatureFile(1, CPU) as file:
        file.append(rows, (rows % 1000)[:, None])
        drawn, features = file.sample(rows >= 5000)
    assert torch.equal(features[:, 0].long(), drawn % 1000)
    assert (drawn // 5000).bincount().tolist() == pytest.approx([0] + [4096 / 3] * 3, rel=0.1)


@pytest.mark.parametrize("rows", [1, 10_000])
def test_a_full_temporary_folder_is_named(monkeypatch, rows):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(WinnowError, match=r"No space left.*TMPDIR"), FeatureFile(4, CPU) as file:
        file.append(torch.arange(rows), torch.ones(rows, 4))
    with pytest.raises(WinnowError, match=r"No space left.*TMPDIR"):
        temporary_array((rows, 4), np.float16)


def test_detection_scores_by_hand():
    clean = np.array([0.9, 0.2, 0.1, 0.7, 0.0])
    verdicts = Verdicts(np.array([0, 1, 1, 0, 1]), np.array([0, 1, 1, 0, 1]), clean, clean, 1 - clean)
    scores = score_detection(verdicts, np.zeros(5, int), np.array([0, 0, 1, TRUTH_NO_CLASS, -1]))
    assert (scores.known, scores.precision, scores.recall, scores.f1, scores.auroc) == (
        4,
        0.5,
        0.5,
        0.5,
        0.75,
    )
    assert calibration_error(np.full(4, 0.75), np.array([True, False, True, False])) == 0.25


@pytest.mark.parametrize("copies", [1, 5, 12])
def test_copies_do_not_vouch_for_each_other(copies):
    rng, truth = np.random.default_rng(1), np.arange(240) % 8
    labels = (truth + (np.arange(240) % 9 == 3) * rng.integers(1, 8, 240)) % 8
    rows = np.repeat(np.arange(240), 1 + copies)
    features = clusters(truth, width=128)[rows] + 0.1 * rng.normal(size=(len(rows), 128))
    table = find_label_issues(features, labels[rows])
    assert np.array_equal(flagged_in(table), (labels != truth)[rows])
    assert np.array_equal(np.unique(table["copy_group"], return_inverse=True)[1], rows)


def test_a_large_set_is_searched_in_cells_and_its_copies_are_still_found(monkeypatch):
    monkeypatch.setattr(neighbours, "_EXACT_UP_TO", 500)
    monkeypatch.setattr(neighbours, "_IMAGES_A_CELL", 100)
    features = clusters(np.arange(2000) % 50)
    features[1900:] = features[:100] + 0.1 * np.random.default_rng(1).normal(size=(100, 32))
    found = neighbours.nearest_neighbours(features, torch.arange(2000), ONE_RANK)
    assert (found.rows[1900:] == torch.arange(100)[:, None]).any(dim=1).float().mean() > 0.95


@pytest.mark.parametrize(("classes", "batch"), [(2, 2), (3, 10), (12, 20)])
def test_a_batch_misfiled_into_one_class_is_found(classes, batch):
    truth = np.r_[np.arange(30 * classes) % classes, [1] * batch]
    labels = np.r_[truth[:-batch], [0] * batch]
    verdicts = verdicts_for(clusters(truth, 0.7, 128), labels)
    assert np.array_equal(verdicts.suggested, truth)


def test_a_lone_stray_is_of_no_class():
    labels = np.arange(600) % 6
    table = find_label_issues(clusters(np.r_[labels[:-1], 6], 0.7, 256), labels)
    assert table["verdict"].to_pylist() == ["clean"] * 599 + ["out_of_distribution"]


def test_two_names_for_one_thing_are_reported_and_not_flagged():
    truth = np.arange(400) % 8
    labels = np.where(np.arange(400) % 16 == 3, 8, truth)
    audit = audit_of(clusters(truth, width=128), labels)
    verdicts = judge(audit.posterior, labels)
    assert audit.same_classes == [[3, 8]] and not audit.double_classes
    assert not verdicts.verdict.any() and np.array_equal(verdicts.suggested, labels)


def test_a_class_that_lost_half_its_labels_is_not_one_with_the_class_that_fills_its_place():
    truth, labels = np.repeat([[0, 0, 1, 1, 2], [0, 1, 1, 2, 2]], [18, 12, 8, 8, 30], axis=1)
    classes = (torch.tensor(labels)[:, None] + torch.arange(3)) % 3
    # What is left of class 1 narrowly loses to class 2, which has its other half.
    scores = torch.tensor([[0.6, 0.4, 0], [0, 0.45, 0.55], [0, 0, 1]])[truth].gather(1, classes)
    evidence = Evidence(classes, torch.cat([scores, torch.zeros(76, 2)], dim=1), torch.ones(76))
    assert same_classes(clusters(truth, 0.7, 128), torch.arange(76), evidence, 3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("truth", [np.arange(360) % 9, np.repeat([0, 1, 2, 8], [20, 20, 200, 200])])
def test_a_class_that_is_really_two_is_reported_with_its_halves(truth):
    audit = audit_of(clusters(truth, width=128), np.where(truth == 8, 2, truth))
    ((label, first, second),) = audit.double_classes
    assert label == 2 and not audit.same_classes
    assert sorted([set(truth[first]), set(truth[second])], key=min) == [{2}, {8}]


def test_the_labels_of_another_set_are_judged_and_teach_nothing():
    rng, truth = np.random.default_rng(1), np.arange(600) % 6
    sets = (np.arange(600) >= 400).astype(np.int64)
    labels, features = (truth + (rng.random(600) < 0.1)) % 6, clusters(truth)
    first = audit_of(features, labels, sets).posterior
    assert np.array_equal(judge(first, labels).suggested[400:], truth[400:])
    second = audit_of(features, np.r_[labels[:400], rng.permutation(labels[400:])], sets).posterior
    assert torch.equal(first.probabilities[:400], second.probabilities[:400])


def test_a_persons_word_overrules_the_evidence():
    truth = np.arange(300) % 3
    labels, known = np.r_[1, truth[1:]], torch.tensor([1, 2] + [-1] * 298)
    verdicts = judge(audit_of(clusters(truth), labels, known=known).posterior, labels)
    assert verdicts.suggested[:2].tolist() == [1, 2] and verdicts.clean_probability[:2].tolist() == [1, 0]


def test_features_that_know_nothing_say_so(caplog):
    labels = np.arange(300) % 3
    with caplog.at_level(logging.WARNING, "winnow"):
        assert not flagged_in(find_label_issues(clusters(labels, 1000), labels)).any()
    assert "Cannot tell" in caplog.text


@pytest.mark.parametrize("none", [None, "Not sure"])
def test_unlabelled_rows_get_a_suggestion_and_no_label_moves_to_them(none):
    truth = np.arange(200) % 4
    names = np.array(list("abcd"), dtype=object)[truth]
    labels = np.where(np.arange(200) % 5 == 0, none, names)
    table = find_label_issues(clusters(truth), labels, unlabelled=none)
    assert table["suggested_label"].to_pylist() == names.tolist()
    assert table["given_label"].to_pylist() == labels.tolist()


@pytest.mark.parametrize("none", [None, "Not sure"])
def test_an_unlabelled_row_without_features_gets_no_suggestion(none):
    truth = np.arange(60) % 2
    features = clusters(truth) * (np.arange(60) > 0)[:, None]
    table = find_label_issues(features, [none, none, *"ab" * 29], unlabelled=none)
    assert table["verdict"][:2].to_pylist() == ["clean", "mislabeled"]
    assert table["suggested_label"][:2].to_pylist() == [none, "b"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (torch.tensor(x, requires_grad=True), torch.tensor(y)),
        lambda x, y: (pd.DataFrame(x), pd.Series(y, dtype="category")),
        lambda x, y: (1000 * x[:, ::-1], y.astype(np.uint8)),
    ],
)
def test_features_and_labels_may_be_any_kind_of_array(wrap):
    truth = np.arange(90) % 3
    table = find_label_issues(*wrap(clusters(truth), np.r_[1, truth[1:]]))
    assert table["suggested_label"].to_pylist() == truth.tolist()


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (np.ones((3, 2)), [0, 1], "3 rows of features, but 2 labels"),
        (np.ones(3), [0, 1, 0], "shape"),
        ([[1, 2], [3]], [0, 1], "differ in length"),
        ([[1, 2], [3, np.nan]], [0, 1], "Row 1"),
        (np.ones((2, 2)), ["a", "a"], "two classes"),
        (np.ones((2, 2)), np.eye(2), "one name or one number"),
        (np.ones((2, 2)), ["a", 1], "one name or one number"),
    ],
)
def test_bad_arrays_are_refused(features, labels, message):
    with pytest.raises(WinnowError, match=message):
        find_label_issues(features, labels)


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_a_handful_of_images_is_left_alone(rows):
    labels = np.arange(rows) % 2
    table = find_label_issues(clusters(labels), labels)
    assert not flagged_in(table).any() and np.isfinite(table["clean_probability"]).all()


@pytest.mark.parametrize("has_memorised", [False, True])
def test_trainings_own_evidence_cannot_judge_labels_that_it_has_memorised(has_memorised):
    truth = torch.arange(600) % 6
    labels = (truth + (torch.arange(600) % 7 == 0) * (1 + torch.arange(600) % 5)) % 6
    noise = torch.randn(600, 6, generator=torch.Generator().manual_seed(0))
    table = SampleTable(labels, 6)
    logits = 8 * torch.eye(6)[labels if has_memorised else truth] + noise
    table.record(torch.arange(600), torch.ones(600, dtype=torch.bool), logits)
    table.settle(ONE_RANK)
    audit = audit_table(table, False, ONE_RANK)
    assert audit.can_judge != has_memorised
    assert judge(audit.posterior, labels.numpy()).suggested.tolist() == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("forgotten", [1, 10])
def test_a_few_doubts_do_not_show_that_training_can_judge(forgotten):
    truth, rows = torch.arange(3000) % 10, torch.arange(3000)
    labels = (truth + (rows % 13 < 5)) % 10
    learnt = torch.where(rows < 13 * forgotten, torch.where(rows % 13 == 0, truth, labels), labels)
    noise = 0.7 * torch.randn(3000, 10, generator=torch.Generator().manual_seed(0))
    table = SampleTable(labels, 10)
    table.record(rows, rows >= 0, 6 * torch.eye(10)[learnt] + noise)
    table.settle(ONE_RANK)
    audit = audit_table(table, False, ONE_RANK)
    assert judge(audit.posterior, labels.numpy()).verdict.any() and not audit.can_judge


def test_trainings_lean_towards_the_given_labels_is_taken_out():
    truth = torch.arange(900) % 6
    labels = (truth + (torch.arange(900) % 5 < 2) * (1 + torch.arange(900) % 4)) % 6
    noise = 0.3 * torch.randn(900, 6, generator=torch.Generator().manual_seed(0))
    table = SampleTable(labels, 6)
    logits = 2 * torch.eye(6)[truth] + 1.5 * torch.eye(6)[labels] + noise
    table.record(torch.arange(900), torch.ones(900, dtype=torch.bool), logits)
    table.settle(ONE_RANK)
    verdicts = judge(audit_table(table, False, ONE_RANK).posterior, labels.numpy())
    assert score_detection(verdicts, labels.numpy(), truth.numpy()).f1 > 0.9


@pytest.mark.parametrize("count", [1, 5, 60])
def test_another_sets_labels_are_judged_though_they_are_few_or_all_wrong(count):
    truth, sets = np.arange(300 + count) % 6, np.r_[[0] * 300, [1] * count]
    labels = (truth + sets) % 6
    assert np.array_equal(
        judge(audit_of(clusters(truth, 0.7), labels, sets).posterior, labels).suggested, truth
    )


def test_a_class_with_no_training_image_is_not_judged():
    truth = np.r_[np.arange(200) % 4, [4] * 10]
    verdicts = judge(audit_of(clusters(truth), truth, (truth == 4).astype(np.int64)).posterior, truth)
    assert not verdicts.verdict[200:].any()


@pytest.mark.parametrize("size", [1, 5])
def test_small_classes_are_neither_copies_nor_strays(size):
    truth = np.r_[np.arange(100) % 20, np.arange(20 * size) % 20 + 20]
    table = find_label_issues(clusters(truth, 0.5, 128), truth)
    assert not flagged_in(table).any() and len(table["copy_group"].unique()) == len(truth)


def test_points_in_a_plane_are_judged_by_their_distances():
    truth = np.arange(600) % 4
    points = np.array([(2, 2), (6, 6), (10, 10), (2, 10)])[truth] + np.random.default_rng(0).normal(
        0, 0.7, (600, 2)
    )
    labels = (truth + (np.arange(600) % 11 == 0)) % 4
    assert (find_label_issues(points, labels)["suggested_label"].to_numpy() == truth).mean() > 0.99


def test_classes_that_swap_many_labels_are_not_one_class():
    truth = np.arange(1600) % 4
    labels = np.where((truth < 2) & (np.random.default_rng(0).random(1600) < 0.4), 1 - truth, truth)
    assert not audit_of(clusters(truth, 0.7, 128), labels).same_classes


@pytest.mark.parametrize(("own", "misfiled"), [(10, 10), (20, 10), (5, 2)])
def test_a_batch_misfiled_into_a_small_class_is_found(own, misfiled):
    truth = np.r_[[0] * 190, [1] * own]
    labels = np.r_[[1] * misfiled, truth[misfiled:]]
    assert np.array_equal(verdicts_for(clusters(truth, 1.2, 128), labels).suggested, truth)


def test_a_test_split_that_the_probe_partly_confuses_keeps_its_labels():
    truth, sets = np.arange(1200) % 12, np.r_[[0] * 600, [1] * 600]
    features, means = clusters(truth, 0.7, 128), clusters(np.arange(12), 0, 128)
    drifted = (sets == 1) & (truth < 6)
    features[drifted] += 0.48 * (means[truth + 6 * (truth < 6)] - means[truth])[drifted]
    audit = audit_of(features, truth, sets)
    assert (audit.posterior.loss[drifted] > np.log(2)).float().mean() > 0.15
    assert (judge(audit.posterior, truth).verdict[600:] > 0).mean() < 0.01


def test_trainings_evidence_is_judged_among_many_classes():
    generator, truth = torch.Generator().manual_seed(0), torch.arange(2400) % 80
    labels = torch.where(torch.arange(2400) % 7 < 3, torch.randint(80, (2400,), generator=generator), truth)
    strength, lean = (2 + 3 * torch.rand(2400, 1, generator=generator) for _ in range(2))
    logits = (1 + strength) * torch.eye(80)[truth] + 0.6 * lean * torch.eye(80)[labels]
    table = SampleTable(labels, 80)
    table.record(
        torch.arange(2400),
        torch.ones(2400, dtype=torch.bool),
        logits + torch.randn(2400, 80, generator=generator),
    )
    table.settle(ONE_RANK)
    verdicts = judge(audit_table(table, False, ONE_RANK).posterior, labels.numpy())
    assert score_detection(verdicts, labels.numpy(), truth.numpy()).f1 > 0.8


@pytest.mark.parametrize("together", [None, torch.arange(90) // 2])
def test_only_long_passes_show_their_progress(together, caplog, monkeypatch):
    truth = np.arange(90) % 3
    samples = Samples(torch.tensor(truth), torch.zeros(90).long(), torch.arange(90), None, together)
    caplog.set_level(logging.INFO, "winnow")
    audit_features(clusters(truth), samples, 3, ONE_RANK)
    assert not caplog.text
    monkeypatch.setattr("winnow.trainer.telemetry.console._SECONDS_BETWEEN_LINES", 0)
    audit_features(clusters(truth), samples, 3, ONE_RANK)
    before_rounds = caplog.text.partition("judging labels")[0]
    for title in ("preparing the probe", "fitting the probe", "learning labels", "scoring images"):
        assert f"{title}: 100%" in before_rounds


def test_the_verdicts_do_not_depend_on_how_many_rows_are_taken_at_once(monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=300)
    features = rng.standard_normal((4, 32))[truth] + rng.standard_normal((300, 32))
    features[-30:], truth[-30:] = features[:30], truth[:30]
    labels = np.where(rng.random(300) < 0.3, (truth + 1) % 4, truth)
    whole = find_label_issues(features, labels)["clean_probability"].to_numpy()
    monkeypatch.setattr("winnow.trainer.audit.soft_labels._GROUPS_AT_ONCE", 40)
    monkeypatch.setattr("winnow.trainer.audit.noise_model._CHUNK", 70)
    in_parts = find_label_issues(features, labels)["clean_probability"].to_numpy()
    assert (whole < 0.5).sum() > 50 and in_parts == pytest.approx(whole, abs=1e-5)
