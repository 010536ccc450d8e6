"""One patient's or photographer's images stay on one side of every hold-out."""

import numpy as np
import pytest
import torch

from tests.tiny import CPU, ONE_RANK
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Samples as Rows
from winnow.trainer.audit.folds import FoldedRidge
from winnow.trainer.audit.label_audit import Samples, audit_features
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.audit.verdicts import judge
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.training.groups import joined_groups
from winnow.trainer.training.hold_outs import lent_by_val, with_val_from_train


def features_of(truth, groups, group_spread):
    rng = np.random.default_rng(0)
    classes, people = (rng.normal(size=(numbers.max() + 1, 32))[numbers] for numbers in (truth, groups))
    return classes + group_spread * people + 0.7 * rng.normal(size=classes.shape)


def flagged(features, labels, groups=None):
    rows = torch.arange(len(labels))
    together = None if groups is None else torch.tensor(groups)
    samples = Samples(torch.tensor(labels), rows * 0, rows, together=together)
    audit = audit_features(features, samples, int(labels.max()) + 1, ONE_RANK)
    assert audit.can_judge
    return judge(audit.posterior, labels).verdict > 0


def rows_of(labels, digests=None):
    ids = np.arange(len(labels))
    return Rows(ids, labels, *[ids] * 4, ids if digests is None else digests, ids, ids)


def held_for_val(labels, groups, share, digests=None, seed=0):
    rows = rows_of(labels, digests)
    return np.isin(
        rows.id, with_val_from_train({"train": rows, "val": rows[:0]}, groups, share, seed)["val"].id
    )


def test_groups_are_joined_through_any_chain():
    assert joined_groups(np.array([7, 7, 8, 8, 9]), np.array([1, 2, 2, 3, 7])).tolist() == [0, 0, 0, 0, 1]


def test_a_folds_scores_equal_a_refit_without_it():
    torch.manual_seed(0)
    features, labels, folds = (
        torch.randn(40, 5).half().float(),
        torch.randint(3, (40, 1)),
        torch.arange(40) % 4,
    )
    soft, basis = SoftLabels(labels, torch.ones(40, 1)), torch.randn(5, 5)
    with FeatureFile(5, CPU) as file:
        file.append(torch.arange(40), features)
        ridge = FoldedRidge(file, folds >= 0, torch.tensor([0.5]), ONE_RANK, basis, folds)
        moments = ridge.moments(soft, 3)
        ((_, scores),) = ridge.held_out_scores(moments, 0, soft)
    design = torch.cat([features @ basis, torch.ones(40, 1)], dim=1)
    penalty = torch.diag(torch.tensor([1.0] * 5 + [0.0])) * 0.5 * design.var(dim=0, correction=0).sum()
    others, targets = design[folds != 1], soft.dense(torch.arange(40), 3)[folds != 1]
    refit = torch.linalg.solve(others.T @ others + penalty, others.T @ targets)
    assert torch.allclose(scores[folds == 1] + moments.means, design[folds == 1] @ refit, atol=1e-3)


def test_a_group_cannot_vouch_for_its_own_wrong_labels():
    groups = np.arange(800) // 10
    truth, wrong = groups % 4, groups < 8
    features, labels = features_of(truth, groups, 1.2), (truth + wrong * (1 + groups // 4)) % 4
    together = flagged(features, labels, groups)
    assert flagged(features, labels)[wrong].mean() < 0.5
    assert together[wrong].mean() > 0.8
    assert together[~wrong].mean() < 0.03


@pytest.mark.parametrize("noise", [0.0, 0.4])
@pytest.mark.parametrize("layout", ["one class", "every class", "all images"])
def test_a_group_that_holds_a_whole_class_does_not_make_it_look_wrong(layout, noise):
    rng, truth = np.random.default_rng(1), np.arange(480) % 6
    groups = {
        "one class": (truth > 0) * (1 + np.arange(480) // 24),
        "every class": truth,
        "all images": truth * 0,
    }
    labels = (truth + rng.integers(1, 6, 480) * (rng.random(480) < noise)) % 6
    found = flagged(features_of(truth, groups[layout], 0.3), labels, groups[layout])
    assert (found == (labels != truth))[truth == 0].mean() > 0.95
    assert (found == (labels != truth)).mean() > 0.95


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("one_class_each", [True, False])
def test_val_takes_whole_groups_and_copies_and_about_its_share(one_class_each, seed):
    rng = np.random.default_rng(seed)
    groups = np.where(np.arange(2000) < 1500, rng.integers(100, size=2000), 100 + np.arange(2000))
    labels, digests = groups % 5 if one_class_each else rng.integers(5, size=2000), np.arange(2000)
    digests[-200:] = digests[-400:-200]
    held = held_for_val(labels, groups, 0.2, digests, seed)
    for numbers in (groups, digests):
        assert not set(numbers[held]) & set(numbers[~held])
    assert np.allclose(np.bincount(labels, held) / np.bincount(labels), 0.2, atol=0.04)
    lent = lent_by_val(rows_of(labels), groups, 100, seed)
    assert lent.any()
    assert not set(groups[lent]) & set(groups[~lent])


def test_val_never_takes_a_class_whole():
    labels = np.arange(100) // 25
    groups = np.where(labels == 0, 0, np.arange(100) // 5)
    assert 0 not in labels[held_for_val(labels, groups, 0.6)]
    with pytest.raises(WinnowError, match="no whole group"):
        held_for_val(labels, labels, 0.6)
