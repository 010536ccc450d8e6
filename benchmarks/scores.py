"""A training run's figures, as the tables show them."""

from benchmarks.bench import Bench, Result
from benchmarks.machine import describe_cores


def accuracy(run: Result) -> str:
    assert run.summary.test_accuracy is not None
    return f"{run.summary.test_accuracy:.1%}"


def f1(run: Result) -> str:
    assert run.summary.detection
    return f"{run.summary.detection.f1:.3f}"


def flagged(run: Result) -> str:
    return f"{1 - run.summary.verdicts['clean'] / run.summary.samples:.1%}"


def cpu_minutes(run: Result) -> str:
    return "Not counted: resumed" if run.cpu_seconds is None else f"{run.cpu_seconds / 60:.1f}"


def describe_training(bench: Bench, run: Result) -> str:
    info, config = run.folder.read_info(), run.folder.read_config()
    return (
        f"{run.summary.samples:,} training images of {len(info.classes)} classes; "
        f"`{config['model']['name']}` at {config['data']['image_size']} px for {config['epochs']} epochs; "
        f"one seed; {describe_cores(bench.cores_a_job)} a run."
    )
