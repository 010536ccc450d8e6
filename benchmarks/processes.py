"""Python programs in processes of their own, and what they cost."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import psutil

from benchmarks import ROOT
from winnow.data_pipelines.cores import usable_cores

_LOG_TAIL = 3000
_MEMORY_INTERVAL = 0.05


class Finished(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float  # resident, without any child processes
    output: str


class Process:
    """`python ARGUMENTS` from the checkout. It is stopped if it outlives its `with` block."""

    def __init__(self, *arguments: object, environment: Mapping[str, str] | None = None) -> None:
        self._command = [sys.executable, *map(str, arguments)]
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed on exit)
        # A limit inherited from the shell would make the tables' count of cores untrue.
        variables = {**os.environ, "OMP_NUM_THREADS": str(usable_cores()), **(environment or {})}
        self._started = time.perf_counter()
        self._child = subprocess.Popen(
            self._command, stdout=self._log, stderr=self._log, cwd=ROOT, env=variables
        )
        self._peak_bytes = 0
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def _watch_memory(self) -> None:
        """Sampled, because the kernel's own peak for a child starts at its parent's size."""
        with suppress(psutil.NoSuchProcess):
            watched = psutil.Process(self._child.pid)
            while self._child.returncode is None:
                time.sleep(_MEMORY_INTERVAL)
                self._peak_bytes = max(self._peak_bytes, watched.memory_info().rss)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.terminate()
        self._child.wait()
        self._log.close()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def await_output(self, pattern: str) -> str:
        # Not `read`, which would move the position that the child writes at.
        while not (found := re.search(pattern, os.pread(self._log.fileno(), _LOG_TAIL, 0).decode())):
            if self.has_ended:
                raise SystemExit(f"{self.wait().output}\nThe command ended before it printed {pattern}.")
            time.sleep(0.01)
        return found[0]

    def terminate(self) -> None:
        self._child.terminate()

    def wait(self, expected_code: int = 0) -> Finished:
        _, status, usage = os.wait4(self._child.pid, 0)
        seconds, self._child.returncode = self.seconds, os.waitstatus_to_exitcode(status)
        self._log.seek(0)
        output = self._log.read()
        if self._child.returncode != expected_code:
            command = " ".join(self._command)
            raise SystemExit(f"{output[-_LOG_TAIL:]}\n{command} ended with code {self._child.returncode}.")
        return Finished(seconds, usage.ru_utime + usage.ru_stime, self._peak_bytes / 1e6, output)


def run_python(*arguments: object, environment: Mapping[str, str] | None = None) -> Finished:
    with Process(*arguments, environment=environment) as process:
        return process.wait()


def run_winnow(*arguments: object) -> Finished:
    return run_python("-m", "winnow", *arguments)


def set_flags(settings: Mapping[str, Any]) -> list[str]:
    """Sorted, so that the same settings always give the same command."""
    words = {None: "null", True: "true", False: "false"}
    return [
        f"--set={key}={words[value] if value is None or isinstance(value, bool) else value}"
        for key, value in sorted(settings.items())
    ]
