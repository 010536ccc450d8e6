"""Each loss against a value worked by hand, or against a naive version."""

import copy
from math import exp, log, log2

import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import jensenshannon
from scipy.stats import beta
from torch import nn

from winnow.data_pipelines.loading.augment import strong_augment
from winnow.trainer.methods import build_method, cdr, method_class, mixup, pnp, selection, sft
from winnow.trainer.methods.base import Batch, Context, Step
from winnow.trainer.methods.divergences import jensen_shannon
from winnow.trainer.methods.meta_learner import Trusted
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.samples.table import SampleTable

ALONE = Ranks(0, 1, 0, 1, torch.device("cpu"))
LABELS = torch.tensor([0, 0, 1, 2, 0, 1, 2, 0])
P = torch.tensor([[0.5, 0.3, 0.2]])
ENTROPY = -(0.5 * log(0.5) + 0.3 * log(0.3) + 0.2 * log(0.2))


class Linear(nn.Module):
    feature_size = 12

    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(12, 3)

    def forward(self, images):
        features = images.flatten(1).to(self.classifier.weight.dtype) / 64 - 2
        return features, self.classifier(features)


def make(name, settings=None):
    """A method past its warm-up, on a linear network."""
    torch.manual_seed(0)
    context = Context(
        SampleTable(LABELS, 3, method_class(name).traits.columns),
        ALONE,
        0,
        2.0,
        False,
        None,
        Linear,
        None,
        None,
        torch.zeros(len(LABELS), dtype=torch.bool),
    )
    return build_method(load_recipe(None, {"method": name} | (settings or {})), context)


def soft_batch():
    generator = torch.Generator().manual_seed(1)
    views = torch.randint(256, (3, 8, 3, 2, 2), generator=generator, dtype=torch.uint8)
    targets = 0.8 * torch.eye(3)[LABELS] + 0.2 * torch.rand(8, 3, generator=generator).softmax(dim=1)
    return Batch(views, torch.arange(8), torch.ones(8, dtype=torch.bool), LABELS, targets)


def step():
    return Step((0,), torch.arange(8), 8, 0.1)


def output_of(method, batch):
    return method(batch, method.prepare(batch, step()))


def total(output):
    return sum(loss.mean() for loss in output.losses.values())


def naive_ce(probabilities, targets):
    return -(targets * probabilities.log()).sum(dim=1)


def naive_kl(first, second):
    return (first * (first / second).log()).sum(dim=1)


def naive_js(first, second):
    return torch.tensor(jensenshannon(first.detach(), second.detach(), base=2, axis=1) ** 2)


def predict(network, images):
    return network(images)[1].softmax(dim=1)


def assert_same_loss_and_gradients(method, loss, expected):
    torch.testing.assert_close(loss, expected)
    trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
    torch.testing.assert_close(torch.autograd.grad(loss, trained), torch.autograd.grad(expected, trained))


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("ce", [0.75, 0.25, 0], -0.75 * log(0.5) - 0.25 * log(0.3)),
        ("label-smoothing", [1, 0, 0], -0.9 * log(0.5) - 0.1 / 3 * log(0.5 * 0.3 * 0.2)),
        ("confidence-penalty", [0, 1, 0], -log(0.3) - 0.1 * ENTROPY),
        ("gce", [0, 1, 0], (1 - 0.3**0.7) / 0.7),
        ("gce", [0.5, 0, 0.5], (1 - (0.5**0.7 + 0.2**0.7) / 2) / 0.7),
        ("sym", [0, 1, 0], -0.1 * log(0.3) - 0.7 * log(1e-4)),
        ("sym", [0.5, 0.5, 0], -0.05 * log(0.5 * 0.3) - 0.8 * log(0.5) - 0.2 * log(1e-4)),
        ("peer-loss", [0, 1, 0], -log(0.35) + log(0.55) / 2 + log(0.35) / 4 + log(0.25) / 4),
    ],
)
def test_robust_losses_by_hand(name, target, expected):
    method, batch = make(name), soft_batch()._replace(targets=torch.tensor([target], dtype=torch.float))
    assert float(sum(method.losses(P.log(), batch).values())) == pytest.approx(expected, rel=1e-5)

    extreme = torch.tensor([[-500.0, -200.0, 500.0]], requires_grad=True)
    sum(method.losses(extreme, batch).values()).backward()
    assert extreme.grad.isfinite().all()


