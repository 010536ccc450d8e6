"""Encoded images out of shards, read in large ranges and checked against the index."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
from fsspec.caching import BlockCache

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset, Samples, image_digest
from winnow.data_pipelines.storage import PARALLEL_REQUESTS, is_local, with_retries

# Tar headers and labels lie between images. Reading through them is cheaper than a second request.
_MAX_GAP = 16 * 1024
_MAX_RANGE = 8 * 1024 * 1024
_SPOT_CHECKS = 3
# A small set is shuffled image by image, which would cost a request each. So its pages are kept.
_MAX_KEPT_BYTES = 2 * 1024**3
_PAGE = 2 * 1024 * 1024


class ShardReader:
    def __init__(self, dataset: Dataset) -> None:
        self._shards = dataset.manifest.shards
        self._paths = [dataset.shard_path(shard) for shard in range(len(self._shards))]
        self._files = [str(path) if is_local(path) else None for path in self._paths]
        self._keeps_pages = sum(shard.size for shard in self._shards) <= _MAX_KEPT_BYTES
        self._caches = [
            BlockCache(
                _PAGE, partial(self._read_range, number), shard.size, maxblocks=shard.size // _PAGE + 1
            )
            for number, shard in enumerate(self._shards if self._keeps_pages else [])
        ]

    def read(self, samples: Samples, keep: bool = True) -> list[memoryview | None]:
        """Each sample's bytes, or None where they are not the bytes that were indexed."""
        if not len(samples):
            return []
        by_position = np.lexsort((samples.offset, samples.shard))
        ordered = samples[by_position]
        ends = ordered.offset + ordered.size
        opens_range = np.ones(len(ordered), dtype=bool)
        opens_range[1:] = (
            (np.diff(ordered.shard) != 0)
            | (ordered.offset[1:] - ends[:-1] > _MAX_GAP)
            | (np.diff(ordered.offset // _MAX_RANGE) != 0)
        )
        firsts = np.flatnonzero(opens_range)
        range_starts = ordered.offset[firsts]
        is_paged = keep and self._keeps_pages and not all(self._files)
        chunks = (self._read_through_pages if is_paged else self._read_ranges)(
            ordered.shard[firsts].tolist(), range_starts.tolist(), np.maximum.reduceat(ends, firsts).tolist()
        )
        chunk_of = np.empty(len(samples), dtype=np.int64)
        chunk_of[by_position] = np.cumsum(opens_range) - 1
        starts = samples.offset - range_starts[chunk_of]
        places = zip(chunk_of.tolist(), starts.tolist(), (starts + samples.size).tolist(), strict=True)
        images = [chunks[chunk][start:end] for chunk, start, end in places]
        return [
            image if image_digest(image) == digest else None
            for image, digest in zip(images, samples.digest.tolist(), strict=True)
        ]

    def check_shards(self, samples: Samples) -> None:
        """Refuse shards that were replaced or cut since they were indexed."""
        by_shard = np.argsort(samples.shard, kind="stable")
        shards, firsts, counts = np.unique(samples.shard[by_shard], return_index=True, return_counts=True)
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            sizes = list(pool.map(self._size, shards.tolist()))
        self._refuse(
            shard for shard, size in zip(shards, sizes, strict=True) if size != self._shards[shard].size
        )
        # One bad image is damage, which training survives. All of them bad is another shard.
        spots = firsts[:, None] + np.linspace(0, counts - 1, _SPOT_CHECKS, axis=1).astype(int)
        images = self.read(samples[by_shard[spots.ravel()]], keep=False)
        intact = np.array([image is not None for image in images])
        self._refuse(shards[~intact.reshape(spots.shape).any(axis=1)])

    def _refuse(self, shards: Iterable[int]) -> None:
        if names := [str(self._paths[shard]) for shard in shards]:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise WinnowError(
                f"These shards are missing or no longer match the index: {', '.join(names[:5])}{more}. "
                "Restore them, or pack the data set again."
            )

    def _size(self, shard: int) -> int | None:
        path = self._paths[shard]
        try:
            return with_retries(path, path.stat).st_size
        except FileNotFoundError:
            return None

    def _read_ranges(self, shards: list[int], starts: list[int], ends: list[int]) -> list[memoryview]:
        if all(self._files):
            return list(map(self._read_range, shards, starts, ends))
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return list(pool.map(self._read_range, shards, starts, ends))

    def _read_through_pages(self, shards: list[int], starts: list[int], ends: list[int]) -> list[memoryview]:
        def read_shard(ranges: list[tuple[int, int, int]]) -> list[memoryview]:
            return [memoryview(self._caches[shard]._fetch(start, end)) for shard, start, end in ranges]

        # One thread a shard, or several would fetch the same page at once.
        by_shard = groupby(zip(shards, starts, ends, strict=True), key=itemgetter(0))
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return list(chain.from_iterable(pool.map(read_shard, [list(ranges) for _, ranges in by_shard])))

    def _read_range(self, shard: int, start: int, end: int) -> memoryview:
        if file := self._files[shard]:
            descriptor = os.open(file, os.O_RDONLY)
            try:
                return memoryview(os.pread(descriptor, end - start, start))
            finally:
                os.close(descriptor)
        path = self._paths[shard]
        content = with_retries(path, lambda: path.fs.cat_file(path.path, start=start, end=end))
        if len(content) > end - start:
            raise WinnowError(f"The server of {path} ignores range requests. Copy the data set elsewhere.")
        return memoryview(content)
