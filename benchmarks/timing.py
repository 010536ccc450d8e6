"""Stopwatches for functions and for commands."""

import subprocess
import sys
import time
from collections.abc import Callable

# Runs `winnow train`, and leaves as soon as its first step is done.
_FIRST_STEP = """
import os, sys
from winnow.trainer import cli, engine
step = engine.Engine.step
engine.Engine.step = lambda *arguments: (step(*arguments), os._exit(0))
sys.exit(cli.main() or 1)
"""


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def python_seconds(*arguments: object) -> float:
    command = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def winnow_seconds(*arguments: object) -> float:
    return python_seconds("-m", "winnow", *arguments)


def first_step_seconds(*flags: object) -> float:
    return python_seconds("-c", _FIRST_STEP, "train", *flags)
