"""Which sample goes where: a matrix of steps by lanes, with one lane for each slot of the global batch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.index import Samples
from winnow.data_pipelines.randomness import keyed_rng

BLOCK = 32
_SMALL_SET = 50_000  # stays in the page cache, so large reads gain nothing


@dataclass(frozen=True)
class Plan:
    rows: NDArray[np.int32]  # [steps, lanes]: positions in a `Samples`
    counted: NDArray[np.bool_]  # False for padding, which repeats a real image
    again: NDArray[np.bool_] | None = None  # True where a sample counts for a second time, if any can

    def __len__(self) -> int:
        return len(self.rows)

    def for_lanes(self, lanes: NDArray[np.int64]) -> "Plan":
        """One rank's part. Lanes past the global batch are padding."""
        width = self.rows.shape[1]
        again = None if self.again is None else self.again[:, lanes % width]
        return Plan(self.rows[:, lanes % width], self.counted[:, lanes % width] & (lanes < width), again)

    def with_repeats_marked(self) -> "Plan":
        """Of the whole batch, so that one rank alone has each sample's first draw."""
        places = np.flatnonzero(self.counted)
        again = self.counted.copy()
        again.flat[places[np.unique(self.rows.flat[places], return_index=True)[1]]] = False
        return Plan(self.rows, self.counted, again)


def block_size(samples: Samples) -> int:
    """How many neighbouring samples to read together without spoiling the shuffle."""
    if len(samples) < _SMALL_SET:
        return 1
    shares = np.bincount(samples.label) / len(samples)
    alike_by_chance = (shares**2).sum()
    alike = np.mean(samples.label[1:] == samples.label[:-1])
    return 1 if alike > alike_by_chance + 0.02 else BLOCK


def shuffled_plan(count: int, batch_size: int, block: int, rng: np.random.Generator) -> Plan:
    """Every sample once. For each `block` steps, a lane takes one stretch of neighbouring samples."""
    steps = -(-count // batch_size)
    lane_lengths = count // batch_size + (np.arange(batch_size) < count % batch_size)
    windows = -(-steps // block)
    lengths = (lane_lengths - block * np.arange(windows)[:, None]).clip(0, block).astype(np.int32).ravel()

    # Lay the stretches end to end in random order, from a random start so that their borders move.
    layout = rng.permutation(len(lengths))
    starts = np.empty_like(lengths)
    starts[layout] = np.cumsum(lengths[layout]) - lengths[layout] + rng.integers(count)

    inside = rng.permuted(np.tile(np.arange(block, dtype=np.int32), (len(lengths), 1)), axis=1)
    short = lengths < block
    unused_last = np.argsort(inside[short] >= lengths[short, None], axis=1, kind="stable")
    inside[short] = np.take_along_axis(inside[short], unused_last, axis=1)

    rows = ((starts[:, None] + inside) % count).reshape(windows, batch_size, block)
    rows = rows.transpose(0, 2, 1).reshape(-1, batch_size)[:steps]
    counted = np.arange(steps)[:, None] < lane_lengths
    spare = rows[-2] if steps > 1 else np.resize(rows[0, :count], batch_size)
    rows[-1] = np.where(counted[-1], rows[-1], spare)
    return Plan(rows, counted)


def balanced_draws(labels: NDArray[np.int32], seed: int, epoch: int) -> NDArray[np.int32]:
    """About as many rows as there are, and equally many of each class.

    Each class goes round one random order of its rows, epoch after epoch. So none is drawn again before all
    others of its class have been.
    """
    shuffled = keyed_rng("class order", seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
    quota = -(-len(labels) // len(sizes))
    turns = epoch * quota + np.arange(quota)
    draws = by_class[starts[:, None] + turns % sizes[:, None]].ravel()
    # A row keeps its place in storage order, for large reads. Its repeats are scattered, for the shuffle.
    places = keyed_rng("repeats", seed, epoch).integers(len(labels), size=len(draws))
    rows, firsts = np.unique(draws, return_index=True)
    places[firsts] = rows
    return draws[np.argsort(places, kind="stable")].astype(np.int32)


def sequential_plan(count: int, batch_size: int, rank: int, world_size: int) -> Plan:
    """One rank's stretch of the samples in storage order. Every rank gets equally many steps."""
    steps = -(-count // (batch_size * world_size))
    rows = (
        np.arange(steps * batch_size, dtype=np.int32).reshape(steps, batch_size) + rank * steps * batch_size
    )
    return Plan(rows % max(count, 1), rows < count)
