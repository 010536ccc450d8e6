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
    probe_val_accuracy: float | None = None
    skipped_in_a_row: int = 0
    damaged_images: int = 0  # in the last finished epoch
    best_epoch: int | None = None  # from 1, or 0 for the probe; None delivers the last
    totals: EpochTotals = EpochTotals()
    history: list[EpochMetrics] = []

    @property
    def delivered_epoch(self) -> int:
        return self.epoch if self.best_epoch is None else self.best_epoch

    @property
    def val_accuracies(self) -> list[float | None]:
        """By epoch, from the probe's on."""
        return [self.probe_val_accuracy, *(past.val_accuracy for past in self.history)]
