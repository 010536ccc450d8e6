"""Local folders and object stores behind one path type."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import tenacity
from upath import UPath

from data_pipelines.errors import StorageError, WinnowError, import_extra

Location = str | os.PathLike[str] | UPath
T = TypeVar("T")

RETRY_SECONDS = 60
_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
# Asking again cannot change these answers.
_FINAL_ERRORS = (FileNotFoundError, NotADirectoryError, PermissionError, WinnowError)


def locate(location: Location) -> UPath:
    """An absolute path for a local name or an s3://, gs:// or https:// URL."""
    scheme, is_url, _ = str(location).partition("://")
    if not is_url:
        return UPath(Path(str(location)).expanduser().resolve())
    if scheme not in _CLIENTS:
        raise WinnowError(f"{location}: use a local path, or an s3://, gs:// or https:// URL.")
    import_extra(_CLIENTS[scheme], "cloud")
    # Other processes write to the same folders, so a remembered listing would mislead.
    return UPath(str(location), use_listings_cache=False)


def is_local(path: UPath) -> bool:
    return not path.protocol


def with_retries(path: UPath, action: Callable[[], T]) -> T:
    """Run an action on `path`, riding out a short outage if it is on an object store."""
    if is_local(path):
        return action()
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, Exception) and not isinstance(error, _FINAL_ERRORS)
        ),
        wait=tenacity.wait_exponential(multiplier=0.2, max=4),
        stop=tenacity.stop_after_delay(RETRY_SECONDS),
    )
    try:
        return attempts(action)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise StorageError(f"{path} did not answer for {RETRY_SECONDS} s: {cause}") from cause


def exists(path: UPath) -> bool:
    # Unlike `path.exists()`, this does not take an outage for a missing file.
    try:
        with_retries(path, path.stat)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def read_file(path: UPath) -> bytes:
    return with_retries(path, path.read_bytes)


def write_file(path: UPath, content: bytes) -> None:
    """Write a file so that readers see all of it or none of it."""
    if not is_local(path):
        with_retries(path, lambda: path.fs.pipe_file(path.path, content))  # an upload is atomic
        return
    partial = Path(f"{path}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(str(path))
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise StorageError(f"Could not write {path}: {error.strerror}.") from error