def test_small_loss_selection_ignores_padding_and_keeps_at_least_one():
    losses, mask = torch.tensor([3.0, 0.0, 1.0, 2.0, 9.0]), torch.tensor([True, False, True, True, True])
    chosen = selection.small_losses(losses, mask, torch.tensor(0.5), ALONE)
    assert chosen.tolist() == [False, False, True, True, False]
    assert selection.mean_weights(chosen, mask, ALONE).tolist() == [0, 0, 2, 2, 0]
    assert selection.small_losses(losses, mask, torch.tensor(0.0), ALONE).sum() == 1
    assert not selection.mean_weights(~mask, mask, ALONE).any()


def test_co_teaching_against_a_naive_version():
    method, batch = make("co-teaching", {"co_teaching.keep_rate": 0.5}), soft_batch()
    method.begin_epoch(0)
    first, second = (
        naive_ce(predict(net, batch.views[0]), batch.targets) for net in (method.network, method.peer)
    )
    assert set(first.argsort()[:4].tolist()) != set(second.argsort()[:4].tolist())
    expected = first[second.argsort()[:4]].mean() + second[first.argsort()[:4]].mean()
    assert_same_loss_and_gradients(method, total(output_of(method, batch)), expected)


def test_jocor_against_a_naive_version():
    method, batch = make("jocor", {"jocor.keep_rate": 0.75}), soft_batch()
    method.begin_epoch(0)
    p, q = predict(method.network, batch.views[0]), predict(method.peer, batch.views[0])
    joint = 0.9 * (naive_ce(p, batch.targets) + naive_ce(q, batch.targets)) + 0.1 * (
        naive_kl(p, q) + naive_kl(q, p)
    )
    assert_same_loss_and_gradients(method, total(output_of(method, batch)), joint.sort().values[:6].mean())


def test_cdr_by_hand():
    gradients = [torch.tensor([[4.0, -1.0]]), torch.tensor([[2.0, 3.0]])]
    cdr.keep_critical_gradients([torch.tensor([[0.1, 5.0]]), torch.tensor([[-1.0, 0.5]])], gradients, 0.5)
    assert [gradient.tolist() for gradient in gradients] == [[[0, -0.5]], [[1, 0]]]


def test_cdr_keeps_the_right_share_of_a_network_that_it_only_samples():
    torch.manual_seed(0)
    gradient = torch.randn(256, 256, 3, 3) * torch.arange(1, 10).view(3, 3)
    cdr.keep_critical_gradients([torch.randn_like(gradient)], [gradient], 0.6)
    assert float((gradient != 0).float().mean()) == pytest.approx(0.6, abs=0.01)


def test_co_teachings_pseudo_labels_and_confidence_penalty():
    settings = {"co_teaching.pseudo_label_weight": 0.5, "co_teaching.confidence_weight": 0.2}
    method, batch = make("co-teaching", settings), soft_batch()
    method.keep_rate.fill_(0.75)
    own, peers = predict(method.network, batch.views[0]), predict(method.peer, batch.views[0])
    expected = 0
    for learner, teacher in ((own, peers), (peers, own)):
        kept, dropped = naive_ce(teacher, batch.targets).argsort().split(6)
        expected += naive_ce(learner, batch.targets)[kept].mean() - 0.2 * naive_ce(learner, learner).mean()
        expected += 0.5 * naive_ce(learner, torch.eye(3)[teacher.argmax(dim=1)])[dropped].sum() / 8
    assert_same_loss_and_gradients(method, total(output_of(method, batch)), expected)


