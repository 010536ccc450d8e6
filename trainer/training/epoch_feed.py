"""An epoch's batches for one rank: a pure function of the recipe, the epoch and the table."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.loading.loader import Images
from winnow.data_pipelines.loading.order import Plan, balanced_draws, block_size, shuffled_plan
from winnow.data_pipelines.loading.views import DRAWS_PER_VIEW
from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.config import Recipe, resolved
from winnow.trainer.training.job import Job

_LEARNT_LOSS = -math.log(0.9)


def image_size(recipe: Recipe, epoch: int) -> int:
    """Progressive resizing takes three sizes, because each new one is compiled anew."""
    final, start = resolved(recipe.data.image_size), recipe.data.start_size
    thirds_left = (3 * (resolved(recipe.epochs) - 1 - epoch)) // resolved(recipe.epochs)
    return final if start is None else final - (final - start) * thirds_left // 2


class EpochFeed:
    def __init__(self, job: Job, lanes: NDArray[np.int64], epoch: int, held_out: NDArray[np.bool_]) -> None:
        self._job = job
        self._epoch = epoch
        self._batch_size = resolved(job.recipe.batch_size)
        self._lanes = lanes
        whole = self._global_plan(np.flatnonzero(~held_out).astype(np.int32))
        self._plan = whole.for_lanes(lanes)
        self.drawn = np.zeros(len(job.table), dtype=np.bool_)  # by any rank
        self.drawn[whole.rows[whole.counted]] = True

    def __len__(self) -> int:
        return len(self._plan)

    def batches(self, views: int, start: int) -> Iterator[Images]:
        recipe = self._job.recipe
        size = image_size(recipe, self._epoch)
        framing = replace(self._job.passes.framing, size=size, zoom=recipe.data.zoom, flip=recipe.data.flip)

        def draws(step: int) -> NDArray[np.float64]:
            rng = keyed_rng("crops", recipe.seed, self._epoch, step)
            return rng.random((views, self._batch_size, DRAWS_PER_VIEW))[:, self._lanes % self._batch_size]

        return self._job.passes.loader.batches(self._job.data.train, self._plan, framing, draws, start)

    def _global_plan(self, rows: NDArray[np.int32]) -> Plan:
        recipe, samples = self._job.recipe, self._job.data.train
        rng = keyed_rng("order", recipe.seed, self._epoch)
        if recipe.data.balance_classes:
            rows = rows[balanced_draws(samples.label[rows], recipe.seed, self._epoch)]
        if recipe.data.skip_learnt and self._epoch < resolved(recipe.epochs) - 1:
            skipped = (self._job.table.loss < _LEARNT_LOSS).cpu().numpy()[rows]
            skipped &= rng.random(len(rows)) < recipe.data.skip_learnt
            skipped[rng.integers(len(rows))] = False  # an epoch is never empty
            rows = rows[~skipped]
        order = shuffled_plan(len(rows), self._batch_size, block_size(samples), rng)
        plan = Plan(rows[order.rows], order.counted)
        return plan.with_repeats_marked() if recipe.data.balance_classes else plan
