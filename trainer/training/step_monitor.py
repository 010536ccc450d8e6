"""Step results, read by the host a fixed number of steps late so that it never waits for the device."""

import math
from collections import deque
from typing import NamedTuple

import torch

from winnow.trainer.telemetry.status import LiveStatus
from winnow.trainer.training.engine import StepResult
from winnow.trainer.training.progress import Progress

LAG = 2


class RankStatus(NamedTuple):
    """What each rank tells the others in a step."""

    stop_requested: float
    checkpoint_due: float
    images: float
    damaged: float
    # What its device has finished since it last told.
    wait_seconds: float
    compute_seconds: float
    own_compute_seconds: float = 0.0


class StepMonitor:
    """Every rank reads the same numbers at the same step, so all take the same decisions."""

    def __init__(self, progress: Progress, live: LiveStatus) -> None:
        self._progress = progress
        self._live = live
        self._pending: deque[tuple[StepResult, torch.cuda.Event | None]] = deque()
        self.stop_requested = False
        self.checkpoint_due = False

    def add(self, result: StepResult) -> None:
        on_host = result._replace(by_rank=result.by_rank.to("cpu", non_blocking=True))
        self._pending.append(
            (on_host, torch.cuda.current_stream().record_event() if result.by_rank.is_cuda else None)
        )
        if len(self._pending) > LAG:
            self._read_oldest()

    def catch_up(self) -> None:
        while self._pending:
            self._read_oldest()

    def _read_oldest(self) -> None:
        result, copied = self._pending.popleft()
        if copied:
            copied.synchronize()
        rows, width = result.by_rank.tolist(), len(RankStatus._fields)
        totals, live = self._progress.totals, self._live
        for rank, row in enumerate(rows):
            status, counters = RankStatus(*row[:width]), live.ranks[rank]
            self.stop_requested |= bool(status.stop_requested)
            self.checkpoint_due |= bool(status.checkpoint_due)
            totals.images += int(status.images)
            totals.damaged += int(status.damaged)
            totals.wait_seconds += status.wait_seconds / len(rows)
            counters.images += int(status.images)
            counters.damaged_images += int(status.damaged)
            counters.wait_seconds += status.wait_seconds
            counters.compute_seconds += status.compute_seconds
            counters.own_compute_seconds += status.own_compute_seconds

        losses = {
            name: sum(row[width + index] for row in rows) for index, name in enumerate(result.loss_names)
        }
        live.losses = losses = {"total": sum(losses.values()), **losses}
        skipped = bool(rows[0][-1])
        live.steps += 1
        live.skipped_steps += skipped
        live.note_progress()
        totals.steps += 1
        totals.skipped_steps += skipped
        self._progress.skipped_in_a_row = self._progress.skipped_in_a_row + 1 if skipped else 0
        if not skipped and math.isfinite(losses["total"]):  # JSON, and so a checkpoint, cannot hold others
            totals.losses = {name: totals.losses.get(name, 0.0) + loss for name, loss in losses.items()}
