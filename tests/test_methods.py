"""Every method on the real loop."""

import re
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from tests.method_runs import (
    ANY_SPLIT,
    FULL_CASES,
    NAMES,
    PLAIN_CASES,
    SETTINGS,
    train_case,
    train_on_every_rank,
)
from tests.processes import TrainingJob
from tests.tiny import ROOT, weights, write_shapes
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.packing.pack import pack
from winnow.trainer.commands.train import train
from winnow.trainer.methods import METHODS
from winnow.trainer.training.engine import Objective


@pytest.fixture(scope="module")
def data(shapes_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    trusted = write_shapes(folder / "trusted", train=12, test=0) / "train"
    return pack(shapes_folder, folder / "packed", trusted=trusted).folder


def assert_same(state, expected, **tolerance):
    torch.testing.assert_close(state, expected, **(tolerance or {"rtol": 0, "atol": 0}))


def after_step(trainer, number, action):
    step = trainer.engine.step

    def counted(*arguments):
        result = step(*arguments)
        if trainer.progress.total_steps + 1 == number:
            action()
        return result

    trainer.engine.step = counted


class Crash(Exception):
    pass


def crash():
    raise Crash


LEARNING = {"epochs": 6, "warmup_epochs": 3, "noise.rate": 0.2}


@pytest.fixture(scope="module")
def plain_weights(data, tmp_path_factory):
    return train_case(data, tmp_path_factory.mktemp("plain"), "ce", LEARNING).method.network.classifier.weight


@pytest.mark.parametrize("case", ["auto", "ce+snscl", "co-teaching", "dividemix"])
def test_a_method_that_corrects_or_selects_believes_wrong_labels_less_than_plain_training(
    case, data, tmp_path
):
    def belief_in_wrong_labels(case):
        trainer = train_case(data, tmp_path / case, case, {"epochs": 8, "warmup_epochs": 3})
        wrong = trainer.job.data.train.label != trainer.job.data.truth
        return (-trainer.table.loss[wrong]).exp().mean()

    assert belief_in_wrong_labels(case) < 0.6 * belief_in_wrong_labels("ce")


@pytest.mark.parametrize("case", [*PLAIN_CASES, "dividemix+snscl", "pnp-soft+snscl"])
def test_a_method_learns_the_shapes_in_its_own_way(case, data, plain_weights, tmp_path):
    trainer = train_case(data, tmp_path, case, LEARNING)
    assert trainer.progress.history[-1].test_accuracy > 0.9
    assert not any(epoch.skipped_steps for epoch in trainer.progress.history)
    if case != "ce":
        differs = torch.ne(trainer.method.delivered.classifier.weight, plain_weights)
        assert differs.float().mean() > 0.5, "it trained what plain cross-entropy trains"


@pytest.mark.parametrize("case", FULL_CASES)
def test_a_method_resumes_bit_for_bit_in_the_middle_of_an_epoch(case, data, tmp_path):
    settings = {"epochs": 2, "checkpoint.every_steps": 10, "runtime.precision": "bf16"}
    unbroken = train_case(data, tmp_path / "unbroken", case, settings)
    with pytest.raises(Crash):
        train_case(data, tmp_path / "broken", case, settings, lambda trainer: after_step(trainer, 12, crash))
    starts = []
    resumed = train_case(
        data, tmp_path / "broken", case, settings, lambda trainer: starts.append(trainer.progress.total_steps)
    )
    assert starts == [10]
    assert_same(resumed.state(), unbroken.state())


@pytest.mark.parametrize("case", PLAIN_CASES)
def test_the_forward_pass_is_one_graph(case, data, tmp_path):
    compared = []

    def watch(trainer):
        step, forward = trainer.engine.step, Objective.compute

        def compiled_too(objective, *arguments):
            torch.compiler.reset()
            loss = torch.compile(forward, fullgraph=True, backend="eager")(objective, *arguments)[0]
            result = forward(objective, *arguments)
            compared.append(torch.allclose(loss, result[0]))
            return result

        def watched(*arguments):
            with (
                patch.object(Objective, "forward", compiled_too)
                if trainer.progress.total_steps == 3
                else nullcontext()
            ):
                return step(*arguments)

        trainer.engine.step = watched

    train_case(data, tmp_path, case, {"epochs": 2, "batch_size": 64}, watch)
    assert compared == [True]


@pytest.fixture(scope="module")
def two_ranks(data, tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("two_ranks")
    job = TrainingJob((str(data), folder), 2, (), folder / "logs", train_on_every_rank)
    request.addfinalizer(job.kill)
    job.expect(0)
    return lambda case, rank: safetensors.torch.load_file(folder / f"{case}.{rank}")


@pytest.mark.parametrize("case", FULL_CASES)
def test_two_ranks_train_what_one_does(case, two_ranks, data, tmp_path):
    assert_same(two_ranks(case, 1), two_ranks(case, 0))
    # A meta-learner looks ahead on each rank's own images, and PNP's head has BatchNorm.
    if not case.startswith(("mw-net", "mlc", "pnp")):
        alone = train_case(data, tmp_path, case, ANY_SPLIT).engine.state()
        names = [name for name in alone if name.startswith("method.") and name.endswith(".weight")]
        together = two_ranks(case, 0)
        atol = 3e-4 if case == "auto" else 1e-4  # fitting its head magnifies the features' rounding
        assert_same({n: together[n] for n in names}, {n: alone[n] for n in names}, rtol=0, atol=atol)


def test_ranks_share_the_batch_norm_statistics_of_the_weight_average(two_ranks):
    assert any("average" in name and "running_mean" in name for name in two_ranks("normalised", 0))
    assert_same(two_ranks("normalised", 1), two_ranks("normalised", 0))


def test_the_weight_average_is_delivered(data, tmp_path):
    history = []

    def record(trainer):
        step = trainer.engine.step
        trainer.engine.step = lambda *arguments: (
            step(*arguments),
            history.append(
                {name: tensor.clone() for name, tensor in trainer.method.network.model.state_dict().items()}
            ),
        )[0]

    train_case(data, tmp_path / "plain", "ce", before=record)
    train(data, tmp_path / "averaged", method="ce", settings=SETTINGS | {"weight_average.momentum": 0.6})
    for name in ("fc.weight", "stages.0.1.running_var"):
        expected = 0
        for steps, state in enumerate(history):
            kept = min(0.6, steps / (steps + 9))
            expected = kept * expected + (1 - kept) * state[name]
        torch.testing.assert_close(weights(tmp_path / "averaged")[name], expected)


def test_pnp_writes_its_three_probabilities(data, tmp_path):
    train(data, tmp_path, method="pnp-soft", settings=SETTINGS)
    table = pq.read_table(tmp_path / "labels.parquet")
    columns = ("pnp_clean", "pnp_in_distribution", "pnp_out_of_distribution")
    assert sum(table[name].to_numpy() for name in columns) == pytest.approx(1, abs=0.01)


NO_STRONG = {"pnp.in_distribution_weight": 0, "pnp.out_of_distribution_weight": 0}


@pytest.mark.parametrize(
    ("settings", "gradients"),
    [
        ({}, [True, True, True]),
        ({"warmup_epochs": 1}, [True]),
        ({"pnp.consistency_weight": 0}, [True, False, True]),
        (NO_STRONG, [True, True]),
        (NO_STRONG | {"pnp.consistency_weight": 0, "pnp.auxiliary_weight": 0}, [True]),
    ],
)
def test_pnp_computes_only_the_views_and_gradients_that_it_uses(settings, gradients, data, tmp_path):
    seen = []

    def watch(trainer):
        trainer.method.network.register_forward_hook(
            lambda network, _, outputs: seen.append(outputs[1].requires_grad) if network.training else None
        )

    one_step = {"epochs": 1, "warmup_epochs": 0, "batch_size": 100}
    trainer = train_case(data, tmp_path, "pnp-soft", one_step | settings, watch)
    assert seen == gradients
    assert trainer.method.needs.views == len(gradients)


def test_the_keep_rate_follows_the_mixture_unless_given(data, tmp_path):
    def pretend(trainer):
        trainer.table.reliability = lambda: torch.full((100,), 0.6)

    settings = {"co_teaching.keep_rate": None, "warmup_epochs": 2}
    estimated = train_case(data, tmp_path / "a", "co-teaching", settings, pretend).method
    given = train_case(data, tmp_path / "b", "jocor", settings, pretend).method
    for method, expected in ((estimated, [1, 0.8, 0.6, 0.6]), (given, [1, 0.85, 0.7, 0.7])):
        for epoch, rate in enumerate(expected):
            method.begin_epoch(epoch)
            assert float(method.keep_rate) == pytest.approx(rate)


def test_mw_net_learns_to_give_large_losses_less_weight(data, tmp_path):
    settings = {"epochs": 8, "noise.rate": 0.4, "mw_net.lr": 0.01}
    small, large = train_case(data, tmp_path, "mw-net", settings).method.teacher.weigh(
        torch.tensor([[0.3], [2.5]])
    )
    assert small > 10 * large


def test_mlc_learns_to_correct_labels(data, tmp_path):
    trainer = train_case(data, tmp_path, "mlc", {"epochs": 10, "noise.rate": 0.4, "mlc.lr": 0.06})
    method = trainer.method
    images, truth = method.context.trusted_images(0, 12)
    corrected = method.teacher.corrected_labels(method.network(images)[0], torch.eye(4)[(truth + 1) % 4])
    assert corrected[range(12), truth].mean() > 0.3  # it starts at 0.025


def test_a_meta_learner_trains_a_transformer_with_accumulated_gradients(data, tmp_path):
    settings = {"model.name": "test_vit", "data.image_size": 32, "epochs": 1, "warmup_epochs": 0}
    settings |= {"batch_size": 50, "runtime.device_batch_size": 25, "optimizer.lr": 0.001}
    settings |= {"mlc.look_ahead": "network"}
    assert train_case(data, tmp_path, "mlc", settings).method.teacher.output.weight.any()


@pytest.mark.parametrize("method", ["mw-net", "mlc+snscl"])
def test_a_meta_learner_asks_for_trusted_images_and_leaves_the_folder_free(method, shapes, data, tmp_path):
    with pytest.raises(WinnowError, match="--trusted"):
        train(shapes, tmp_path, method=method, settings=SETTINGS)
    assert train_case(data, tmp_path, method).progress.epoch == 3


def test_damaged_trusted_images_are_refused(data, tmp_path):
    def damage(trainer):
        splits = trainer.job.data.splits
        splits["trusted"] = replace(splits["trusted"], digest=splits["trusted"].digest + 1)

    with pytest.raises(WinnowError, match="trusted image"):
        train_case(data, tmp_path, "mw-net", before=damage)


@pytest.mark.parametrize("method", ["auto", "dividemix", "pnp-soft+snscl"])
def test_mixup_is_refused_where_it_makes_no_sense(method, shapes, tmp_path):
    with pytest.raises(WinnowError, match=r"mixup\.alpha does not work with"):
        train(shapes, tmp_path, method=method, settings=SETTINGS | {"mixup.alpha": 1.0})


def test_the_manual_names_every_method():
    manual = (ROOT / "docs/methods.md").read_text()
    assert [name for name in NAMES if f"`{name}`" not in manual] == []


def test_the_manuals_example_method_trains(shapes, tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
    assert len(example.splitlines()) < 50
    module = {}
    exec(example, module)
    monkeypatch.setitem(METHODS, "bootstrap", module["Bootstrap"])
    settings = SETTINGS | {"bootstrap.trust": 0.9, "epochs": 6}
    assert train(shapes, tmp_path, method="bootstrap+snscl", settings=settings).test_accuracy > 0.9


def test_a_method_that_leaves_a_tensor_out_of_its_state_is_told_so(shapes, tmp_path, monkeypatch):
    class Forgetful(METHODS["ce"]):
        def __init__(self, settings, context):
            super().__init__(settings, context)
            self.register_buffer("counts", torch.zeros(3))

    monkeypatch.setitem(METHODS, "forgetful", Forgetful)
    with pytest.raises(TypeError, match=r"Forgetful\.state\(\) leaves out counts"):
        train_case(shapes, tmp_path, "forgetful")


def test_gradient_clipping_passes_through_to_deepspeed(data, tmp_path):
    start = []
    settings = {"epochs": 1, "deepspeed.gradient_clipping": 1e-6, "optimizer.weight_decay": 0}
    trainer = train_case(
        data, tmp_path, "ce", settings, lambda t: start.append(t.method.network.classifier.weight.clone())
    )
    assert 0 < (trainer.method.network.classifier.weight - start[0]).abs().max() < 1e-5
