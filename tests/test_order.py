import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow.data_pipelines.index import Samples
from winnow.data_pipelines.loading.noise import confusion_map, corrupt
from winnow.data_pipelines.loading.order import BLOCK, block_size, sequential_plan, shuffled_plan
from winnow.data_pipelines.randomness import keyed_rng

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@quick
@given(
    st.integers(1, 3000),
    st.integers(1, 70),
    st.sampled_from([1, 5, BLOCK]),
    st.integers(1, 9),
    st.integers(0, 9),
)
def test_ranks_together_take_each_sample_once_in_equally_many_steps(count, batch, block, ranks, seed):
    plan = shuffled_plan(count, batch, block, keyed_rng(seed))
    share = -(-batch // ranks)
    parts = [plan.for_lanes(np.arange(share) + rank * share) for rank in range(ranks)]
    assert {len(part) for part in parts} == {-(-count // batch)}
    assert sorted(np.concatenate([part.rows[part.counted] for part in parts])) == list(range(count))
    assert all(part.rows.min() >= 0 and part.rows.max() < count for part in parts)


@quick
@given(st.integers(1, 500), st.integers(1, 70), st.integers(1, 9))
def test_evaluation_takes_each_sample_once(count, batch, ranks):
    parts = [sequential_plan(count, batch, rank, ranks) for rank in range(ranks)]
    assert len({len(part) for part in parts}) == 1
    assert np.concatenate([part.rows[part.counted] for part in parts]).tolist() == list(range(count))


def test_order_repeats_for_a_key_and_changes_with_the_epoch():
    first, again, second = (shuffled_plan(10_000, 64, BLOCK, keyed_rng(0, epoch)).rows for epoch in (0, 0, 1))
    assert (first == again).all()
    assert (first == second).mean() < 0.01


def test_a_lane_reads_one_stretch_a_window_and_a_batch_spans_the_data():
    rows = shuffled_plan(100_000, 64, BLOCK, keyed_rng(0)).rows
    assert (np.ptp(rows[:BLOCK], axis=0) == BLOCK - 1).mean() > 0.95
    assert np.median(rows[:-1].std(axis=1)) == pytest.approx(100_000 / 12**0.5, rel=0.1)
    assert abs(np.corrcoef(rows[:BLOCK, 0], np.arange(BLOCK))[0, 1]) < 0.6


def test_data_sorted_by_class_is_shuffled_sample_by_sample():
    def samples(labels):
        return Samples(*[labels] * 9)

    labels = np.random.default_rng(0).integers(10, size=60_000)
    assert block_size(samples(labels)) == BLOCK
    assert block_size(samples(np.sort(labels))) == 1
    assert block_size(samples(labels[:500])) == 1


def test_symmetric_noise_changes_the_stated_share_and_never_picks_the_true_label():
    labels = np.arange(3000, dtype=np.int32) % 3
    noisy = corrupt(labels, "symmetric", 0.4, confusion_map(list("abc"), None), keyed_rng(0))
    assert (noisy != labels).sum() == 1200
    assert np.bincount((noisy - labels) % 3)[1] == pytest.approx(600, abs=60)


@pytest.mark.parametrize(("pairs", "expected"), [(None, [1, 2, 0]), ({"c": "b"}, [0, 1, 1])])
def test_asymmetric_noise_follows_the_map(pairs, expected):
    labels = np.arange(3, dtype=np.int32)
    assert (
        corrupt(labels, "asymmetric", 1, confusion_map(list("abc"), pairs), keyed_rng(0)).tolist() == expected
    )
