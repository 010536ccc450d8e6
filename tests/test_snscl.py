"""Each equation of SNSCL, against a value worked by hand or a naive version."""

import math
from collections import deque

import pytest
import torch
import torch.nn.functional as F

from winnow.trainer.methods.base import Batch
from winnow.trainer.methods.snscl.correction import MixtureCorrection, newest_share, sample_weights
from winnow.trainer.methods.snscl.loss import contrastive_loss
from winnow.trainer.methods.snscl.queue import ClassQueue
from winnow.trainer.methods.snscl.settings import SNSCLSettings
from winnow.trainer.methods.snscl.stochastic import StochasticModule, kl_to_unit_gaussian, sample_feature
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.training.state import flatten_state


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correct(labels, classes, epochs):
    """The targets after some epochs of (reliability, predicted class)."""
    table = SampleTable(labels, classes)
    table.settled.observations.fill_(1)
    correction = MixtureCorrection(SNSCLSettings(), table)
    for reliability, predicted in epochs:
        table.reliability = reliability.clone
        table.settled.predicted[:-1] = predicted
        correction.update()
    return correction.targets(
        Batch(None, torch.arange(len(labels)), None, labels, F.one_hot(labels, classes).float())
    )


def test_equation_3_trusts_reliable_samples_in_full():
    assert sample_weights(torch.tensor([0.25, 0.5, 0.51]), 0.5).tolist() == [0.25, 0.5, 1.0]


def test_equation_4_weights_the_given_label_by_its_reliability():
    epoch = (torch.tensor([0.25, 0.9, 0.25]), torch.tensor([0, 0, 1]))
    expected = torch.tensor([[0.75, 0.25, 0], [0, 1, 0], [0, 1, 0]])
    assert torch.allclose(correct(torch.tensor([1, 1, 1]), 3, [epoch]), expected)


def test_equation_5_starts_from_the_first_corrected_label():
    assert newest_share(torch.tensor([1.0, 2.0]), 0.99).tolist() == pytest.approx([1, 1 / 1.99], abs=1e-5)


def test_sparse_soft_labels_equal_the_dense_moving_average():
    count, classes = 200, 30
    labels = torch.randint(classes, (count,))
    rivals = torch.randint(classes, (count, 4))
    epochs = [(torch.rand(count), rivals[:, torch.randint(4, ()).item()]) for _ in range(10)]
    average, updates = torch.zeros(count, classes), torch.zeros(count, 1)
    for reliability, predicted in epochs:
        doubted, weight = reliability <= 0.5, reliability[:, None]
        corrected = weight * F.one_hot(labels, classes) + (1 - weight) * F.one_hot(predicted, classes)
        average[doubted] = (0.99 * average + 0.01 * corrected)[doubted]
        updates[doubted] += 1
    expected = torch.where(doubted[:, None], average / (1 - 0.99**updates), F.one_hot(labels, classes))
    assert torch.allclose(correct(labels, classes, epochs), expected, atol=2e-3)


def test_equation_7_scales_the_noise_not_the_mean():
    assert sample_feature(torch.tensor(3.0), torch.tensor(4.0).log(), torch.tensor(0.5)) == pytest.approx(4.0)


def test_equation_6_starts_at_the_feature_with_little_noise():
    features = torch.randn(3, 8)
    mean, log_variance = StochasticModule(8, 16)(features)
    assert torch.equal(mean, features)
    assert (0.5 * log_variance).exp().max() < 0.2


def test_a_deeper_stochastic_module_uses_and_saves_every_layer():
    module = StochasticModule(8, 16, hidden_layers=2)
    torch.nn.init.ones_(module.output.weight)
    module(torch.randn(3, 8))[0].sum().backward()
    saved = flatten_state(module.state())
    assert [tuple(saved[name].shape) for name in saved if "weight" in name] == [(16, 8), (16, 16), (16, 16)]
    assert all(tensor.grad.any() for tensor in saved.values())


def test_equation_9_is_the_divergence_from_a_unit_gaussian():
    mean, log_variance = torch.randn(2, 5, 7)
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(mean, (0.5 * log_variance).exp()), normal(0, 1)).sum(
        dim=1
    )
    assert torch.allclose(kl_to_unit_gaussian(mean, log_variance), expected, atol=1e-5)


def test_equation_8_counts_only_filled_slots():
    queries, keys = F.normalize(torch.randn(3, 6), dim=1), F.normalize(torch.randn(3, 4, 6), dim=2)
    counts = [4, 2, 0]
    filled = torch.arange(4) < torch.tensor(counts)[:, None]
    expected = []
    for label, query in enumerate(queries):
        terms = [[math.exp(query @ key / 0.07) for key in keys[c, : counts[c]]] for c in range(3)]
        total = sum(map(sum, terms))
        expected.append(sum(-math.log(term / total) / counts[label] for term in terms[label]))
    assert contrastive_loss(queries, torch.arange(3), keys, filled, 0.07).tolist() == pytest.approx(
        expected, abs=1e-4
    )


def test_an_empty_queue_gives_no_loss_and_no_gradient():
    queries, queue = torch.randn(2, 6, requires_grad=True), ClassQueue(3, 4, 6)
    loss = contrastive_loss(queries, torch.tensor([0, 2]), queue.keys, queue.filled, 0.07).sum()
    loss.backward()
    assert loss == 0 and not queries.grad.any()


def test_the_queue_is_first_in_first_out_and_never_takes_a_rejected_key():
    queue, naive = ClassQueue(4, 3, 1), [deque(maxlen=3) for _ in range(4)]
    for size in (2, 1, 30, 5, 7):  # 30 brings more keys of a class than fit
        keys, classes, admitted = torch.rand(size, 1), torch.randint(3, (size,)), torch.rand(size) < 0.7
        queue.push(keys, classes, admitted)
        for key, label in zip(keys[admitted], classes[admitted], strict=True):
            naive[label].append(key.item())
        held = [sorted(queue.keys[c][queue.filled[c]].flatten().tolist()) for c in range(4)]
        assert held == [sorted(keys) for keys in naive]
