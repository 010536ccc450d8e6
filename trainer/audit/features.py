"""Reading a matrix of features that need not fit in memory, a share for each rank."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from winnow.trainer.models.feature_file import CHUNK_ROWS, Chunk
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.telemetry.console import shown

Features = NDArray[np.floating]  # [images, width], the same on every rank; it may be a memory-mapped file


def read_rows(features: Features, rows: Tensor) -> Tensor:
    """Scaled to length one, on the device of `rows`."""
    return F.normalize(torch.from_numpy(features[rows.cpu().numpy()]).to(rows.device).float(), dim=1)


def own_chunks(features: Features, sources: Tensor, ranks: Ranks, title: str) -> Iterator[Chunk]:
    """This rank's share of the positions in `sources`, with the features of the rows that those hold."""
    parts = torch.arange(len(sources), device=sources.device).split(CHUNK_ROWS)
    for places in shown(parts[ranks.rank :: ranks.world_size], title, ranks.is_leader):
        yield places, read_rows(features, sources[places])


def with_progress(chunks: Iterable[Chunk], title: str, rows: int, ranks: Ranks) -> Iterator[Chunk]:
    """`chunks` are this rank's share of so many `rows`."""
    return shown(chunks, title, ranks.is_leader, len(range(0, rows, CHUNK_ROWS * ranks.world_size)))
