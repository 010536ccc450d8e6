"""Why a healthy rank stops: a signal, the death of its launcher, or peers that it cannot reach."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from winnow.data_pipelines.errors import WinnowError


class Stopped(WinnowError):
    """All ranks stopped together, on request."""

    exit_code = 128 + signal.SIGTERM


class PeerLost(WinnowError):
    """Another rank died or went silent. Nothing is wrong with this one, so the job may simply restart."""

    exit_code = 75


class CannotCommunicate(WinnowError):
    """The ranks never met, or NCCL failed by itself. That may last, so restarts must have a limit."""

    exit_code = 76


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that is set when this rank is asked to stop. The ranks then agree on a step to stop at."""
    requested, done = threading.Event(), threading.Event()

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and requested.is_set() and not _LAUNCHERS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait; launchers repeat signals themselves
        requested.set()

    def watch(launchers: list[psutil.Process]) -> None:
        while not done.wait(1):
            if not all(map(is_alive, launchers)):
                requested.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    threading.Thread(target=watch, args=(_LAUNCHERS,), daemon=True).start()
    try:
        yield requested
    finally:
        done.set()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _find_launchers() -> list[psutil.Process]:
    parents = psutil.Process().parents()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return parents[:1]
    # The `deepspeed` command starts a second launcher, and passes no signal on to it.
    return parents[:2] if "CROSS_RANK" in os.environ else []


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# Looked up now: an orphan no longer knows who started it.
_LAUNCHERS = _find_launchers()
