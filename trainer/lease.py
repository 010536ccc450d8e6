"""One job at a time in a run folder. A killed job's claim ends by itself."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from upath import UPath

from data_pipelines.errors import WinnowError
from data_pipelines.storage import exists, is_local, read_file, with_retries, write_file

_BEAT_SECONDS = 3.0
_SILENT_BEATS = 4


class FolderBusy(WinnowError):
    exit_code = 73

    def __init__(self, folder: UPath) -> None:
        super().__init__(f"Another job is writing to {folder}. Wait for it, or choose another --out.")


@contextmanager
def lease(folder: UPath) -> Iterator[None]:
    with _file_lock(folder) if is_local(folder) else _heartbeat(folder):
        yield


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
    """Object stores have no locks, so the holder keeps rewriting a file. No clocks are compared."""
    path = folder / ".lease"
    owner = uuid.uuid4().hex.encode()

    def holder() -> bytes:
        return read_file(path) if exists(path) else b""

    if last_beat := holder():
        for _ in range(_SILENT_BEATS):
            time.sleep(_BEAT_SECONDS)
            if holder() not in (last_beat, b""):
                raise FolderBusy(folder)
    write_file(path, owner)
    time.sleep(1)  # of two jobs that start together, the one that wrote last goes on
    if not holder().startswith(owner):
        raise FolderBusy(folder)

    released = threading.Event()

    def beat() -> None:
        while not released.wait(_BEAT_SECONDS):
            with suppress(WinnowError):  # the run itself reports an outage that lasts
                write_file(path, owner + uuid.uuid4().bytes)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        with suppress(WinnowError, FileNotFoundError):
            with_retries(path, path.unlink)
