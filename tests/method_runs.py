"""Runs of the real loop on a one-layer network, without the results and the report."""

from pathlib import Path

import pytest
import safetensors.torch
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from tests.tiny import SPLIT_INVARIANT, TINY, with_weights
from winnow.trainer.methods import METHODS, build_method
from winnow.trainer.models.small_networks import SevenLayerCNN
from winnow.trainer.models.weights import portable
from winnow.trainer.recipes.loading import load_request
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.job import run_job
from winnow.trainer.training.judging import judge_by_probe
from winnow.trainer.training.loop import Trainer
from winnow.trainer.training.method_context import method_context

NAMES = [name for name in METHODS if name != "auto"]
EXTRAS = {"mixup.alpha": 1.0, "weight_average.momentum": 0.9}
PAPER_OPTIONS = {
    "mixture": "paper",
    "data.balance_classes": True,
    "snscl.hidden_layers": 2,
    "co_teaching.pseudo_label_weight": 0.5,
    "co_teaching.confidence_weight": 0.1,
}
CASES = {name + suffix: (name + suffix, {}) for name in NAMES for suffix in ("", "+snscl")} | {
    "auto": ("auto", {}),
    "ce with extras": ("ce", EXTRAS),
    "co-teaching+snscl with extras": ("co-teaching+snscl", EXTRAS),
    "balanced, extended co-teaching+snscl": ("co-teaching+snscl", PAPER_OPTIONS),
    "mlc+snscl with extras": ("mlc+snscl", EXTRAS),
}
PLAIN_CASES = [case for case in CASES if not case.endswith("+snscl")]
FULL_CASES = [case for case in CASES if case not in NAMES]  # SNSCL runs all of its base method too

SETTINGS = TINY | {
    "model.name": "one_layer_cnn",
    "data.image_size": 16,
    "data.decoder": "pillow",
    "runtime.precision": "fp32",
    "optimizer.lr": 0.05,
    "test_every": 99,
    "snscl.projection_size": 8,
    "snscl.queue_size": 4,
    # Given, so that selection is at work whatever the mixture finds.
    "co_teaching.keep_rate": 0.7,
    "jocor.keep_rate": 0.7,
    "cdr.keep_rate": 0.7,
}
ANY_SPLIT = SPLIT_INVARIANT | {"model.name": "one_layer_cnn.plain", "epochs": 2}

default_cfgs = generate_default_cfgs(
    {f"one_layer_cnn.{tag}": {"classifier": "fc"} for tag in ("normalised", "plain")}
)


class OneLayerCNN(SevenLayerCNN):
    def __init__(self, normalised, num_classes=4, in_chans=3):
        nn.Module.__init__(self)
        self.num_classes, self.num_features = num_classes, 16
        norm = nn.BatchNorm2d(16) if normalised else nn.Identity()
        self.stages = nn.Sequential(nn.Sequential(nn.Conv2d(in_chans, 16, 4, 4), norm, nn.ReLU()))
        self.hidden = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(16, num_classes)


@register_model
def one_layer_cnn(pretrained=False, **options):
    normalised = options["pretrained_cfg"] != "plain"
    return build_model_with_cfg(OneLayerCNN, "one_layer_cnn", pretrained, normalised=normalised, **options)


class Done(Exception):
    pass


def train_case(data, out, case, settings=None, before=None):
    """The trainer, once it has trained. `before` is given it first."""
    method, own = CASES.get(case, (case, {}))
    places = {"data.path": str(data), "out": str(out), "method": method}

    settings = SETTINGS | own | places | (settings or {})
    if method == "auto":
        settings |= with_weights(settings["model.name"], Path(data).parent)

    def work(job):
        context = method_context(job, judge_by_probe(job) if job.recipe.audit.probe else None)
        trainer = Trainer(build_method(job.recipe, context), job)
        if before:
            before(trainer)
        trainer.train()
        raise Done(trainer)

    with pytest.raises(Done) as done:
        run_job(load_request(None, settings), work, None)
    return done.value.args[0]


def train_on_every_rank(places):
    (data, folder), ranks = places, Ranks.current()
    with ranks.joined(240):  # the runs take this group for their caller's
        for case in FULL_CASES:
            state = train_case(data, folder / case, case, ANY_SPLIT).engine.state()
            safetensors.torch.save_file(portable(state), folder / f"{case}.{ranks.rank}")
        state = train_case(data, folder / "normalised", "ce with extras").engine.state()
        safetensors.torch.save_file(portable(state), folder / f"normalised.{ranks.rank}")
