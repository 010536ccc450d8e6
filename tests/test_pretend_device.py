"""The device code, on a pretend device."""

from signal import SIGTERM

import numpy as np
import pytest
import torch
from PIL import Image

import winnow
from tests.method_runs import FULL_CASES, SETTINGS, train_case
from tests.pretend_device import DEVICE, is_on_device, pretend_device
from tests.processes import STEP, Before, Raise
from tests.tiny import with_weights, write_shapes
from winnow.data_pipelines.loading.decoders.torchcodec import crop_together
from winnow.trainer.cli import main
from winnow.trainer.methods.base import CrossEntropy
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.refit import refit

SHORT = {"epochs": 2, "batch_size": 32}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = write_shapes(tmp_path_factory.mktemp("few") / "images", train=28, test=4)
    for number in (6, 10):  # near copies
        Image.open(folder / "train/red/2.jpg").save(folder / f"train/red/{number}.jpg", quality=80 + number)
    return folder


@pytest.fixture(scope="module")
def data(images):
    return winnow.pack(images, images.parent / "packed", trusted=images / "test").folder


@pytest.mark.parametrize("case", FULL_CASES)
def test_a_method_keeps_the_rules_of_a_gpu(case, data, tmp_path):
    with pretend_device() as record:
        trainer = train_case(data, tmp_path, case, SHORT)
    assert record.steps == 2
    assert all(map(is_on_device, trainer.method.parameters()))


def test_a_whole_run_its_predictions_and_its_evaluation_keep_them(data, images, tmp_path):
    """With no probe, so that training judges the labels; with DALI, accumulation and bf16."""
    rest = {"data.decoder": None, "runtime.precision": "bf16", "runtime.device_batch_size": 16}
    rest |= {"scoring_pass": True, "data.skip_learnt": 0.5, "epochs": 3}
    with pretend_device():
        winnow.train(data, tmp_path / "run", settings=SETTINGS | SHORT | rest)
    with pretend_device():
        assert len(winnow.predict(tmp_path / "run", images / "test", top_k=2)) == 8
    with pretend_device():
        winnow.evaluate(tmp_path / "run", images / "test", tmp_path / "evaluation")


def test_the_default_of_a_gpu_keeps_them(data, tmp_path):
    """A transformer's top, above frozen blocks that see crops and flips."""
    file = with_weights("test_vit", tmp_path)["model.weights"]
    settings = {"audit.model": "test_vit", "audit.weights": file, "audit.image_size": 32}
    settings |= {"model.cache_trunk": False, "runtime.precision": "bf16", "data.decoder": "pillow"}
    with pretend_device() as record:
        winnow.train(data, tmp_path / "run", settings=settings | SHORT | {"metrics.port": None})
    model = RunFolder(tmp_path / "run").read_config()["model"]
    assert record.steps == 2 and model["name"] == "test_vit" and model["frozen_stages"] > 1


def test_the_audit_and_its_refit_keep_them(data, tmp_path):
    settings = SETTINGS | with_weights(SETTINGS["model.name"], tmp_path)
    with pretend_device():
        assert winnow.audit(data, tmp_path / "audit", settings=settings).samples == 28
    with pretend_device():
        assert len(refit(RunFolder(tmp_path / "audit"), {"train/red/2.jpg": "blue"})) >= 28


@pytest.mark.parametrize("as_if_large", [False, True])
def test_the_audit_of_given_features_keeps_them(monkeypatch, as_if_large):
    if as_if_large:
        monkeypatch.setattr("winnow.trainer.audit.neighbours._EXACT_UP_TO", 50)
        monkeypatch.setattr("winnow.trainer.audit.soft_labels._SPARSE_FROM", 2)
    labels = np.arange(90) % 3
    features = np.eye(8)[labels] + np.random.default_rng(0).normal(0, 0.2, (90, 8))
    features[3], labels[:2] = features[6], (1, -1)  # a copy, a wrong label and a missing one
    with pretend_device():
        assert winnow.find_label_issues(features, labels)["verdict"][0].as_py() == "mislabeled"


def test_the_crop_that_only_a_gpu_uses_keeps_them():
    with pretend_device():
        image, boxes = torch.ones(3, 8, 8, dtype=torch.uint8, device=DEVICE), torch.tensor([[[0, 0, 8, 1]]])
        assert is_on_device(crop_together([image], boxes.to(DEVICE), 4))


def main_on_a_pretend_device(arguments):
    with pretend_device():
        return main(arguments)


def test_two_ranks_keep_them_through_a_stop_and_a_resume(jobs, data):
    start = {"ranks": 2, "data": data, "settings": SHORT | {"batch_size": 8, "epochs": 1, "warmup_epochs": 0}}
    start["entry"] = main_on_a_pretend_device
    jobs.start(Before(STEP, 1, Raise(SIGTERM)), **start).expect(143)
    assert "Resuming after" in jobs.start(**start).expect(0)


class HostGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values.clone())
    backward = staticmethod(lambda context, gradient: gradient * torch.from_numpy(np.ones(1, np.float32)))


PLANTED = {
    "a host constant": ("Mixed devices", lambda batch: batch.labels + torch.arange(len(batch.labels))),
    "a host table": ("Mixed devices", lambda batch: torch.zeros(4)[batch.labels]),
    "a host total": ("Mixed devices", lambda batch: torch.zeros(()).add_(batch.labels.sum())),
    "a forgotten module": ("Mixed devices", lambda batch: torch.nn.Embedding(4, 2)(batch.labels)),
    "a host gradient": (
        "Mixed devices",
        lambda batch: HostGradient.apply(torch.ones(2, device=DEVICE, requires_grad=True)).sum().backward(),
    ),
    "a host generator": (
        "generator",
        lambda batch: torch.rand(2, device=DEVICE, generator=torch.Generator()),
    ),
    "NumPy": ("NumPy", lambda batch: np.asarray(batch.labels)),
    "a host collective": ("in the collective", lambda batch: Ranks.current().sum(torch.ones(2))),
    "a bare collective": ("in the collective", lambda batch: torch.distributed.all_reduce(torch.ones(2))),
    "item": ("waits", lambda batch: batch.labels.sum().item()),
    "if": ("waits", lambda batch: bool(batch.mask.any())),
    "tolist": ("waits", lambda batch: batch.labels.tolist()),
    "a mask": ("waits", lambda batch: batch.labels[batch.mask]),
    "unique": ("waits", lambda batch: batch.labels.unique()),
    "a download": ("waits", lambda batch: batch.labels.cpu()),
    "an upload": ("waits", lambda batch: torch.tensor([1.0], device=batch.labels.device)),
}


def test_each_planted_bug_is_caught_at_its_line(data, tmp_path, monkeypatch):
    caught = {}

    def buggy(method, batch, inputs, forward=CrossEntropy.forward):
        for name, (_, bug) in PLANTED.items():
            record.faults.clear()
            bug(batch)
            caught[name] = " ".join(record.faults)
        return forward(method, batch, inputs)

    monkeypatch.setattr(CrossEntropy, "forward", buggy)
    with pytest.raises(AssertionError, match="A step waits"), pretend_device() as record:
        train_case(data, tmp_path, "ce", SHORT)
    missed = [name for name, (kind, _) in PLANTED.items() if kind not in caught[name]]
    assert not missed
    assert all(__file__ in fault for fault in caught.values())
