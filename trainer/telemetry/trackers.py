"""Each epoch's metrics, sent to TensorBoard, MLflow or Weights & Biases.

DeepSpeed's monitor lacks MLflow, cannot continue a resumed run's curves, and makes every step wait for the
device. So each client is called directly, once an epoch, off the training thread.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from winnow.data_pipelines.errors import import_extra
from winnow.data_pipelines.storage import exists, is_local, read_file, write_file
from winnow.trainer.config import TrackerName
from winnow.trainer.runs.folder import EpochMetrics, RunFolder
from winnow.trainer.runtime.ranks import Ranks

log = logging.getLogger("winnow")

_PROJECT = "winnow"

Track = Callable[[Sequence[EpochMetrics]], object]


class _Client(Protocol):
    epochs: int  # that the tracker holds

    def send(self, epoch: int, scalars: dict[str, float]) -> None: ...

    def close(self, is_finished: bool) -> None: ...


class _TensorBoard:
    """Each start writes all epochs, in a file that tells readers to forget the earlier ones."""

    def __init__(self, run: RunFolder, settings: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.epochs, self._folder = 0, run.path / "tensorboard"
        # An object store cannot append, so it gets copies of a local file.
        self._scratch = None if is_local(self._folder) else TemporaryDirectory()
        self._writer = SummaryWriter(self._scratch.name if self._scratch else str(self._folder), purge_step=0)

    def send(self, epoch: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, epoch)
        self._writer.flush()
        for file in Path(self._scratch.name).iterdir() if self._scratch else ():
            write_file(self._folder / file.name, file.read_bytes())

    def close(self, is_finished: bool) -> None:
        self._writer.close()
        if self._scratch:
            self._scratch.cleanup()


class _MLflow:
    def __init__(self, run: RunFolder, settings: dict[str, Any]) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient()

        def create() -> str:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            return client.create_run(experiment, run_name=run.path.name).info.run_id

        self._id = _kept_id(run, "mlflow", create)
        client.log_batch(
            self._id, params=[mlflow.entities.Param(key, str(value)) for key, value in settings.items()]
        )
        client.update_run(self._id, "RUNNING")
        self.epochs = len(client.get_metric_history(self._id, "estimated_noise_rate"))

    def send(self, epoch: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        self._client.log_batch(self._id, [Metric(name, value, now, epoch) for name, value in scalars.items()])

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")


class _WeightsAndBiases:
    def __init__(self, run: RunFolder, settings: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=run.path.name,
            id=_kept_id(run, "wandb", lambda: os.urandom(8).hex()),
            resume="allow",
            reinit="create_new",  # the calling program's own run stays as it is
            config=settings,
            settings=wandb.Settings(console="off"),  # messages name the user's files
        )
        self.epochs = max(0, self._run.step - 1)

    def send(self, epoch: int, scalars: dict[str, float]) -> None:
        self._run.log(scalars, step=epoch, commit=True)

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


_CLIENTS: dict[TrackerName, Callable[[RunFolder, dict[str, Any]], _Client]] = {
    "tensorboard": _TensorBoard,
    "mlflow": _MLflow,
    "wandb": _WeightsAndBiases,
}


class _Tracker:
    """A tracker's outage does not stop training. What it missed is sent after the next epoch."""

    def __init__(self, name: TrackerName, run: RunFolder, settings: dict[str, Any]) -> None:
        self._name, self._run, self._settings = name, run, settings
        self._client: _Client | None = None

    def catch_up(self, history: Sequence[EpochMetrics]) -> None:
        with self._warning_on_failure():
            client = self._client = self._client or _CLIENTS[self._name](self._run, self._settings)
            for metrics in history[client.epochs :]:
                client.send(metrics.epoch, _scalars(metrics))
                client.epochs += 1

    def close(self, is_finished: bool) -> None:
        with self._warning_on_failure():
            if self._client:
                self._client.close(is_finished)

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each client has its own kinds
            log.warning("Could not send metrics to %s: %s", self._name, error)


def check_tracker(name: TrackerName | None) -> None:
    """Before any work is done."""
    if name:
        import_extra(name, name)


@contextmanager
def tracking(
    name: TrackerName | None, run: RunFolder, settings: dict[str, Any], ranks: Ranks
) -> Iterator[Track]:
    """Gives a function to call with all finished epochs, whenever there is a new one."""
    if not name or not ranks.is_leader:
        yield lambda history: None
        return
    tracker, is_finished = _Tracker(name, run, settings), False
    try:
        with ThreadPoolExecutor(1) as thread:
            yield lambda history: thread.submit(tracker.catch_up, list(history))
        is_finished = True
    finally:
        tracker.close(is_finished)


def _scalars(metrics: EpochMetrics) -> dict[str, float]:
    named = {f"loss/{term}": loss for term, loss in metrics.losses.items()}
    named |= {f"train_accuracy/{kind}": share for kind, share in metrics.train_accuracy.items()}
    return named | metrics.model_dump(exclude={"epoch", "losses", "train_accuracy"}, exclude_none=True)


def _kept_id(run: RunFolder, tracker: str, create: Callable[[], str]) -> str:
    """The tracker's id for this run, by which a resumed run continues the same curves."""
    file = run.path / f".{tracker}-run"
    if not exists(file):
        write_file(file, create().encode())
    return read_file(file).decode()
