"""Plain training, SNSCL and `auto`, with default settings. Only the last has the audit's probe."""

from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks import datasets, scores
from benchmarks.bench import Bench, Result, Settings
from benchmarks.tables import Table

_METHODS: dict[str, Settings] = {
    "`ce`, plain training, with no probe": {"method": "ce", "audit.probe": False},
    "`ce+snscl`, with no probe": {"method": "ce+snscl", "audit.probe": False},
    "`auto`, the default": {"method": "auto"},
}
_SHORTCUTS = {"model.frozen_stages": 3, "data.start_size": 64, "data.skip_learnt": 0.75}
_NOISE = datasets.noise("symmetric", 0.4)
_TEST_AT_THE_END = {"test_every": 1000}

_Columns = Mapping[str, Callable[[Result], str]]
_WITH_TRUTH: _Columns = {"Test accuracy": scores.accuracy, "F1 for wrong labels": scores.f1}
_WITHOUT_TRUTH: _Columns = {"Test accuracy": scores.accuracy, "Labels flagged": scores.flagged}


def headline(bench: Bench) -> Table:
    return _compare(bench, datasets.class_folders(bench, "grocery81"), _NOISE, _METHODS, _WITH_TRUTH)


def human_noise(bench: Bench) -> Table:
    return _compare(bench, datasets.cifar10n(bench, "worst"), {}, _METHODS, _WITH_TRUTH)


def web_noise(bench: Bench) -> Table:
    return _compare(bench, datasets.class_folders(bench, "food10"), {}, _METHODS, _WITHOUT_TRUTH)


def shortcuts(bench: Bench) -> Table:
    changes = _SHORTCUTS | bench.size({}, {"data.start_size": 16})
    variants: dict[str, Settings] = {"Defaults": {}}
    variants |= {f"`{key}={value}`": {key: value} for key, value in changes.items()}
    shared = _NOISE | {"method": "auto"}  # so that the first row reuses the headline's run
    return _compare(bench, datasets.class_folders(bench, "grocery81"), shared, variants, _WITH_TRUTH)


def _compare(
    bench: Bench, data: Path, shared: Settings, variants: Mapping[str, Settings], columns: _Columns
) -> Table:
    runs = bench.each(lambda own: bench.train(data, {**_TEST_AT_THE_END, **shared, **own}), variants.values())
    columns = {**columns, "CPU minutes": scores.cpu_minutes}
    rows = [
        [name, *(score(run) for score in columns.values())] for name, run in zip(variants, runs, strict=True)
    ]
    return Table(["Run", *columns], rows, scores.describe_training(bench, runs[0]))


TABLES = {"headline": headline, "human-noise": human_noise, "web-noise": web_noise, "shortcuts": shortcuts}
