"""Results in places that the user chose. One is replaced only while it is just as Winnow wrote it.

A hidden file beside each holds its digest, because the run folder may be read-only, or another run's.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from upath import UPath
from xxhash import xxh3_128_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import exists, read_file, require_writable, write_file


def refuse_changed(*paths: UPath) -> None:
    for path in paths:
        require_writable(path)
        if exists(path) and not (exists(_record(path)) and read_file(_record(path)) == _digest(path)):
            raise WinnowError(
                f"{path} exists, and may hold changes that Winnow did not make. "
                "Delete it, or choose another --out."
            )


@contextmanager
def replacing(path: UPath) -> Iterator[None]:
    """Write the file inside this block."""
    refuse_changed(path)
    yield
    write_file(_record(path), _digest(path))


def _record(path: UPath) -> UPath:
    return path.with_name(f".{path.name}.written")


def _digest(path: UPath) -> bytes:
    return xxh3_128_hexdigest(read_file(path)).encode()
