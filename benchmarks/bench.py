"""What a suite is given: the command's options, and results that are made once and then reused.

    data = bench.winnow("pack", photos).path
    run = bench.train(data, {"method": "gce"})
    run.summary.test_accuracy, run.cpu_seconds

A stored result's folder is named after a digest of Winnow's source, the libraries' versions, the machine,
the data and the settings. A change to any of them therefore leads to another folder.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import winnow
from benchmarks import ROOT
from benchmarks.digests import digest, library_versions, source_digest
from benchmarks.machine import CORES, describe_machine
from benchmarks.processes import run_winnow, set_flags
from winnow.data_pipelines.cores import usable_cores
from winnow.trainer.runs.folder import RunFolder, Summary

PRODUCT = ROOT / "winnow"
TINY_MODEL = {"model.name": "test_resnet", "model.pretrained": False, "data.image_size": 32}

Settings = Mapping[str, Any]
Item = TypeVar("Item")
Value = TypeVar("Value")


class Unavailable(Exception):
    """A table needs data or a program that is not here."""


@dataclass(frozen=True)
class Result:
    """What a `winnow` command wrote to its `--out`."""

    path: Path
    cpu_seconds: float | None  # None if the command was resumed, or had no process of its own

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @cached_property
    def summary(self) -> Summary:
        return self.folder.read_summary()


@dataclass(frozen=True)
class Bench:
    work: Path
    data: Path | None = None
    jobs: int = 1
    repeats: int = 1
    quick: bool = False
    settings: Settings = field(default_factory=dict)  # from `--set`

    @property
    def cores_a_job(self) -> int:
        return CORES // self.jobs

    def size(self, full: Value, quick: Value) -> Value:
        return quick if self.quick else full

    def training_settings(self, settings: Settings) -> dict[str, Any]:
        tiny = self.size({}, TINY_MODEL | {"epochs": 2})
        return {"metrics.port": None, **settings, **tiny, **self.settings}

    def train(self, data: Path, settings: Settings) -> Result:
        return self.winnow("train", "--data", data, *set_flags(self.training_settings(settings)))

    def train_module(self, data: Path, settings: Settings, build: Callable[..., Any], *sizes: int) -> Result:
        """Train `build(*sizes)` in this process, so that it can keep things from one run to the next."""
        settings = self.training_settings(settings)
        place = self._place("train", data, set_flags(settings), Path(inspect.getfile(build)), sizes)
        out, record = place / "out", place / "finished.json"
        if not record.exists():
            print("winnow.train", data, *set_flags(settings), "--out", out, file=sys.stderr, flush=True)
            winnow.train(data, out, model=build(*sizes), settings=settings)
            _write_whole(record, {})
            shutil.rmtree(out / "checkpoints", ignore_errors=True)
        return Result(out, None)

    def winnow(self, command: str, *arguments: str | Path, reads: Sequence[Path] = ()) -> Result:
        """Run `winnow COMMAND ARGUMENTS --out FOLDER`, resume it, or reuse what it wrote.

        Pass inputs as absolute `Path`s. `reads` names any others, such as the images of a table.
        """
        place = self._place(command, arguments, reads, usable_cores())
        out, record = place / "out", place / "finished.json"
        if not record.exists():
            print("winnow", command, *arguments, "--out", out, file=sys.stderr, flush=True)
            is_resumed = out.exists()
            place.mkdir(parents=True, exist_ok=True)
            finished = run_winnow(command, *arguments, "--out", out)
            (place / "log.txt").write_text(finished.output)
            _write_whole(record, {"cpu_seconds": None if is_resumed else finished.cpu_seconds})
            shutil.rmtree(out / "checkpoints", ignore_errors=True)  # most of a finished run's size
        return Result(out, json.loads(record.read_text())["cpu_seconds"])

    def made(self, make: Callable[..., object], *arguments: object) -> Path:
        """The folder that `make(folder, *arguments)` fills. An edit to the benchmarks makes it anew."""
        place = self._place(make.__name__, make.__module__, arguments, source_digest(ROOT / "benchmarks"))
        out, record = place / "out", place / "finished.json"
        if not record.exists():
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir(parents=True)
            make(out, *arguments)
            _write_whole(record, {})
        return out

    def measured(self, measure: Callable[..., Value], *arguments: object) -> Value:
        """`measure(*arguments)`, stored as JSON. It must depend on nothing but its arguments."""

        def measurement(folder: Path, *_: object) -> None:
            _write_whole(folder / "value.json", measure(*arguments))

        folder = self.made(measurement, measure.__module__, measure.__qualname__, arguments)
        return json.loads((folder / "value.json").read_text())

    def each(self, work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """`work` on each item, `--jobs` at a time. Each job's commands get cores of their own."""
        if self.jobs == 1:
            return [work(item) for item in items]
        cores = sorted(os.sched_getaffinity(0))
        shares = [cores[job :: self.jobs][: self.cores_a_job] for job in range(self.jobs)]
        # This binds only the calling thread, and the processes that it starts.
        with ThreadPoolExecutor(self.jobs, initializer=lambda: os.sched_setaffinity(0, shares.pop())) as pool:
            return list(pool.map(work, items))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder for a timed command, whose output is never reused."""
        self.work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.work) as folder:
            yield Path(folder)

    @cached_property
    def _code(self) -> tuple[str, dict[str, str]]:
        return source_digest(PRODUCT), library_versions()

    def _place(self, name: str, *inputs: object) -> Path:
        if source_digest(PRODUCT) != self._code[0]:
            raise SystemExit("Winnow's source has changed since this benchmark began. Run it again.")
        return self.work / f"{name}-{digest(self._code, describe_machine(), inputs)}"


def _write_whole(file: Path, value: object) -> None:
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(value))
    partial.replace(file)
