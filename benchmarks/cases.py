"""Real images with known wrong labels, and resumable training runs on them."""

import argparse
import csv
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from winnow.data_pipelines.cores import usable_cores
from winnow.data_pipelines.index import MANIFEST_FILE
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.storage import locate
from winnow.data_pipelines.tables import write_csv
from winnow.trainer.runs.folder import EpochMetrics, RunFolder, Summary

CIFAR_IMAGES = 10_000
TRUSTED_A_CLASS = 2
RARE_CLASSES, RARITY = ("bird", "horse", "truck"), 50
Settings = Mapping[str, Any]


class Case(NamedTuple):
    data: str  # see `packed`
    noise: Settings


def _noise(kind: str, rate: float) -> Settings:
    return {"noise.kind": kind, "noise.rate": rate}


CASES = {
    "grocery-clean": Case("grocery81", _noise("symmetric", 0)),  # injecting nothing records the truth
    "grocery-sym40": Case("grocery81", _noise("symmetric", 0.4)),
    "grocery-sym70": Case("grocery81", _noise("symmetric", 0.7)),
    "grocery-asym30": Case("grocery81", _noise("asymmetric", 0.3)),
    "grocery-open": Case("grocery81", {**_noise("open-set", 0), "noise.held_out_classes": 16}),
    "grocery-open-sym20": Case("grocery81", {**_noise("open-set", 0.2), "noise.held_out_classes": 16}),
    "grocery-trusted-sym40": Case("grocery81-trusted", _noise("symmetric", 0.4)),
    "cifar-aggre": Case("aggre", {}),
    "cifar-rare": Case("rare", {}),
    "cifar-worst": Case("worst", {}),
}


class Run(NamedTuple):
    case: str
    name: str
    settings: Settings


class Result(NamedTuple):
    summary: Summary
    epochs: list[EpochMetrics]
    folder: RunFolder

    @property
    def last(self) -> float:
        return 100 * (self.summary.test_accuracy or 0)

    @property
    def best(self) -> float:
        return 100 * max(epoch.test_accuracy or 0 for epoch in self.epochs)

    @property
    def f1(self) -> float:
        assert self.summary.detection
        return self.summary.detection.f1

    @property
    def flagged(self) -> float:
        return 1 - self.summary.verdicts["clean"] / self.summary.samples

    @property
    def epoch_seconds(self) -> float:
        """After warm-up, which is plain training."""
        return statistics.median(epoch.seconds for epoch in self.epochs[len(self.epochs) // 2 :])

    @property
    def elapsed(self) -> list[float]:
        """Seconds at the end of each epoch. Start-up and the probe count; evaluation does not."""
        seconds = (epoch.seconds for epoch in self.epochs)
        return list(accumulate(seconds, initial=self.summary.seconds_before_training))[1:]

    def seconds_to_reach(self, accuracy: float) -> float:
        """NaN if no evaluation did."""
        if 100 * (self.summary.probe_accuracy or 0) >= accuracy:
            return self.summary.seconds_before_training
        reached = [100 * (epoch.test_accuracy or 0) >= accuracy for epoch in self.epochs]
        return self.elapsed[reached.index(True)] if any(reached) else math.nan


Results = dict[tuple[str, str], Result]


def case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a folder with grocery81/ and cifar10n/")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="finished runs are reused")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, sharing the cores; spoils timings")
    parser.add_argument("--set", dest="settings", action="append", default=[], metavar="KEY=VALUE")
    return parser


def packed(data: str, arguments: argparse.Namespace) -> Path:
    """grocery81, or CIFAR-10N by label column; `rare` is its `aggre` with three classes thinned out."""
    out = arguments.work / "data" / data
    if data == "grocery81":
        pack(arguments.data / data, out)
        return out
    if data == "grocery81-trusted":
        table = _with_trusted_split(arguments.data.resolve() / "grocery81", arguments.work / f"{data}.csv")
        pack(table, out, short_side=96)  # its runs use small images, and would spend their time decoding
        return out
    cifar, table = arguments.data.resolve() / "cifar10n", arguments.work / f"{data}.csv"
    if not table.exists():
        rows = list(csv.DictReader((cifar / "train.csv").read_text().splitlines()))[:CIFAR_IMAGES]
        if data == "rare":
            rows = [row for n, row in enumerate(rows) if row["aggre"] not in RARE_CLASSES or n % RARITY == 0]
        labelled = [(str(cifar / row["path"]), row.get(data, row["aggre"]), row["clean"]) for row in rows]
        write_csv(locate(table), ("path", "label", "truth"), labelled)
    if not (out / MANIFEST_FILE).exists():
        pack(table, out, test=cifar / "test.csv", truth_column="truth")
    return out


def _with_trusted_split(grocery: Path, table: Path) -> Path:
    rows = [
        (str(image), folder.name, "trusted" if split == "train" and n < TRUSTED_A_CLASS else split)
        for split in ("train", "test")
        for folder in sorted((grocery / split).iterdir())
        for n, image in enumerate(sorted(folder.iterdir()))
    ]
    write_csv(locate(table), ("path", "label", "split"), rows)
    return table


def run_all(runs: Sequence[Run], arguments: argparse.Namespace) -> Results:
    """Each run through the command line, by (case, name). Finished runs are only read."""
    datasets = {name: packed(name, arguments) for name in {CASES[run.case].data for run in runs}}
    threads = max(1, usable_cores() // arguments.jobs)
    environment = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)

    def finish(run: Run) -> Result:
        folder = RunFolder(
            arguments.work / "-".join([run.case, run.name, str(arguments.seed), *arguments.settings])
        )
        if not folder.summary.exists():
            case = CASES[run.case]
            settings = {"seed": arguments.seed, "metrics.port": "null", "data.workers": threads}
            pairs = [f"{key}={value}" for key, value in {**settings, **case.noise, **run.settings}.items()]
            flags = [part for pair in (*pairs, *arguments.settings) for part in ("--set", pair)]
            command = ["train", "--data", str(datasets[case.data]), "--out", str(folder.path), *flags]
            subprocess.run(
                [sys.executable, "-m", "winnow", *command], check=True, stdout=sys.stderr, env=environment
            )
        return Result(folder.read_summary(), folder.read_metrics(), folder)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        return {
            (run.case, run.name): result for run, result in zip(runs, pool.map(finish, runs), strict=True)
        }


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
