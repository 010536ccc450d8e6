"""Which images a run draws, and which it sets aside."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import winnow
from tests.method_runs import SETTINGS, train_case
from tests.test_methods import Crash, after_step, assert_same, crash
from tests.tiny import ONE_RANK
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading.order import BLOCK, Plan, balanced_draws, shuffled_plan
from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.models.passes import Passes
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runs.decisions import BY_REVIEWER, DECIDED_BY
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.training.data import load_data

BALANCED = {"data.balance_classes": True, "data.held_out_share": 0.0, "noise.rate": 0.0, "epochs": 2}
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
class_sizes = st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any)


def labels_of(sizes):
    return keyed_rng(0).permutation(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))


@pytest.fixture(scope="module")
def uneven(shapes_folder, tmp_path_factory):
    """25 blue training images, 2 of each other class, and 22 in val."""
    source = shutil.copytree(shapes_folder, tmp_path_factory.mktemp("uneven") / "source")
    (source / "test").rename(source / "val")
    for name in ("green", "red", "yellow"):
        for file in sorted((source / "train" / name).iterdir())[2:]:
            file.unlink()
    return winnow.pack(source, source.parent / "packed").folder


@quick
@given(class_sizes, st.integers(1, 5))
def test_classes_are_drawn_equally_and_their_images_in_turn(sizes, epochs):
    labels = labels_of(sizes)
    draws = [balanced_draws(labels, 0, epoch) for epoch in range(epochs)]
    times = np.bincount(np.concatenate(draws), minlength=len(labels))
    for label in np.unique(labels):
        assert {(labels[rows] == label).sum() for rows in draws} == {
            -(-len(labels) // np.count_nonzero(sizes))
        }
        assert np.ptp(times[labels == label]) <= 1


@quick
@given(class_sizes, st.integers(1, 40), st.sampled_from([1, BLOCK]), st.integers(1, 5))
def test_one_rank_scores_each_drawn_image_once(sizes, batch, block, ranks):
    rows = balanced_draws(labels_of(sizes), 0, 0)
    order = shuffled_plan(len(rows), batch, block, keyed_rng(0))
    plan, share = Plan(rows[order.rows], order.counted).with_repeats_marked(), -(-batch // ranks)
    parts = [plan.for_lanes(np.arange(share) + rank * share) for rank in range(ranks)]
    assert sorted(np.concatenate([part.rows[part.counted] for part in parts])) == sorted(rows)
    assert sorted(np.concatenate([part.rows[part.counted & ~part.again] for part in parts])) == sorted(
        {*rows}
    )


def test_a_balanced_epoch_keeps_the_storage_order_and_spreads_its_repeats():
    assert balanced_draws(labels_of([50, 50]), 0, 3).tolist() == list(range(100))
    rows = balanced_draws(labels_of([7000, 2500, 500]), 0, 0)
    assert (np.diff(rows) == 0).mean() < 0.01


def test_a_sample_that_was_scored_but_not_drawn_keeps_its_columns():
    table, rows, logits = SampleTable(torch.zeros(3), 2, ["own"]), torch.arange(3), torch.zeros(3, 2)
    for value, drawn in ((1.0, [True, True, False]), (2.0, [True, False, False])):
        table.record(rows, torch.tensor(drawn), logits, torch.full((3, 1), value))
        table.record(rows, rows >= 0, logits)
        table.settle(ONE_RANK, torch.tensor(drawn))
    assert table.column("own").tolist() == pytest.approx([2, 1, np.nan], nan_ok=True)


def test_a_balanced_run_scores_every_image_once_an_epoch_at_most_and_resumes_exactly(uneven, tmp_path):
    settings, recorded = BALANCED | {"checkpoint.every_steps": 3}, []

    def watch(trainer):
        record = trainer.table.record
        trainer.table.record = trainer.engine._record = lambda rows, mask, *rest: (
            recorded.extend(rows[mask]),
            record(rows, mask, *rest),
        )

    unbroken = train_case(uneven, tmp_path / "unbroken", "ce+snscl", settings, watch)
    # Of the 25, 16 are drawn in two epochs, and the others are scored at the end.
    expected = [1 if label == 0 else 2 for label in unbroken.table.labels]
    assert np.bincount(recorded).tolist() == unbroken.table.settled.observations[:-1].tolist() == expected

    with pytest.raises(Crash):
        train_case(uneven, tmp_path / "broken", "ce+snscl", settings, lambda t: after_step(t, 4, crash))
    assert_same(train_case(uneven, tmp_path / "broken", "ce+snscl", settings).state(), unbroken.state())


def test_the_hold_out_takes_a_share_of_each_class_and_no_injected_noise(shapes):
    dataset = Dataset(shapes)
    data = load_data(dataset, load_recipe(None, SETTINGS | {"data.val_share": 0.2}))
    val, packed = data.splits["val"], dataset.samples()
    assert np.bincount(val.label).tolist() == [5] * 4
    assert (val.label == packed.label[val.id]).all()
    assert sorted([*val.id, *data.train.id]) == sorted(dataset.samples("train").id)
    assert (data.train.label != data.truth).sum() == 24
    assert len(load_data(dataset, load_recipe(None, {"data.val_share": 0.999})).train) == 4


@pytest.mark.parametrize(
    ("settings", "lent"),
    [
        ({"method": "ce"}, 0),
        ({"method": "mlc"}, 12),
        ({"method": "mw-net+snscl", "mw_net.per_class_from_val": 1}, 4),
    ],
)
def test_only_a_meta_learner_takes_from_val_and_at_most_half(uneven, settings, lent):
    data = load_data(Dataset(uneven), load_recipe(None, settings))
    assert len(data.trusted) == lent
    assert sorted([*data.trusted.id, *data.validation.id]) == sorted(data.splits["val"].id)


def review_of(dataset, classes, file):
    """A reviewer has settled seven images of each of these classes. The audit has changed another."""
    train = dataset.samples("train")
    settled = np.concatenate([train.id[train.label == label][:7] for label in classes])
    ids = [*settled, np.setdiff1d(train.id, settled)[0]]
    labels = [dataset.manifest.classes[train.label[train.id == id][0]] for id in ids]
    deciders = [BY_REVIEWER] * len(settled) + ["audit"]
    pq.write_table(pa.table({"key": dataset.keys.take(ids), "label": labels, DECIDED_BY: deciders}), file)
    return settled


@pytest.mark.parametrize(("method", "classes", "each"), [("mlc", 3, 5), ("mlc", 2, 0), ("ce", 3, 0)])
def test_a_review_of_most_classes_lends_trusted_images(shapes, tmp_path, method, classes, each):
    dataset, file = Dataset(shapes), tmp_path / "labels.parquet"
    settled = review_of(dataset, range(classes), file)
    data = load_data(dataset, load_recipe(None, {"method": method, "data.labels": str(file)}))
    assert np.bincount(data.trusted.label, minlength=classes).tolist() == [each] * classes
    assert set(data.trusted.id) <= set(settled) <= set(data.train.id)


def test_a_meta_learner_says_that_it_trusts_a_review(shapes, tmp_path, caplog):
    review_of(Dataset(shapes), range(4), tmp_path / "labels.parquet")
    settings = SETTINGS | {"epochs": 2, "noise.kind": "none", "noise.rate": 0.0}
    winnow.train(
        shapes, tmp_path / "run", method="mlc", labels=tmp_path / "labels.parquet", settings=settings
    )
    assert "mlc takes as right the labels of 20 reviewed training images" in caplog.text


def test_reviewed_images_that_a_method_trusts_do_not_measure_it(shapes, tmp_path):
    review_of(Dataset(shapes), range(4), file := tmp_path / "labels.parquet")
    settings = {"epochs": 1, "noise.kind": "none", "noise.rate": 0.0, "data.held_out_share": 0.4}
    trainer = train_case(shapes, tmp_path / "run", "mlc", settings | {"data.labels": str(file)})
    data, held_out = trainer.job.data, trainer.method.context.held_out.numpy()
    assert held_out.any()
    assert set(data.trusted.id).isdisjoint(data.train.id[held_out])


def test_a_meta_learner_says_what_it_took_and_is_not_measured_on_it(shapes, tmp_path, caplog, monkeypatch):
    measured, settings = [], SETTINGS | {"data.val_share": 0.2, "epochs": 2}
    accuracy = Passes.accuracy
    monkeypatch.setattr(Passes, "accuracy", lambda *all: (measured.append(len(all[2])), accuracy(*all))[1])
    assert winnow.train(shapes, tmp_path, method="mw-net", settings=settings).samples == 80
    assert "mw-net learns from 12 images of val" in caplog.text
    assert measured == [8, 8]
    assert RunFolder(tmp_path).read_metrics()[-1].train_accuracy.keys() == {
        "clean",
        "mislabeled_as_given",
        "mislabeled_as_true",
    }

    winnow.export(tmp_path, labels=tmp_path / "all.parquet", apply="reviewed")
    exported = pq.read_table(tmp_path / "all.parquet")
    assert (len(exported), exported["label"].null_count) == (100, 0)
