"""What `winnow train` delivers with its default settings, beside plain training and the usual script."""

import random
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks import datasets, scores
from benchmarks.bench import Bench, Result, Settings
from benchmarks.exported import agreement_with_predict
from benchmarks.kept import table_of
from benchmarks.machine import describe_cores
from benchmarks.processes import set_flags
from benchmarks.stock.cleanlab_audit import REGULARISATIONS, predicted_after_cleanlab
from benchmarks.tables import Table
from winnow import Dataset
from winnow.trainer.cli.demo import write_digits
from winnow.trainer.recipes.derived import BACKBONE
from winnow.trainer.training.kept_features import features_of_run

_SEEDS = (0, 1, 2)
_CIFAR_IMAGES, _CIFAR_TEST_STEP = 5000, 5
_RESNET = {"model.name": "resnet18.tv_in1k"}
_LESS_TIME: dict[str, Settings] = {
    "112 px": {"audit.image_size": 112},
    "84 px, 6 epochs": {"audit.image_size": 84, "epochs": 6},
    "56 px, only the probe": {"audit.image_size": 56, "epochs": 0},
}
_EXPORTED_IMAGES = 500
_SHORTCUTS = {"model.frozen_stages": 3, "data.start_size": 64, "data.skip_learnt": 0.75}
_NOISE = datasets.noise("symmetric", 0.4)
_TEST_AT_THE_END = {"test_every": 1000}
_METHODS: dict[str, Settings] = {
    "`ce`, plain training of ResNet-18": {"method": "ce", "audit.probe": False, **_TEST_AT_THE_END},
    "`auto`, the default": {"seed": _SEEDS[0]},
}
_COLUMNS: Mapping[str, Callable[[Result], str]] = {
    "Test accuracy": scores.accuracy,
    "F1 for wrong labels": scores.f1,
    "CPU minutes": scores.cpu_minutes,
}


def headline(bench: Bench) -> Table:
    return _compare(bench, datasets.class_folders(bench, "grocery81"), _NOISE, _METHODS)


def defaults(bench: Bench) -> Table:
    cases = _grocery_and_cifar(bench) | {
        "food10, web labels": (datasets.class_folders(bench, "food10"), {}),
        "Digits, 40% symmetric": (bench.winnow("pack", bench.made(write_digits)).path, _NOISE),
    }
    rows = []
    for name, (data, noise) in cases.items():
        runs = bench.each(partial(bench.train, data), [{**noise, "seed": seed} for seed in _SEEDS])
        script = statistics.mean(_script_accuracy(bench, data, run) for run in runs)
        accuracies = [run.summary.test_accuracy or 0 for run in runs]
        probes = statistics.mean(run.summary.probe_accuracy or 0 for run in runs)
        seeds = ", ".join(f"{100 * accuracy:.1f}" for accuracy in accuracies)
        ours = f"{statistics.mean(accuracies):.1%} ({seeds})"
        rows.append([name, ours, f"{probes:.1%}", f"{script:.1%}", scores.cpu_minutes(runs[0])])
    note = f"Means of {len(_SEEDS)} seeds; {describe_cores(bench.cores_a_job)} a run."
    return Table(["Data", "Test accuracy", "Its probe", "The script", "CPU minutes"], rows, note)


def less_time(bench: Bench) -> Table:
    cases = _grocery_and_cifar(bench)

    def cells(settings: Settings) -> list[str]:
        runs = [bench.train(data, {**noise, **settings}) for data, noise in cases.values()]
        return [f"{scores.accuracy(run)} in {scores.cpu_minutes(run)}" for run in runs]

    variants: dict[str, Settings] = bench.size(_LESS_TIME, {"None": {}})
    rows = [
        [name, *found] for name, found in zip(variants, bench.each(cells, variants.values()), strict=True)
    ]
    note = f"Test accuracy, and CPU minutes. One seed; {describe_cores(bench.cores_a_job)} a run."
    return Table(["Change", *cases], rows, note)


