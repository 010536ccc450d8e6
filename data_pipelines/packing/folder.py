"""The folder that a pack writes to: whose it is, who may write, and how far an earlier try got."""

import csv
import io
import logging
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout
from xxhash import xxh3_64_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import (
    COLUMNS_FILE,
    INDEX_FILE,
    MANIFEST_FILE,
    PROGRESS_FOLDER,
    SPLITS,
    Split,
)
from winnow.data_pipelines.storage import (
    Location,
    exists,
    is_local,
    list_names,
    locate,
    read_file,
    remove_file,
    with_retries,
    write_file,
)
from winnow.data_pipelines.tables import read_parquet, unescape_cell, write_parquet

REJECTED_FILE = "rejected.csv"

_SHARD_NAME = re.compile(rf"({'|'.join(SPLITS)})-\d{{6}}\.tar")

log = logging.getLogger("winnow")


def shard_name(split: Split, number: int) -> str:
    return f"{split}-{number:06d}.tar"


class PackFolder:
    def __init__(self, location: Location) -> None:
        self.path = locate(location)
        self._progress = self.path / PROGRESS_FOLDER

    def is_finished(self) -> bool:
        return exists(self.path / MANIFEST_FILE)

    def rejected_keys(self) -> set[str]:
        path = self.path / REJECTED_FILE
        text = read_file(path).decode(errors="replace") if exists(path) else ""
        return {unescape_cell(row[0]) for row in list(csv.reader(io.StringIO(text, newline="")))[1:] if row}

    def refuse_other_files(self) -> None:
        if is_local(self.path) and self.path.is_file():
            raise WinnowError(f"{self.path} is a file. Give --out a new or empty folder.")
        names = list_names(self.path)
        others = [name for name in names if not name.startswith(".") and name != "lost+found"]
        if PROGRESS_FOLDER in names:
            others = [name for name in others if not self._is_ours(name.removesuffix(".partial"))]
        if others and not self.is_finished():
            raise WinnowError(
                f"{self.path} holds other files, such as {min(others)}. Give --out a new or empty folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Object stores have no locks. There, each machine packs for itself and writes the same bytes."""
        if is_local(self.path):
            lock_file = Path(str(self.path), ".pack.lock")
        else:
            lock_file = Path(
                tempfile.gettempdir(), f"winnow-{xxh3_64_hexdigest(str(self.path).encode())}.lock"
            )
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process that is packing %s", self.path)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def begin(self) -> Path | None:
        """Mark a pack as under way. Returns a place for scratch files, if the folder is on a disk."""
        write_file(self._progress / "started", b"")
        return Path(str(self._progress)) if is_local(self.path) else None

    def recall(self, attempt: str, shard: str) -> pa.Table | None:
        """What `remember` was given for a shard, if the shard is still there."""
        try:
            rows = read_parquet(self._progress / f"{shard}.{attempt}")
        except (FileNotFoundError, pa.ArrowException):
            return None
        size = int(rows.schema.metadata[b"size"])
        path = self.path / shard
        return rows if not size or (exists(path) and with_retries(path, path.stat).st_size == size) else None

    def remember(self, attempt: str, shard: str, rows: pa.Table, size: int) -> None:
        write_parquet(
            self._progress / f"{shard}.{attempt}", rows.replace_schema_metadata({"size": str(size)})
        )

    def forget_other_attempts(self, attempt: str) -> None:
        """Their shards are about to be overwritten, so their records must not outlive them."""
        for name in list_names(self._progress):
            if ".tar." in name and not name.endswith(f".{attempt}"):
                remove_file(self._progress / name)

    def remove_shards_except(self, kept: Collection[str]) -> None:
        for name in list_names(self.path):
            if _SHARD_NAME.fullmatch(name.removesuffix(".partial")) and name not in kept:
                remove_file(self.path / name)

    def end(self) -> None:
        with suppress(OSError):  # the data set is complete, and another machine may have tidied up first
            self._progress.fs.rm(self._progress.path, recursive=True)

    @staticmethod
    def _is_ours(name: str) -> bool:
        return name in (INDEX_FILE, COLUMNS_FILE, MANIFEST_FILE, REJECTED_FILE) or bool(
            _SHARD_NAME.fullmatch(name)
        )
