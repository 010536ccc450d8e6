"""Methods against plain training, on a linear head that can memorise its wrong labels."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.test_methods_losses import ALONE
from winnow.trainer.methods import build_method
from winnow.trainer.methods.base import Batch, Context, Step
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.samples.table import SampleTable

CLASSES, WIDTH, BATCH, EPOCHS = 40, 256, 64, 10


class Head(nn.Module):
    feature_size = WIDTH

    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(WIDTH, CLASSES)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, features):
        return features, self.classifier(features)


@cache
def trained(name, rate=0.4, to_next_class=False, images=1024):
    """The method, its test accuracy, and which of its labels were wrong."""
    torch.manual_seed(0)
    centres = 0.4 * torch.randn(CLASSES, WIDTH)

    def draw(count):
        """Like pooled ReLU features, they share a large mean."""
        truth = torch.arange(count) % CLASSES
        return (1 + centres[truth] + torch.randn(count, WIDTH)).relu(), truth

    (features, truth), trusted, test = draw(images), draw(2 * CLASSES), draw(2000)
    wrong = torch.rand(images) < rate
    labels = (truth + wrong * (1 if to_next_class else torch.randint(1, CLASSES, (images,)))) % CLASSES
    table, mask = SampleTable(labels, CLASSES), torch.ones(BATCH, dtype=torch.bool)
    context = Context(table, ALONE, 2, 1.0, False, None, Head, None, lambda *_: trusted, labels < 0)
    small = {"snscl.hidden_size": 8, "snscl.projection_size": 8, "snscl.queue_size": 2}
    method = build_method(load_recipe(None, {"method": name} | small), context)
    optimizer = torch.optim.SGD(method.network.parameters(), 0.03, momentum=0.9)
    for epoch in range(EPOCHS):
        method.begin_epoch(epoch)
        for number, rows in enumerate(torch.randperm(images).split(BATCH)):
            targets = F.one_hot(labels[rows], CLASSES).float()
            batch = Batch(features[None, rows], rows, mask, labels[rows], targets)
            output = method(batch, method.prepare(batch, Step((epoch, number), rows.argsort(), BATCH, 0.03)))
            optimizer.zero_grad()
            sum(output.losses.values()).mean().backward()
            optimizer.step()
            table.record(rows, mask, output.logits.detach())
        table.settle(ALONE)
        method.end_epoch(epoch)
    return method, float((method.network(test[0])[1].argmax(dim=1) == test[1]).float().mean()), wrong


@pytest.mark.parametrize("name", ["mw-net", "mlc", "peer-loss"])
def test_it_beats_plain_training(name):
    assert trained(name)[1] > trained("ce")[1] + 0.1


def test_mw_net_never_gives_a_larger_loss_more_weight():
    method = copy.deepcopy(trained("mw-net")[0])
    for _ in range(200):  # as if large losses helped
        method._update_teacher(tuple(-torch.ones_like(p) for p in method.teacher.parameters()))
    scores = method.teacher.weigh[:-1](torch.linspace(0, 10, 50)[:, None])[:, 0]
    assert (scores.diff() <= 1e-6).all()


def test_snscl_finds_labels_that_went_to_one_other_class():
    method, accuracy, wrong = trained("ce+snscl", 0.3, True, 2048)
    doubted = method.metrics().reliability < 0.5
    assert doubted[wrong].float().mean() > 0.25
    assert wrong[doubted].float().mean() > 0.9
    assert accuracy > trained("ce", 0.3, True, 2048)[1] + 0.05


def test_snscl_leaves_right_labels_alone():
    assert trained("ce+snscl", 0.0)[0].metrics().reliability.mean() > 0.99
