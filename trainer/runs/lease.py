"""One job at a time in a run folder. A killed job's claim ends by itself."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from upath import UPath

from winnow.data_pipelines.errors import StorageError, WinnowError
from winnow.data_pipelines.storage import is_local, object_version, read_file, remove_file, write_if_unchanged

_BEAT_SECONDS = 3.0
_SILENT_BEATS = 5
_LEASE_FILE = ".lease"
_PROCESS_TOKEN = uuid.uuid4().hex


class FolderBusy(WinnowError):
    exit_code = 73

    def __init__(self, folder: UPath) -> None:
        super().__init__(f"Another job is writing to {folder}. Wait for it, or choose another --out.")


@contextmanager
def lease(folder: UPath) -> Iterator[None]:
    with _file_lock(folder) if is_local(folder) else _heartbeat(folder):
        yield


def confirm_lease(folder: UPath) -> None:
    """Call this before writing. A job that fell silent on an object store may have been replaced."""
    if not is_local(folder) and not _last_beat(folder).startswith(_owner()):
        raise FolderBusy(folder)


@contextmanager
def _file_lock(folder: UPath) -> Iterator[None]:
    if folder.is_file():
        raise WinnowError(f"{folder} is a file. --out takes a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(str(folder / ".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FolderBusy(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _heartbeat(folder: UPath) -> Iterator[None]:
    """Object stores have no locks, so the holder keeps rewriting a file. No clocks are compared.

    Each write names the version that it replaces, so one that arrives late cannot undo another job's claim.
    """
    file, released = folder / _LEASE_FILE, threading.Event()

    def beat(version: str | None) -> None:
        write_if_unchanged(file, _owner() + uuid.uuid4().hex.encode(), version)

    def keep_beating() -> None:
        while not released.wait(_BEAT_SECONDS):
            with suppress(WinnowError):  # the run itself reports an outage that lasts, or a lost claim
                version = object_version(file)
                confirm_lease(folder)
                beat(version)

    beat(_lapsed_version(folder))
    time.sleep(_BEAT_SECONDS / 3)  # on a server that ignores the condition, the job that wrote last goes on
    confirm_lease(folder)
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    is_reachable = True
    try:
        yield
    except StorageError:
        is_reachable = False  # do not wait out the same outage again; the claim will lapse
        raise
    finally:
        released.set()
        if is_reachable:
            heart.join()
            with suppress(WinnowError):
                confirm_lease(folder)
                remove_file(file)


def _owner() -> bytes:
    return f"{_PROCESS_TOKEN}-{os.getpid()}-".encode()  # a forked process inherits the token


def _lapsed_version(folder: UPath) -> str | None:
    """The version of a claim whose holder has fallen silent, or None if there is no claim."""
    first = object_version(folder / _LEASE_FILE)
    for _ in range(_SILENT_BEATS if first else 0):
        time.sleep(_BEAT_SECONDS)
        if (latest := object_version(folder / _LEASE_FILE)) is None:
            return None
        if latest != first:
            raise FolderBusy(folder)
    return first


def _last_beat(folder: UPath) -> bytes:
    try:
        return read_file(folder / _LEASE_FILE)
    except FileNotFoundError:
        return b""