@pytest.mark.parametrize(("mixture", "doubts"), [("guarded", False), ("paper", True)])
def test_the_mixture_rule_reaches_every_method_that_uses_it(mixture, doubts):
    snscl, cdr = make("dividemix+snscl"), make("cdr")
    for method in (snscl, cdr):
        table = method.context.table
        table.mixture = mixture
        losses = torch.tensor([0.1, 0.12, 0.14, 0.1, 0.16, 0.5, 0.55, 0.6, 0])  # all better than guessing
        table.settled.observations[:], table.settled.loss[:], table.settled.columns[:] = (
            1,
            losses,
            losses[:, None],
        )
        method.end_epoch(0)
        method.begin_epoch(1)
    for reliability in (snscl.correction.reliability, *snscl.base.trust.T):
        assert (reliability < 0.5).tolist() == [False] * 5 + [doubts] * 3
    assert selection.keep_rate(cdr.context, cdr.settings, 1) == pytest.approx(
        5 / 8 if doubts else 1, abs=0.01
    )


def test_sft_by_hand():
    history = torch.tensor([[1, 1, 1], [0, 0, 1], [1, 0, 1], [1, 1, 0], [0, 0, 0], [-1, -1, 1], [-1, -1, -1]])
    assert sft.is_steady(history, torch.ones(7)).tolist() == [True, True, False, False, False, True, True]
    logits, target = torch.tensor([[0.9, 0.09, 0.01]]).log(), torch.eye(3)[:1]
    assert float(sft.runner_up_penalty(logits, 0.2)) == pytest.approx(-0.1 * log(0.09), rel=1e-5)
    assert float(sft.runner_up_penalty(P.log(), 0.2)) == 0
    expected = -(0.1 * log(0.09) + (0.2 - 1 / 90) * log(0.01)) / 2
    assert float(sft.unlikely_class_penalty(logits, target, 0.2)) == pytest.approx(expected, rel=1e-5)


def test_sft_learns_only_from_steady_images():
    method, batch = make("sft", {"sft.weight": 0}), soft_batch()
    method.history[:, -1] = 0
    batch = batch._replace(targets=torch.eye(3)[LABELS * 0])  # as SNSCL corrects them: to the prediction
    expected = naive_ce(predict(method.network, batch.views[0]), batch.targets)[LABELS == 0].mean()
    assert_same_loss_and_gradients(method, total(output_of(method, batch)), expected)


@pytest.mark.parametrize("name", ["mw-net", "mlc"])
def test_the_meta_gradient_against_finite_differences(name):
    method, batch = make(name).double(), soft_batch()
    batch = batch._replace(targets=batch.targets.double(), mask=torch.arange(8) < 6)
    for parameter in method.teacher.parameters():
        parameter.normal_(std=0.1)
    direction = [torch.randn_like(parameter) for parameter in method.teacher.parameters()]

    def trusted_logits(distance):
        moved = copy.deepcopy(method)
        for parameter, change in zip(moved.teacher.parameters(), direction, strict=True):
            parameter += distance * change
        moved(batch, None).losses["classification"][:6].mean().backward()
        torch.optim.SGD(moved.network.parameters(), lr=2 * 0.1).step()  # the classifier learns twice as fast
        return moved.network(batch.views[1])[1].detach()

    def trusted_loss(distance):
        logits = trusted_logits(distance)  # a change that moves all images alike does not count
        return F.cross_entropy(logits - (logits - trusted_logits(0)).mean(dim=0), LABELS).item()

    gradients = method.teacher_gradients(batch, batch.views[1], LABELS, 0.1)
    slope = sum((gradient * change).sum() for gradient, change in zip(gradients, direction, strict=True))
    assert float(slope) == pytest.approx((trusted_loss(1e-7) - trusted_loss(-1e-7)) / 2e-7, rel=1e-4)


