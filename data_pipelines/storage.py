"""Local folders and object stores behind one path type."""

import errno
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from upath import UPath

from winnow.data_pipelines.errors import StorageError, WinnowError, import_extra, path_mistake

Location = str | os.PathLike[str] | UPath
T = TypeVar("T")

RETRY_SECONDS = 60
PARALLEL_REQUESTS = 32
_SILENCE_SECONDS = 20
_SLOWEST_UPLOAD = 256 * 1024  # bytes a second
_WEB = ("http", "https")
_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
# Asking again cannot change these answers.
_FINAL_ERRORS = (FileNotFoundError, NotADirectoryError, WinnowError)


def is_url(location: Location) -> bool:
    return "://" in str(location)


def locate(location: Location) -> UPath:
    """An absolute path for a local name or an s3://, gs:// or https:// URL."""
    if not is_url(location):
        return UPath(Path(str(location)).expanduser().resolve())
    # Other processes write to the same folders, so a remembered listing would mislead.
    path = UPath(str(location), use_listings_cache=False, **_client_options(url_scheme(location)))
    if path.protocol == "s3":
        # Nested retries would multiply to half an hour. This client is ours alone, as its options are.
        path.fs.retries = 1
    return path


def url_scheme(url: Location) -> str:
    scheme = str(url).partition("://")[0]
    if scheme not in _CLIENTS:
        raise WinnowError(f"{url}: use a local path, or an s3://, gs:// or https:// URL.")
    return scheme


def _client_options(scheme: str) -> dict[str, Any]:
    """Make a client give up on a silent server, and leave the retrying to `with_retries`."""
    import_extra(_CLIENTS[scheme], "cloud")
    if scheme == "s3":
        limits = {"read_timeout": _SILENCE_SECONDS, "retries": {"total_max_attempts": 1}}
        return {"config_kwargs": limits | {"max_pool_connections": PARALLEL_REQUESTS}}
    # A limit on the whole request would also end a long download that is going well.
    aiohttp = import_extra("aiohttp", "cloud")
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    if scheme in _WEB:
        return {"client_kwargs": {"timeout": timeout}}
    return {"requests_timeout": timeout, "session_kwargs": {"middlewares": (_time_out_once,)}}


async def _time_out_once(request: object, send: Callable[[Any], Awaitable[T]]) -> T:
    """gcsfs repeats a request six times after aiohttp's kind of timeout, but not after Python's."""
    try:
        return await send(request)
    except TimeoutError as error:
        raise TimeoutError(str(error)) from error


def is_local(path: UPath) -> bool:
    return not path.protocol


def with_retries(path: UPath, action: Callable[[], T]) -> T:
    """Run an action on `path`, riding out a short outage if it is on an object store."""
    if is_local(path):
        return action()

    def attempt() -> T:
        try:
            return action()
        except Exception as error:
            raise _real_error(path, error)  # noqa: B904 (often the very same error)

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, Exception) and not isinstance(error, _FINAL_ERRORS)
        ),
        wait=tenacity.wait_exponential(multiplier=0.2, max=2),
        # A large transfer may fail for the first time after longer than that.
        stop=tenacity.stop_after_delay(RETRY_SECONDS) & tenacity.stop_after_attempt(2),
    )
    try:
        return attempts(attempt)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise StorageError(
            f"{path} did not answer for {RETRY_SECONDS} s ({cause!r}). "
            "Run the same command again when it is back."
        ) from cause


def _real_error(path: UPath, error: BaseException) -> BaseException:
    if path.protocol in _WEB and isinstance(error, FileNotFoundError) and error.__cause__:
        # fsspec reports every failed look-up of a web address as a missing file.
        if getattr(error.__cause__, "status", None) == HTTPStatus.NOT_FOUND:
            return error
        error = error.__cause__
    is_refusal = (
        isinstance(error, PermissionError)
        or getattr(error, "status", None) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        or getattr(error, "code", None) == HTTPStatus.UNAUTHORIZED  # gcsfs's 401
        or (type(error) is OSError and str(error).startswith("Forbidden: "))  # and its 403
        or type(error).__name__ == "NoCredentialsError"  # botocore's, which may not be installed
    )
    if is_refusal:
        return WinnowError(f"Access to {path} was refused ({error}). Check your credentials.")
    if isinstance(error, FileNotFoundError) and str(path) not in str(error):
        return FileNotFoundError(f"{path}: {error}")
    return error


def exists(path: UPath) -> bool:
    # Unlike `path.exists()`, this does not take an outage for a missing file.
    try:
        with_retries(path, path.stat)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def list_names(folder: UPath) -> list[str]:
    """Unlike `folder.iterdir()`, this does not take an outage for a missing folder."""
    try:
        entries = with_retries(folder, lambda: folder.fs.ls(folder.path, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != folder.path]


def remove_file(path: UPath) -> None:
    with suppress(FileNotFoundError):
        with_retries(path, lambda: path.fs.rm_file(path.path))


def require_writable(path: UPath) -> None:
    if path.protocol in _WEB:
        raise WinnowError(f"{path} can only be read. Write to a local path, or an s3:// or gs:// URL.")


def read_file(path: UPath) -> bytes:
    return with_retries(path, path.read_bytes)


def write_file(path: UPath, content: bytes) -> None:
    """Write a file so that readers see all of it or none of it."""
    require_writable(path)
    if not is_local(path):
        with_retries(path, lambda: _upload(path, content))  # an upload is atomic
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
        raise path_mistake(error) or StorageError(f"Could not write {path}: {error.strerror}.") from error


def _upload(path: UPath, content: bytes, **conditions: Any) -> None:
    # The clients time a server's silence only once they have sent everything.
    deadline = _SILENCE_SECONDS + len(content) / _SLOWEST_UPLOAD
    path.fs.pipe_file(path.path, content, timeout=deadline, **conditions)


def object_version(path: UPath) -> str | None:
    """What changes whenever an object in a bucket gets other content. None if there is no such object."""
    try:
        info = with_retries(path, lambda: path.fs.info(path.path))
    except FileNotFoundError:
        return None
    return info["ETag" if path.protocol == "s3" else "generation"]


def write_if_unchanged(path: UPath, content: bytes, version: str | None) -> None:
    """Write an object only if it still has `version`.

    Read it to learn who wrote it: a repeated request is refused even if the first one went through.
    """
    require_writable(path)
    on_s3 = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
    conditions = on_s3 if path.protocol == "s3" else {"if_generation_match": int(version or 0)}

    def attempt() -> None:
        try:
            _upload(path, content, **conditions)
        except OSError as error:
            if error.errno == errno.ENOSYS:  # some servers that speak S3 know no conditions
                _upload(path, content)
            elif object_version(path) == version:  # so the condition was not the cause
                raise

    with_retries(path, attempt)
