import numpy as np
import pytest
import torch

from tests.tiny import ONE_RANK
from winnow.data_pipelines.index import TRUTH_NO_CLASS, TRUTH_OTHER, TRUTH_UNKNOWN
from winnow.trainer.samples.memorisation import accuracy_by_kind
from winnow.trainer.samples.table import SampleTable


def record_epochs(table, epochs):
    rows = torch.arange(len(table))
    for logits in epochs:
        table.record(rows, torch.ones(len(table), dtype=torch.bool), logits)
        table.settle(ONE_RANK)


@pytest.mark.parametrize("classes", [2, 5, 200])
def test_sparse_evidence_follows_the_dense_average(classes):
    torch.manual_seed(0)
    labels, rows = torch.randint(classes, (300,)), torch.arange(300)
    epochs = 4 * torch.randn(300, classes) + torch.randn(6, 300, classes)
    table = SampleTable(labels, classes)
    record_epochs(table, epochs)
    dense, sparse = epochs.log_softmax(dim=2).mean(dim=0), table.evidence(rows)
    assert torch.allclose(sparse[rows, labels], dense[rows, labels], atol=1e-4)
    assert (sparse.argmax(dim=1) == dense.argmax(dim=1)).float().mean() > 0.95
    assert (sparse.amax(dim=1) - dense.amax(dim=1)).abs().quantile(0.9) < 0.01
    assert torch.allclose(table.loss, -epochs[-1].log_softmax(dim=1)[rows, labels], atol=1e-5)


def test_padding_and_non_finite_scores_leave_no_trace():
    table = SampleTable(torch.tensor([0, 1, 1]), 2)
    logits = torch.tensor([[0.0, 0.0], [9.0, 0.0], [torch.nan, 0.0], [0.0, 9.0]])
    table.record(torch.tensor([0, 1, 2, 0]), torch.tensor([True, False, True, False]), logits)
    table.settle(ONE_RANK)
    assert table.seen.tolist() == [True, False, False]
    assert table.loss[0] == pytest.approx(0.6931, abs=1e-4)


def test_state_does_not_grow_with_the_number_of_classes():
    def size(classes):
        return sum(tensor.nbytes for tensor in SampleTable(torch.zeros(1000), classes).state().values())

    assert size(10) == size(5000)


def test_accuracy_by_kind_of_label():
    truth = np.array([0, 0, 1, 1, 1, TRUTH_OTHER, TRUTH_NO_CLASS, TRUTH_UNKNOWN, 0])
    table, rows = SampleTable(torch.zeros(9), 3), torch.arange(9)
    table.record(rows, rows < 8, torch.eye(3)[[0, 1, 0, 1, 1, 2, 0, 0, 0]])
    table.settle(ONE_RANK)
    assert accuracy_by_kind(table, truth) == {
        "clean": 1 / 2,
        "mislabeled_as_given": 1 / 4,
        "mislabeled_as_true": 2 / 3,
        "out_of_distribution_as_given": 1,
    }
    assert accuracy_by_kind(table, np.full(9, TRUTH_UNKNOWN)) == {}
