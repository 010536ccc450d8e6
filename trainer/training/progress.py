"""Where a run stands. It is saved in each checkpoint."""

from pydantic import BaseModel

from winnow.trainer.runs.folder import EpochMetrics


class EpochTotals(BaseModel):
    seconds: float = 0.0
    wait_seconds: float = 0.0
    images: int = 0
    damaged: int = 0
    steps: int = 0
    skipped_steps: int = 0
    learning_rate: float = 0.0  # of the latest step
    losses: dict[str, float] = {}  # summed over the steps that were not skipped


class Progress(BaseModel):
    epoch: int = 0  # finished epochs
    step: int = 0  # finished steps of the current one
    total_steps: int = 0
    seconds: float = 0.0  # over all starts
    seconds_before_training: float = 0.0
    probe_accuracy: float | None = None
    skipped_in_a_row: int = 0
    damaged_images: int = 0  # in the last finished epoch
    best_epoch: int | None = None  # on the validation split, from 1
    totals: EpochTotals = EpochTotals()
    history: list[EpochMetrics] = []