def test_the_meta_learners_losses_against_naive_versions():
    batch = soft_batch()
    weighting, correcting = make("mw-net"), make("mlc")
    plain = naive_ce(predict(weighting.network, batch.views[0]), batch.targets)
    weights = weighting.teacher.weigh(plain.detach()[:, None])[:, 0]
    expected = (weights * plain).sum() / weights.sum()
    assert_same_loss_and_gradients(weighting, total(weighting(batch, None)), expected)
    expected = naive_ce(predict(correcting.network, batch.views[0]), 0.5 * batch.targets + 0.5 / 3).mean()
    expected = expected + 0.3 * F.cross_entropy(correcting.network(batch.views[1])[1], LABELS)
    output = correcting(batch, Trusted(batch.views[1], LABELS))
    assert_same_loss_and_gradients(correcting, total(output), expected)


def test_mixup_blends_pairs_and_scores_the_unmixed_view():
    method, batch = make("ce", {"mixup.alpha": 4}), soft_batch()
    batch = batch._replace(mask=torch.arange(8) < 7)
    shares, partner = method.own_shares(batch.mask, step()), [1, 0, 3, 2, 5, 4, 7, 6]
    assert (shares[:6] < 1).all()
    assert shares[6] == 1  # its partner is padding
    images = torch.lerp(batch.views[0, partner].float(), batch.views[0].float(), shares.view(8, 1, 1, 1))
    targets = torch.lerp(batch.targets[partner], batch.targets, shares[:, None])
    output = output_of(method, batch)
    assert_same_loss_and_gradients(
        method, total(output), naive_ce(predict(method.network, images), targets).mean()
    )
    assert torch.equal(output.logits, method.network(batch.views[0])[1])


@pytest.mark.parametrize("alpha", [0.2, 4])
def test_blends_follow_the_folded_beta_distribution(alpha):
    shares = mixup.OwnShares(alpha)(
        torch.ones(20_001, dtype=torch.bool), Step((0,), torch.arange(20_001), 20_001, 0.1)
    )
    assert shares.min() >= 0.5
    assert float((shares < 0.7).float().mean()) == pytest.approx(
        2 * beta.cdf(0.7, alpha, alpha) - 1, abs=0.02
    )


def test_dividemix_against_a_naive_version():
    method, batch = make("dividemix"), soft_batch()
    method.trust.copy_(
        torch.tensor([[0.9, 0.2, 0.6, 0.1, 1, 0.3, 0.7, 0.8], [0.1, 0.7, 0.9, 0.4, 1, 0.8, 0.2, 0.6]]).T
    )
    method.unlabelled_weight.fill_(5)
    networks, views, shares = (
        (method.network, method.peer),
        batch.views[:2],
        method.own_shares(batch.mask, step()),
    )
    guesses = [sum(predict(network, view) for view in views).detach() / 2 for network in networks]
    expected = 0
    for network, guess, trust in zip(networks, guesses, method.trust.T, strict=True):
        labelled = trust > 0.5
        targets = (guesses[0] + guesses[1]) / 2
        targets[labelled] = (trust[:, None] * batch.targets + (1 - trust[:, None]) * guess)[labelled]
        targets = mixup.blend(F.normalize(targets**2, p=1), shares).repeat(2, 1)
        predicted = predict(network, torch.cat([mixup.blend(view, shares) for view in views]))
        labelled = labelled.repeat(2)
        expected += (
            naive_ce(predicted, targets)[labelled].mean() + 5 * ((predicted - targets)[~labelled] ** 2).mean()
        )
        expected += naive_kl(torch.full((1, 3), 1 / 3), predicted.mean(dim=0, keepdim=True))[0]
    assert_same_loss_and_gradients(method, total(output_of(method, batch)), expected)


def test_each_dividemix_network_is_given_the_others_division(monkeypatch):
    method = make("dividemix")
    method.context.table.settled.observations.fill_(1)
    method.context.table.settled.columns.fill_(2)
    method.context.table.settled.loss.fill_(1)
    monkeypatch.setattr("winnow.trainer.samples.table.reliability", lambda losses, *_: 1 / losses)
    method.begin_epoch(3)
    assert method.trust[0].tolist() == [0.5, 1]
    assert float(method.unlabelled_weight) == 25 * 3.5 / 16


