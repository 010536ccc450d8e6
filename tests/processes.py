"""Real ranks with real signals, forked from a server that has done the slow imports once."""

import functools
import gc
import itertools
import json
import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tests.loopback import loopback_store
from tests.tiny import TINY, flags, weights, with_weights
from winnow.trainer.cli import main

PATIENCE = 180  # seconds; only a failing test waits this long
STEP = "winnow.trainer.training.engine:Engine.step"

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *(
            "tests.processes",
            "winnow.trainer.commands.train",
            "winnow.trainer.report.run_page",
            "winnow.data_pipelines.loading.decoders.dali",
            "pytest",
        ),
        *("deepspeed.runtime.engine", "torch.utils.cpp_extension", "sklearn.manifold", "s3fs", "pandas"),
    ]
)


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return result


def free_ports(count):
    """From below the range that the kernel hands out, so that no outgoing connection takes one meanwhile.

    Nor does another worker of pytest-xdist, because they take the numbers in turn.
    """
    ports, workers = [], int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while len(ports) < count:
        port = 10_000 + (os.getpid() * 97 + next(_PORT_NUMBERS)) % (20_000 // workers) * workers + worker
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
    return ports


_PORT_NUMBERS = itertools.count()


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()


@dataclass
class Before:
    """In a rank, call `action(*arguments)` before some calls of `target`, which count from 1."""

    target: str
    calls: int | range | None  # None: all
    action: Callable
    rank: int | None = None

    def __call__(self):
        if self.rank not in (None, int(os.environ["RANK"])):
            return
        module, _, path = self.target.partition(":")
        parent, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{parent}" if parent else module)
        original, numbers = getattr(owner, name), itertools.count(1)
        calls = [self.calls] if isinstance(self.calls, int) else self.calls

        @functools.wraps(original)
        def hooked(*arguments, **options):
            if calls is None or next(numbers) in calls:
                self.action(*arguments)
            return original(*arguments, **options)

        setattr(owner, name, hooked)


@dataclass
class Assign:
    """In a rank, change a module's constant."""

    module: str
    name: str
    value: object

    def __call__(self, *_):
        module = pkgutil.resolve_name(self.module)
        assert hasattr(module, self.name)
        setattr(module, self.name, self.value)


@dataclass
class Raise:
    number: signal.Signals

    def __call__(self, *_):
        os.kill(os.getpid(), self.number)


@dataclass
class Gate:
    """Holds a rank until the test lets it go on."""

    file: Path

    def __call__(self, *_):
        self.file.touch()
        wait_for(lambda: not self.file.exists(), "the gate to open")

    def wait(self, job):
        def reached():
            assert None in [rank.exitcode for rank in job.ranks], job.output()
            return self.file.exists()

        wait_for(reached, "a rank to reach the gate")

    def open(self):
        self.file.unlink()


@dataclass
class StepLog:
    """Notes the rows of every step that a rank begins."""

    file: Path

    def __call__(self, engine, images, key, *_):
        with self.file.open("a") as file:
            file.write(json.dumps([*key[1:], images.rows[images.mask].tolist()]) + "\n")

    def read(self):
        return [json.loads(line) for line in self.file.read_text().splitlines()]

    def rows(self, epoch):
        return sorted(row for number, _, rows in self.read() if number == epoch for row in rows)


def _rank(entry, arguments, environment, log, faults):
    gc.freeze()  # or the first full collection would copy all of the server's memory
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    torch.set_num_threads(1)
    for fault in faults:
        fault()
    sys.exit(entry(arguments))


class TrainingJob:
    def __init__(self, arguments, ranks, faults, logs, entry=main):
        logs.mkdir()
        self._logs = [logs / f"{rank}.log" for rank in range(ranks)]
        self._store, meeting = loopback_store()
        shared = meeting | {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        self.ranks = []
        for rank, log in enumerate(self._logs):
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            log.touch()
            self.ranks.append(
                _FORKS.Process(target=_rank, args=(entry, arguments, os.environ | own, log, faults))
            )
            self.ranks[-1].start()

    def output(self, rank=None):
        return "".join(log.read_text() for log in (self._logs if rank is None else [self._logs[rank]]))

    def exit_code(self, rank):
        self.ranks[rank].join(PATIENCE)
        return self.ranks[rank].exitcode

    def expect(self, *codes):
        """Wait for every rank, and return what they printed. One code stands for all ranks."""
        found = [self.exit_code(rank) for rank in range(len(self.ranks))]
        assert found == list(codes) * (len(found) // len(codes)), f"{found}\n{self.output()}"
        return self.output()

    def kill(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


class Jobs(ExitStack):
    """Starts jobs of the default method, probe included, and leaves none behind."""

    def __init__(self, data, folder):
        super().__init__()
        self.data, self.out, self._folder, self._numbers = data, folder / "run", folder, itertools.count()
        # With nothing held out, the tests can count on every image and step.
        self._settings = TINY | with_weights(TINY["model.name"], folder) | {"data.held_out_share": 0.0}

    def start(self, *faults, ranks=1, settings=None, data=None, out=None, entry=main):
        arguments = ["train", f"--data={data or self.data}", f"--out={out or self.out}"]
        logs = self._folder / f"logs-{next(self._numbers)}"
        arguments += flags(self._settings | (settings or {}))
        job = TrainingJob(arguments, ranks, faults, logs, entry)
        self.callback(job.kill)
        return job


def checkpoint_names(run):
    return sorted(path.stem for path in (run / "checkpoints").glob("*.json"))


def assert_same_model(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)
