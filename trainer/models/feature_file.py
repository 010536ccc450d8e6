"""One rank's rows of features, in a temporary fp16 file that is read in chunks."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from winnow.data_pipelines.errors import StorageError
from winnow.trainer.runtime.ranks import Ranks

_CHUNK_ROWS = 4096


class FeatureFile:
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
        try:
            self._file.write(features.half().cpu().numpy().tobytes())
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Could not keep the features in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with 8 kB free for each image."
            ) from error

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """(rows of the table, their features)."""
        self._file.seek(0)
        for rows in torch.cat(self._rows).split(_CHUNK_ROWS) if self._rows else ():
            chunk = np.empty((len(rows), self.width), dtype=np.float16)
            self._file.readinto(chunk.data)
            yield rows, torch.from_numpy(chunk).to(self.device).float()

    def gather(self, wanted: NDArray[np.int64], ranks: Ranks) -> Tensor:
        """The features of some rows, given in rising order, from all ranks. Zeros where there are none."""
        sought = torch.from_numpy(wanted).to(self.device)
        found = torch.zeros(len(sought), self.width, device=self.device)
        for rows, features in self:
            chosen = torch.isin(rows, sought)
            found[torch.searchsorted(sought, rows[chosen])] = features[chosen]
        return ranks.merge(found)

    def mapped(self, transform: Callable[[Tensor], Tensor], width: int) -> "FeatureFile":
        result = FeatureFile(width, self.device)
        for rows, features in self:
            result.append(rows, transform(features))
        return result
