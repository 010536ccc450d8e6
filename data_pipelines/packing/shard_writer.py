"""One shard's worth of the listing: read, decoded, and laid out as a WebDataset tar."""

import io
import os
import tarfile
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from winnow.data_pipelines.budget import Budget
from winnow.data_pipelines.errors import StorageError
from winnow.data_pipelines.formats import FILE_TOO_LARGE, HEAD_BYTES, MAX_FILE_BYTES, begins_like_image
from winnow.data_pipelines.images import PreparedImage, ScaleSource, UnusableImage, prepare_image
from winnow.data_pipelines.index import image_digest
from winnow.data_pipelines.pixel_scale import ARRAY_MARK
from winnow.data_pipelines.prefetch import map_ahead
from winnow.data_pipelines.sources.base import WHOLE_FILE, printable
from winnow.data_pipelines.storage import locate, with_retries

Row = dict[str, Any]  # of the listing
T = TypeVar("T")

_ROWS_PER_TASK = 8
_TASKS_AHEAD_PER_WORKER = 4
_LARGE_FILE = 32 * 1024 * 1024  # a stray video or archive must not be read into memory
_LARGE_FILE_BYTES = Budget(512 * 1024 * 1024)  # across threads

_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)  # DALI's reader fails on PAX headers
_BLANK_CHECKSUM = int(_BLANK_HEADER[148:154], 8) - sum(_BLANK_HEADER[124:135])  # without the size's digits

# What became of each row of the listing.
OUTCOME_SCHEMA = pa.schema(
    [
        ("source_digest", pa.uint64()),
        ("problem", pa.string()),  # null for an image that is used
        ("copied", pa.bool_()),  # into our shard, as against left in place
        ("shrunk", pa.bool_()),
        ("is_deep", pa.bool_()),
        ("offset", pa.int64()),
        ("size", pa.int32()),
        ("digest", pa.uint64()),
        ("width", pa.int32()),
        ("height", pa.int32()),
    ]
)


class Examined(NamedTuple):
    row: Row
    source_digest: int
    image: PreparedImage | str  # or the reason why there is none
    copied: bool = False


def in_threads(work: Callable[[Row], T], rows: pa.Table, workers: int) -> Generator[T, None, None]:
    """`work` on each row, in order, running a bounded distance ahead of the caller.

    Pillow releases the interpreter lock, and threads are safe to start from any script or torch process.
    """
    tasks = (batch.to_pylist() for batch in rows.to_batches(max_chunksize=_ROWS_PER_TASK))
    depth = workers * _TASKS_AHEAD_PER_WORKER
    with closing(map_ahead(lambda task: list(map(work, task)), tasks, depth, workers)) as results:
        for result in results:
            yield from result


def read_input(row: Row) -> bytes:
    """A row's bytes. A file that we may not read is one bad input; a failing disk is not."""
    file, start, size = os.fsdecode(row["file"]), row["offset"], row["size"]
    if size > _LARGE_FILE:
        head = _read(file, max(start, 0), HEAD_BYTES)
        if not begins_like_image(row["key"], head) and not head.startswith(ARRAY_MARK):
            raise UnusableImage("not an image")
        if size > MAX_FILE_BYTES:
            raise UnusableImage(FILE_TOO_LARGE)
    return _read(file, start, size)


def _read(file: str, start: int, size: int) -> bytes:
    if not file.startswith("/"):
        path = locate(file)
        return with_retries(path, lambda: path.fs.cat_file(path.path, start=start, end=start + size))
    try:
        # A whole file needs no buffer, and opening one costs system calls.
        with open(file, "rb", buffering=0 if start == WHOLE_FILE else -1) as stream:  # noqa: PTH123
            if start == WHOLE_FILE:
                return stream.read()
            stream.seek(start)
            return stream.read(size)
    except (FileNotFoundError, PermissionError) as error:
        raise UnusableImage(f"{error.strerror}: {file}") from error
    except OSError as error:
        raise StorageError(f"Could not read {file}: {error.strerror}.") from error


def input_digest(row: Row) -> int:
    try:
        return image_digest(read_input(row))
    except UnusableImage:
        return 0


def examine(row: Row, short_side: int, scale: ScaleSource) -> Examined:
    if row["size"] <= _LARGE_FILE:
        return _examine(row, short_side, scale)
    with _LARGE_FILE_BYTES.share(row["size"]):
        return _examine(row, short_side, scale)


def _examine(row: Row, short_side: int, scale: ScaleSource) -> Examined:
    digest = 0
    try:
        content = read_input(row)
        digest = image_digest(content)
        image = prepare_image(
            content, 0 if row["in_place"] else short_side, jpeg_only=not row["in_place"], scale=scale
        )
    except UnusableImage as error:
        return Examined(row, digest, printable(str(error)))
    return Examined(row, digest, image, copied=not row["in_place"] or image.content is not content)


def build_shard(examined: Iterable[Examined], first_number: int) -> tuple[bytes, pa.Table]:
    """The tar, empty if nothing was copied, and each row's outcome."""
    tar = io.BytesIO()
    outcomes: list[dict[str, object]] = []
    # WebDataset cuts a member's name at its first dot, so members are numbered and keys stay in the index.
    for number, (row, source_digest, image, copied) in enumerate(examined, first_number):
        if isinstance(image, str):
            outcomes.append({"source_digest": source_digest, "problem": image})
            continue
        offset = row["offset"]
        if copied:
            offset = _append_member(tar, f"{number:09d}.jpg", image.content)
            _append_member(tar, f"{number:09d}.cls", b"%d" % row["label"])
        outcomes.append(
            {
                "source_digest": source_digest,
                "copied": copied,
                "shrunk": image.shrunk,
                "is_deep": image.is_deep,
                "offset": offset,
                "size": len(image.content),
                "digest": image_digest(image.content),
                "width": image.width,
                "height": image.height,
            }
        )
    if tar.tell():
        tar.write(bytes(2 * tarfile.BLOCKSIZE))
    return tar.getvalue(), pa.Table.from_pylist(outcomes, OUTCOME_SCHEMA)


def relabelled(tar: bytes, rows: list[Row], old_labels: Iterable[int]) -> bytes:
    """With the lower labels of these rows of the index, padded with zeros so that nothing moves."""
    changed = bytearray(tar)
    for row, old in zip(rows, old_labels, strict=True):
        start = row["offset"] + row["size"] + -row["size"] % tarfile.BLOCKSIZE + tarfile.BLOCKSIZE
        digits = len(str(old))
        changed[start : start + digits] = b"%0*d" % (digits, row["label"])
    return bytes(changed)


def _header(name: str, size: int) -> bytes:
    """What `TarInfo.tobuf` gives, which would take a sixth of the time that small images take to pack."""
    named, sized = name.encode(), b"%011o" % size
    header = bytearray(_BLANK_HEADER)
    header[: len(named)] = named
    header[124:135] = sized
    header[148:154] = b"%06o" % (_BLANK_CHECKSUM + sum(named) + sum(sized))
    return bytes(header)


def _append_member(tar: io.BytesIO, name: str, content: bytes) -> int:
    """Returns the offset of the content."""
    tar.write(_header(name, len(content)))
    offset = tar.tell()
    tar.write(content)
    tar.write(bytes(-len(content) % tarfile.BLOCKSIZE))
    return offset
