"""Features in temporary files, so that they need not fit in memory."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from winnow.data_pipelines.errors import StorageError
from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.runtime.ranks import Ranks

CHUNK_ROWS = 1024  # the memory of a larger chunk would be mapped afresh each time, which is slow
_SAMPLED_ROWS = 4096
_BLOCK_BYTES = 2**24

Chunk = tuple[Tensor, Tensor]  # rows of the table, and their features


class FeatureFile:
    """One rank's rows, in fp16, read in chunks."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.width = width
        self.device = device
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `__exit__`)
        self._rows: list[Tensor] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # closing would try a failed write again, and hide its message
            self._file.close()

    def append(self, rows: Tensor, features: Tensor) -> None:
        self._rows.append(rows)
        with _naming_a_full_folder():
            self._file.write(features.half().cpu().numpy().tobytes())
            self._file.flush()

    def __iter__(self) -> Iterator[Chunk]:
        self._file.seek(0)
        for rows in torch.cat(self._rows).split(CHUNK_ROWS) if self._rows else ():
            chunk = np.empty((len(rows), self.width), dtype=np.float16)
            self._file.readinto(chunk.data)
            yield rows, torch.from_numpy(chunk).to(self.device).float()

    def sample(self, among: Tensor) -> Chunk:
        """This rank's share of a few thousand random rows. The first rows may all be of one class."""
        draws = torch.from_numpy(keyed_rng("sample").random(len(among))).to(self.device)
        chosen = among & (draws * among.sum() < _SAMPLED_ROWS)
        own = torch.cat([chosen.new_zeros(0, dtype=torch.long), *self._rows])
        own = own[chosen[own]]
        # Filled in place. Small pieces kept between the chunks would pin gigabytes of freed memory.
        found, end = torch.empty(len(own), self.width, device=self.device), 0
        for rows, features in self:
            part = features[chosen[rows]]
            found[end : end + len(part)] = part
            end += len(part)
        return own, found

    def gather(self, wanted: NDArray[np.int64], ranks: Ranks) -> Tensor:
        """The features of some rows, given in rising order, from all ranks. Zeros where there are none."""
        sought = torch.from_numpy(wanted).to(self.device)
        found = torch.zeros(len(sought), self.width, device=self.device)
        for rows, features in self:
            chosen = torch.isin(rows, sought)
            found[torch.searchsorted(sought, rows[chosen])] = features[chosen]
        return ranks.merge(found)


def temporary_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros, in a mapped file that goes when the array does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    with _naming_a_full_folder(), tempfile.TemporaryFile() as file:
        # Really written, because a full disk under a mapping kills the process.
        for start in range(0, size, _BLOCK_BYTES):
            file.write(bytes(min(_BLOCK_BYTES, size - start)))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


@contextmanager
def _naming_a_full_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not keep the features in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with 8 kB free for each image."
        ) from error