def test_pnps_equations_by_hand():
    target = torch.eye(3)[:1]
    assert float(pnp.clean_loss(P.log(), target, 0.75)) == pytest.approx(-log(0.5) + 0.75 * ENTROPY)
    sharpened = -(exp(5) * log(0.5) + exp(3) * log(0.3) + exp(2) * log(0.2)) / (exp(5) + exp(3) + exp(2))
    assert float(pnp.tempered_loss(P.log(), P, 0.1)) == pytest.approx(sharpened)
    assert float(pnp.clean_estimate(P.log(), target)) == pytest.approx(
        1 - (log2(4 / 3) + log2(2 / 3) / 2 + 0.5) / 2
    )
    assert jensen_shannon(torch.eye(3)[:2], torch.eye(3)[[0, 2]]).tolist() == pytest.approx([0, 1])
    assert float(pnp.auxiliary_loss(P, torch.tensor([0.9]), torch.tensor([0.1]))) == pytest.approx(0.5)


PAPERS_FORM = {
    "pnp.smoothing": 0.6,
    "pnp.entropy_weight": 1,
    "pnp.label_in_targets": False,
    "pnp.entropy_share": 0,
    "pnp.detach_weights": False,
}
WEIGHTED = {
    "pnp.clean_weight": 0.9,
    "pnp.in_distribution_weight": 0.7,
    "pnp.out_of_distribution_weight": 0.3,
    "pnp.auxiliary_weight": 2,
    "pnp.consistency_weight": 0.2,
}


@pytest.mark.parametrize("settings", [WEIGHTED, PAPERS_FORM])
@pytest.mark.parametrize("name", ["pnp-soft", "pnp-hard"])
def test_pnp_against_a_naive_version(name, settings):
    method = make(name, settings)
    batch, options = soft_batch(), method.settings
    weak, other = predict(method.network, batch.views[0]), predict(method.network, batch.views[1])
    strong = predict(method.network, strong_augment(batch.views[2], method.prepare(batch, step())))
    kinds = method.noise_head(method.network(batch.views[0])[0]).softmax(dim=1)
    soft = kinds.detach() if options.detach_weights else kinds
    clean, inside, outside = (soft if name == "pnp-soft" else F.one_hot(kinds.argmax(dim=1), 3)).T
    label = batch.targets * (1 - options.smoothing) + options.smoothing / 3
    guess = ((weak + other + label) / 3 if options.label_in_targets else weak).detach()
    uncertainty = naive_ce(weak, weak).detach() / log(3)
    strange = (1 - options.entropy_share) * naive_js(weak, other) + options.entropy_share * uncertainty
    expected = (
        options.clean_weight * clean * (naive_ce(weak, label) + options.entropy_weight * naive_ce(weak, weak))
        + options.in_distribution_weight * inside * naive_ce(strong, (guess * 10).softmax(dim=1))
        + options.out_of_distribution_weight * outside * naive_ce(strong, (guess / 10).softmax(dim=1))
        + options.auxiliary_weight
        * ((kinds[:, 0] - 1 + naive_js(weak, label)).abs() + (kinds[:, 2] - strange).abs())
        + options.consistency_weight * (clean + inside) * (naive_kl(weak, other) + naive_kl(other, weak))
    )
    assert_same_loss_and_gradients(method, total(output_of(method, batch)), expected.mean())


def test_a_peer_is_drawn_as_the_batches_are():
    assert make("peer-loss").label_shares.unique().numel() > 1
    assert make("peer-loss", {"data.balance_classes": True}).label_shares.tolist() == pytest.approx(
        [1 / 3] * 3
    )


def test_mlcs_teacher_learns_more_slowly_with_few_classes():
    (optimizer,) = make("mlc").needs.optimizers
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001 * 3 / 80)
