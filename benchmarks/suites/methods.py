"""Every method on small tasks, which are cut down so that a CPU can finish them all."""

import statistics
from pathlib import Path

from benchmarks import datasets, last_stage, scores
from benchmarks.bench import Bench, Result, Settings
from benchmarks.tables import Table
from winnow.data_pipelines.index import Dataset
from winnow.trainer.methods import METHODS

# A probe would give every method the same verdicts, and `auto` a stronger backbone's help.
_CUT_DOWN = {"data.image_size": 64, "batch_size": 64, "epochs": 12, "seed": 0, "audit.probe": False}
_STORED_SIDE = 96  # decoding larger images would take longer than training on them
_CIFAR_IMAGES, _CIFAR_TEST_STEP = 3000, 2
_SYMMETRIC = datasets.noise("symmetric", 0.4)
_LAST_EPOCH_ONLY = {"test_every": 1000}
# That of clothing1m_snscl.json, with its rate scaled to this batch.
_CLOTHING_SCHEDULE = {
    "epochs": 15,
    "warmup_epochs": 1,
    "optimizer.lr": 0.0025,
    "optimizer.ramp_epochs": 1,
    "optimizer.schedule": "step",
    "optimizer.milestones": [10],
}


def every_method(bench: Bench) -> Table:
    def figures(name: str) -> list[str]:
        run = _train(bench, _grocery(bench), name, _SYMMETRIC)
        best = max(epoch.test_accuracy or 0 for epoch in run.folder.read_metrics())
        return [f"{best:.1%}", scores.accuracy(run), scores.f1(run)]

    rows = [
        [f"`{name}`", *figures(name), *([""] * 3 if name == "auto" else figures(f"{name}+snscl"))]
        for name in bench.size(sorted(METHODS, key=lambda name: name == "auto"), ["ce"])
    ]
    header = ["Method", "Best epoch", "Last epoch", "F1", "With SNSCL: best", "Last", "F1"]
    return Table(header, rows, _describe(_train(bench, _grocery(bench), "ce", _SYMMETRIC)))


def two_seeds(bench: Bench) -> Table:
    means, rows = {}, []
    for name in bench.size(["ce", "peer-loss", "mw-net", "mlc"], ["ce", "mlc"]):
        seeds = [_SYMMETRIC, _SYMMETRIC | _LAST_EPOCH_ONLY | {"seed": 1}]
        runs = [_train(bench, _grocery(bench), name, settings) for settings in seeds]
        means[name] = statistics.mean(run.summary.test_accuracy or 0 for run in runs)
        rows.append([f"`{name}`", *map(scores.accuracy, runs), f"{100 * (means[name] - means['ce']):+.1f}"])
    return Table(["Method", "Seed 0", "Seed 1", "Mean points over `ce`"], rows)


def mixture(bench: Bench) -> Table:
    sizes = _CIFAR_IMAGES, _CIFAR_TEST_STEP
    look_alikes = datasets.look_alikes(bench, *sizes)
    tasks: dict[str, tuple[Path, Settings]] = {
        "CIFAR-10, look-alikes": (look_alikes, {}),
        "The same, on Clothing-1M's schedule": (look_alikes, _CLOTHING_SCHEDULE),
        "The same, with 3 epochs of warm-up": (look_alikes, _CLOTHING_SCHEDULE | {"warmup_epochs": 3}),
        "CIFAR-10N `aggre`": (datasets.cifar10n(bench, "aggre", *sizes), {}),
        "CIFAR-10, true labels": (datasets.cifar10n(bench, "clean", *sizes), {}),
        "grocery81, class to class": (_grocery(bench), datasets.noise("asymmetric", 0.3)),
    }
    rows = []
    for task, (data, own) in list(tasks.items())[: bench.size(None, 1)]:
        settings = {**own, **_LAST_EPOCH_ONLY}
        runs = {"`ce`": _train(bench, data, "ce", settings)} | {
            f"`ce+snscl`, `{rule}`": _train(bench, data, "ce+snscl", settings | {"mixture": rule})
            for rule in ("guarded", "paper")
        }
        for name, run in runs.items():
            f1 = "" if "true labels" in task else scores.f1(run)
            rows.append([task, name, scores.accuracy(run), scores.flagged(run), f1])
    note = f"{_CIFAR_IMAGES:,} CIFAR training images, and half of its test images. One seed."
    return Table(["Labels", "Method", "Last epoch", "Labels flagged", "F1"], rows, note)


def open_set(bench: Bench) -> Table:
    rows, settings = [], datasets.noise("open-set", 0.2) | _LAST_EPOCH_ONLY
    for name in bench.size(["ce", "pnp-soft", "auto"], ["ce"]):
        run = _train(bench, _grocery(bench), name, settings)
        assert run.summary.detection
        auroc = run.summary.detection.out_of_distribution_auroc
        rows.append([f"`{name}`", scores.accuracy(run), scores.f1(run), f"{auroc:.3f}"])
    header = ["Method", "Test accuracy", "F1 for wrong labels", "AUROC for images of no class"]
    return Table(header, rows, _describe(run))


def _grocery(bench: Bench) -> Path:
    return datasets.grocery_with_trusted_split(bench, _STORED_SIDE)


def _train(bench: Bench, data: Path, name: str, settings: Settings) -> Result:
    settings = {**_CUT_DOWN, **settings, "method": name}
    if bench.quick:  # it must run without pretrained weights
        return bench.train(data, settings)
    classes = len(Dataset(data).manifest.classes)
    classes -= classes // 5 if settings.get("noise.kind") == "open-set" else 0
    return bench.train_module(data, settings, last_stage.last_stage, classes, settings["seed"])


def _describe(run: Result) -> str:
    classes, config = run.folder.read_info().classes, run.folder.read_config()
    return (
        f"{run.summary.samples:,} training images of {len(classes)} classes; the last stage of "
        f"`{last_stage.NAME}` at {config['data']['image_size']} px for {config['epochs']} epochs; one seed."
    )


TABLES = {"every-method": every_method, "two-seeds": two_seeds, "mixture": mixture, "open-set": open_set}
