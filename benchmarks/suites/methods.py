"""Every method on one small task, which is cut down so that a CPU can finish them all."""

import statistics
from collections.abc import Sequence

from benchmarks import datasets, scores
from benchmarks.bench import Bench, Result, Settings
from benchmarks.tables import Table
from winnow.trainer.methods import METHODS

_CUT_DOWN = {
    "model.name": "resnet18.tv_in1k",
    "model.frozen_stages": 4,
    "data.image_size": 64,
    "batch_size": 64,
    "epochs": 12,
}
_STORED_SIDE = 96  # decoding larger images would take longer than training on them
_WITHOUT_SNSCL = ("pnp-hard", "pnp-soft", "auto")


def every_method(bench: Bench) -> Table:
    bases = [name for name in METHODS if name not in _WITHOUT_SNSCL]
    names = [*(name for base in bases for name in (base, f"{base}+snscl")), *_WITHOUT_SNSCL]
    runs = _train(bench, bench.size(names, ["ce", "mlc+snscl"]), datasets.noise("symmetric", 0.4))
    rows = [
        [
            f"`{name}`",
            f"{max(epoch.test_accuracy or 0 for epoch in run.folder.read_metrics()):.1%}",
            scores.accuracy(run),
            scores.f1(run),
            f"{_epoch_seconds(run) / _epoch_seconds(runs['ce']):.2f}",
        ]
        for name, run in runs.items()
    ]
    header = ["Method", "Best epoch", "Last epoch", "F1 for wrong labels", "Epoch time over `ce`"]
    return Table(header, rows, scores.describe_training(bench, runs["ce"]))


def open_set(bench: Bench) -> Table:
    names = bench.size(["ce", "pnp-soft", "auto"], ["ce"])
    runs = _train(bench, names, datasets.noise("open-set", 0.2) | {"test_every": 1000})
    rows = []
    for name, run in runs.items():
        assert run.summary.detection
        auroc = run.summary.detection.out_of_distribution_auroc
        rows.append([f"`{name}`", scores.accuracy(run), scores.f1(run), f"{auroc:.3f}"])
    header = ["Method", "Test accuracy", "F1 for wrong labels", "AUROC for images of no class"]
    return Table(header, rows, scores.describe_training(bench, runs["ce"]))


def _train(bench: Bench, names: Sequence[str], settings: Settings) -> dict[str, Result]:
    data = datasets.grocery_with_trusted_split(bench, _STORED_SIDE)

    def train(name: str) -> Result:
        # A probe would give every method the same verdicts. Only `auto` trains on them.
        return bench.train(data, {**_CUT_DOWN, **settings, "method": name, "audit.probe": name == "auto"})

    runs = bench.each(train, names)
    return dict(zip(names, runs, strict=True))


def _epoch_seconds(run: Result) -> float:
    """In the second half of the run, because warm-up is plain training."""
    epochs = run.folder.read_metrics()
    return statistics.median(epoch.seconds for epoch in epochs[len(epochs) // 2 :])


TABLES = {"every-method": every_method, "open-set": open_set}