def other_models(bench: Bench) -> Table:
    cases = _grocery_and_cifar(bench)
    runs = bench.each(lambda case: _student(bench, *case), cases.values())
    rows = [
        [name, run.folder.read_info().image_size, scores.accuracy(run), scores.cpu_minutes(run)]
        for name, run in zip(cases, runs, strict=True)
    ]
    note = f"One seed; {describe_cores(bench.cores_a_job)} a run. It reuses its teacher's features."
    return Table(["Data", "Pixels", "Test accuracy", "CPU minutes"], rows, note)


def exports(bench: Bench) -> Table:
    (grocery, on_grocery), (cifar, on_cifar) = _grocery_and_cifar(bench).items()
    photographs = [row.path for row in datasets.photograph_rows(bench, "grocery81", "test")]
    small = [row.path for row in datasets.cifar10n_rows(bench, "clean")]
    rows = []
    for name, model, run, files in (
        (grocery, "The default", _default(bench, *on_grocery), photographs),
        (grocery, "ResNet-18", _student(bench, *on_grocery), photographs),
        (cifar, "ResNet-18", _student(bench, *on_cifar), small),
    ):
        chosen = random.Random(0).sample(files, min(len(files), _EXPORTED_IMAGES))
        agreeing = bench.measured(agreement_with_predict, run.path, chosen)
        rows.append([name, model, *(f"{count} of {len(chosen)}" for count in agreeing)])
    return Table(["Data", "Model", "timm agrees", "ONNX agrees"], rows)


def shortcuts(bench: Bench) -> Table:
    changes = _SHORTCUTS | bench.size({}, {"data.start_size": 16})
    variants: dict[str, Settings] = {"None": {}}
    variants |= {f"`{key}={value}`": {key: value} for key, value in changes.items()}
    shared = _NOISE | _RESNET | _TEST_AT_THE_END
    return _compare(bench, datasets.class_folders(bench, "grocery81"), shared, variants)


def _grocery_and_cifar(bench: Bench) -> dict[str, tuple[Path, Settings]]:
    return {
        "grocery81, 40% symmetric": (datasets.class_folders(bench, "grocery81"), _NOISE),
        "CIFAR-10N `worst`": (datasets.cifar10n(bench, "worst", _CIFAR_IMAGES, _CIFAR_TEST_STEP), {}),
    }


def _default(bench: Bench, data: Path, noise: Settings) -> Result:
    return bench.train(data, {**noise, "seed": _SEEDS[0]})


def _student(bench: Bench, data: Path, noise: Settings) -> Result:
    teacher = _default(bench, data, noise)
    return bench.train(data, {**noise, **_RESNET, **_TEST_AT_THE_END, "audit.features_from": teacher.path})


def _script_accuracy(bench: Bench, data: Path, run: Result) -> float:
    """On the default backbone's features, with whichever regularisation does best on the test split."""
    with_features = run
    if not bench.quick and run.folder.read_config()["audit"]["model"] != BACKBONE:
        with_features = bench.winnow("audit", "--data", data, *set_flags({"audit.model": BACKBONE}))
    dataset, table = Dataset(data), table_of(run)
    train, test = dataset.samples()[table.sample_id], dataset.samples("test")
    learnt, tested = (
        features_of_run(with_features.folder, samples.digest).features.astype("float32")
        for samples in (train, test)
    )
    return max(
        float((predicted_after_cleanlab(learnt, table.given, tested, regularisation) == test.label).mean())
        for regularisation in REGULARISATIONS
    )


def _compare(bench: Bench, data: Path, shared: Settings, variants: Mapping[str, Settings]) -> Table:
    runs = bench.each(lambda own: bench.train(data, {**shared, **own}), variants.values())
    rows = [
        [name, *(score(run) for score in _COLUMNS.values())] for name, run in zip(variants, runs, strict=True)
    ]
    classes, cores = len(runs[0].folder.read_info().classes), describe_cores(bench.cores_a_job)
    note = f"{runs[0].summary.samples:,} training images of {classes} classes; one seed; {cores} a run."
    return Table(["Run", *_COLUMNS], rows, note)


TABLES = {
    "headline": headline,
    "defaults": defaults,
    "less-time": less_time,
    "other-models": other_models,
    "exports": exports,
    "shortcuts": shortcuts,
}
