import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture

from winnow.trainer.samples.mixture import contradicted_share, fit_gaussians, paper_reliability, reliability

CLASSES = 20


def losses_with_noise(count=5000, rate=0.3):
    rng = np.random.default_rng(0)
    wrong = rng.random(count) < rate
    losses = np.where(wrong, rng.normal(5, 0.9, count), rng.normal(1, 0.35, count)).clip(0)
    return torch.tensor(losses).float(), torch.arange(count) % CLASSES, torch.tensor(wrong)


def flagged(losses, labels, classes=CLASSES):
    probabilities = reliability(losses, labels, classes)
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    return probabilities < 0.5


def test_the_fit_agrees_with_scikit_learn():
    losses, _, _ = losses_with_noise()
    reference = GaussianMixture(2, means_init=[[1], [5]], tol=1e-6, random_state=0).fit(
        losses[:, None].double()
    )
    fit = fit_gaussians(losses)
    assert fit.weights.numpy() == pytest.approx(reference.weights_, abs=0.005)
    assert fit.means.numpy() == pytest.approx(reference.means_[:, 0], abs=0.02)
    assert fit.variances.numpy() == pytest.approx(
        reference.covariances_[:, 0, 0], abs=0.08
    )  # ours have a floor
    agreement = (fit.clean_probability(losses) > 0.5).numpy() == (
        reference.predict(losses[:, None].double()) == 0
    )
    assert agreement.mean() > 0.998


@pytest.mark.parametrize("odd", [100.0, 1e30, torch.nan, torch.inf])
def test_outliers_and_nan_do_not_hide_wrong_labels(odd):
    losses, labels, wrong = losses_with_noise()
    losses[:10] = odd
    assert (flagged(losses, labels) == wrong)[10:].float().mean() > 0.99


@pytest.mark.parametrize("value", [0.0, 0.7, 9.0, torch.nan])
@pytest.mark.parametrize("count", [1, 2, 500])
def test_constant_losses_flag_nothing(value, count):
    assert not flagged(torch.full((count,), value), torch.arange(count) % CLASSES).any()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.exponential(0.3, 5000),
        lambda rng: rng.exponential(1.0, 5000),
        lambda rng: rng.lognormal(-2, 1, 5000),
        lambda rng: rng.normal(3, 0.5, 5000),
        lambda rng: rng.gamma(2, 0.3, 5000),
    ],
)
def test_losses_without_noise_flag_next_to_nothing(draw):
    losses = torch.tensor(draw(np.random.default_rng(0))).float()
    assert flagged(losses, torch.arange(5000) % CLASSES).float().mean() < 0.01


@pytest.mark.parametrize(("classes", "signal"), [(2, 1.8), (2, 1.0), (3, 2.0), (14, 2.5)])
def test_an_honest_models_own_mistakes_are_not_noise(classes, signal):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(10_000) % classes
    logits = signal * (
        torch.randn(10_000, classes, generator=generator) + signal * torch.eye(classes)[labels]
    )
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    assert flagged(losses, labels, classes).float().mean() < 0.01


@pytest.mark.parametrize("rate", [0.02, 0.85])
def test_a_nearly_empty_side_is_still_found(rate):
    losses, labels, wrong = losses_with_noise(rate=rate)
    found = flagged(losses, labels)
    assert found[wrong].float().mean() > 0.9
    assert found[~wrong].float().mean() < 0.01


def test_hard_lone_and_absent_classes_are_not_flagged_whole():
    losses, labels, wrong = losses_with_noise()
    losses[labels == 3] += 4
    labels[0], losses[0] = CLASSES, 8.0  # alone in its class; the class after it has no sample
    found = flagged(losses, labels, CLASSES + 2)
    assert not found[0]
    assert (found == wrong)[labels == 3].float().mean() > 0.95


def test_doubt_grows_without_a_jump_as_the_two_groups_part():
    rng, labels = np.random.default_rng(0), torch.arange(5000) % CLASSES
    base, wrong = torch.tensor(rng.normal(3, 0.5, 5000)).float(), torch.tensor(rng.random(5000) < 0.4)
    shares = [flagged(base + gap * wrong, labels).float().mean() for gap in np.arange(1, 1.5, 0.004)]
    assert shares[0] == 0
    assert shares[-1] == pytest.approx(0.4, abs=0.03)
    assert np.abs(np.diff(shares)).max() < 0.1


@pytest.mark.parametrize("contradicted", [0.0, 0.01, 0.1, 0.4])
def test_one_group_of_losses_is_doubted_as_far_as_the_model_contradicts_it(contradicted):
    losses = torch.tensor(np.random.default_rng(0).gamma(4, 0.3, 5000)).float().sort().values
    probabilities = reliability(losses, torch.zeros(5000, dtype=torch.long), CLASSES, contradicted)
    assert contradicted - 1e-3 <= (probabilities < 0.5).float().mean() <= 2 * contradicted + 1e-3
    assert (probabilities.diff() <= 1e-6).all()


def test_only_clear_contradictions_on_the_surest_images_count():
    leads, every_fourth = torch.linspace(1, 0, 400), torch.arange(400) % 4 == 0
    assert contradicted_share(leads, every_fourth) == 0.25
    assert contradicted_share(leads, leads < 0.8) == 0  # wrong on hard images only
    assert contradicted_share(leads / 5, every_fourth) == 0  # it has learnt little
    assert contradicted_share(leads[:0], every_fourth[:0]) == 0


def test_a_larger_loss_is_never_more_reliable():
    fit = fit_gaussians(losses_with_noise()[0])
    assert (fit.clean_probability(torch.linspace(0, 40, 500)).diff() <= 1e-6).all()


def test_the_papers_rule_splits_overlapping_losses_as_scikit_learn_does():
    rng, labels = np.random.default_rng(0), torch.arange(5000) % CLASSES
    losses = torch.tensor(
        np.where(rng.random(5000) < 0.35, rng.gamma(3, 0.6, 5000), rng.gamma(2, 0.25, 5000))
    )
    scaled = (losses[:, None] - losses.min()) / (losses.max() - losses.min())
    reference = GaussianMixture(2, means_init=[[0], [0.5]], reg_covar=5e-4, tol=1e-6, random_state=0)
    doubted = paper_reliability(losses.float()) < 0.5
    assert (doubted.numpy() == reference.fit_predict(scaled)).mean() > 0.98
    assert doubted.float().mean() > 0.2
    assert not flagged(losses.float(), labels).any()


@pytest.mark.parametrize("value", [0.0, 0.7, 9.0, torch.nan])
def test_the_papers_rule_trusts_equal_and_unknown_losses(value):
    assert (paper_reliability(torch.tensor([torch.nan, value, value, value])) == 1).all()


def test_the_papers_rule_does_not_depend_on_how_close_the_losses_are():
    losses, _, wrong = losses_with_noise()
    assert ((paper_reliability(1 + losses / 200) < 0.5) == wrong).float().mean() > 0.99
