"""The one training loop."""

import logging
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.audit.label_audit import audit_table
from winnow.trainer.config import resolved
from winnow.trainer.methods.base import Method
from winnow.trainer.models.optimizer import learning_rate
from winnow.trainer.models.predictions import Predictions
from winnow.trainer.runs.folder import EpochMetrics
from winnow.trainer.runs.lease import confirm_lease
from winnow.trainer.runtime.stopping import Stopped
from winnow.trainer.samples.memorisation import accuracy_by_kind
from winnow.trainer.telemetry.console import EpochBar, describe_epoch, describe_probe
from winnow.trainer.telemetry.step_clock import StepClock
from winnow.trainer.training.checkpoints import Checkpoints
from winnow.trainer.training.data import check_damage, damage_limit
from winnow.trainer.training.engine import Engine
from winnow.trainer.training.epoch_feed import EpochFeed
from winnow.trainer.training.held_out import is_clearly_better
from winnow.trainer.training.job import Job
from winnow.trainer.training.progress import EpochTotals, Progress
from winnow.trainer.training.state import flatten_state, section
from winnow.trainer.training.step_monitor import RankStatus, StepMonitor

log = logging.getLogger("winnow")

_MAX_SKIPPED_IN_A_ROW = 20


class Trainer:
    def __init__(self, method: Method, job: Job) -> None:
        self.method, self.job = method, job
        self.recipe, self.run, self.ranks, self.table = job.recipe, job.run, job.ranks, job.table
        self.live = job.live
        self.epochs = self.live.epochs = resolved(self.recipe.epochs)
        self.engine = Engine(method, job.recipe)
        self.checkpoints = Checkpoints(job.run.checkpoints, self.ranks)
        self.best_weights: dict[str, Tensor] = {}
        self._tested: dict[int, Predictions] = {}  # by epoch, for the one that would be delivered
        self._held_out = method.context.held_out
        self._probe_is_right = torch.zeros_like(self._held_out)  # on those rows
        self._frozen = {each.data_ptr() for each in method.network.parameters() if not each.requires_grad}
        restored = self._restore()
        self.is_new = restored is None
        self.progress = restored or Progress()
        self.monitor = StepMonitor(self.progress, self.live)
        self.clock = StepClock(method.network)
        self.origin = job.started - self.progress.seconds
        self._publish_epoch()

    def train(self) -> None:
        """Leave the method's delivered network holding the weights to deliver."""
        if probed := self.method.context.probed:
            self.live.noise_rate = probed.noise_rate
        if self.is_new:
            self._start()
        try:
            while self.progress.epoch < self.epochs:
                self.method.begin_epoch(self.progress.epoch)
                self._finish_epoch(self._train_epoch())
        except Stopped:
            self.checkpoint()
            raise
        if self.best_weights:
            self.method.delivered.model.load_state_dict(self.best_weights, strict=False)

    def test_predictions(self) -> Predictions:
        """Of the delivered model, after `train`. Only a resumed run may need another pass."""
        kept = self._tested.get(self.progress.delivered_epoch)
        return kept or self.job.passes.predictions(self.method.delivered, self.job.data.splits["test"])

    def held_out_predictions(self) -> Predictions:
        return self.job.passes.predictions(
            self.method.delivered, self.job.data.train[self._held_out.cpu().numpy()]
        )

    def _start(self) -> None:
        progress, probed, data = self.progress, self.method.context.probed, self.job.data
        if self.method.start():
            self._tested = {0: self.job.passes.predictions(self.method.network, data.splits["test"])}
            progress.probe_accuracy = self._tested[0].accuracy()
            progress.probe_val_accuracy = self.job.passes.accuracy(self.method.network, data.validation)
            is_right = torch.from_numpy(self.held_out_predictions().is_right)
            self._probe_is_right[self._held_out] = is_right.to(self.ranks.device)
            if len(data.validation) or len(is_right):
                self._keep_as_best()
        progress.seconds_before_training = time.perf_counter() - self.origin
        if probed and self.ranks.is_leader:
            log.info(describe_probe(probed.noise_rate, progress.probe_accuracy))

    def _train_epoch(self) -> NDArray[np.bool_]:
        """Returns which samples the epoch drew."""
        progress, monitor, recipe = self.progress, self.monitor, self.recipe
        asked = time.perf_counter()
        self.clock.ask_for_data()
        feed = EpochFeed(self.job, self.engine.lanes.numpy(), progress.epoch, self._held_out.cpu().numpy())
        bar = EpochBar(
            progress.epoch,
            self.epochs,
            progress.step,
            len(feed),
            self.engine.batch_size,
            self.ranks.is_leader,
        )
        for images in feed.batches(self.method.needs.views, progress.step):
            overdue = time.time() - self.live.last_checkpoint_time > recipe.checkpoint.every_seconds
            stop = self.job.passes.stop_requested.is_set()
            status = RankStatus(stop, overdue, images.count, images.damaged, *self.clock.start_step())
            lr = learning_rate(recipe.optimizer, self.epochs, progress.epoch, progress.step, len(feed))
            monitor.add(self.engine.step(images, (recipe.seed, progress.epoch, progress.step), lr, status))
            self.clock.end_step()
            progress.step += 1
            progress.total_steps += 1
            self.live.learning_rate = progress.totals.learning_rate = lr
            self.live.epoch = progress.epoch + progress.step / len(feed)
            bar.advance(self.live.losses.get("total"))

            if progress.step == len(feed):
                monitor.catch_up()
            progress.totals.seconds += time.perf_counter() - asked
            self._stop_if_needed(len(feed))
            every = recipe.checkpoint.every_steps
            if monitor.checkpoint_due or (every and progress.total_steps % every == 0):
                self.checkpoint()
            asked = time.perf_counter()
            self.clock.ask_for_data()
        bar.close()
        return feed.drawn

    def _stop_if_needed(self, steps_an_epoch: int) -> None:
        progress = self.progress
        if progress.skipped_in_a_row >= min(_MAX_SKIPPED_IN_A_ROW, max(2, steps_an_epoch)):
            raise WinnowError(
                f"The loss was not finite for {progress.skipped_in_a_row} steps in a row. The last good "
                "checkpoint is kept. Start a new run with a lower optimizer.lr."
            )
        check_damage(progress.totals.damaged, len(self.table), self.recipe.data)
        if self.monitor.stop_requested:
            raise Stopped(
                f"Stopped on request in epoch {progress.epoch + 1}, after step {progress.step}. "
                "Run the same command again to resume."
            )

    def _finish_epoch(self, drawn: NDArray[np.bool_]) -> None:
        progress, network = self.progress, self.method.delivered
        splits, passes = self.job.data.splits, self.job.passes
        # Passes come first: they can be stopped, and until the table settles the epoch's end can be redone.
        self.engine.share_statistics()
        val = passes.accuracy(network, self.job.data.validation)
        is_best = val is not None and all(val >= (past or 0) for past in progress.val_accuracies)
        is_last = progress.epoch + 1 == self.epochs
        is_due = (progress.epoch + 1) % self.recipe.test_every == 0 or is_last
        test = passes.predictions(network, splits["test"]) if is_due or is_best else None
        if is_last and val is None and progress.best_epoch == 0:
            by_probe = self._probe_is_right[self._held_out].cpu().numpy()
            is_best = not is_clearly_better(by_probe, self.held_out_predictions().is_right)
        if test and (is_best or progress.best_epoch is None):
            self._tested = {progress.epoch + 1: test}
        started = time.perf_counter()
        if self.recipe.scoring_pass:
            self._score(np.arange(len(self.table)))
        elif is_last and (self.recipe.data.balance_classes or self._held_out.any()):
            # So that every label has a loss and a verdict.
            self._score(np.flatnonzero(~drawn & ~self.table.seen.cpu().numpy()))
        self.table.settle(self.ranks, torch.from_numpy(drawn).to(self.ranks.device))
        self.method.end_epoch(progress.epoch)
        posterior = (
            self.method.context.probed
            or audit_table(self.table, self.method.traits.flattens_strays, self.ranks).posterior
        )
        self.live.noise_rate = posterior.noise_rate
        self.live.clean_share = float((self.method.metrics().reliability > 0.5).float().mean())
        progress.totals.seconds += time.perf_counter() - started

        progress.epoch += 1
        if is_best:
            self._keep_as_best()
        self._report_epoch(val, test.accuracy() if test else None)
        progress.damaged_images, progress.step, progress.totals = progress.totals.damaged, 0, EpochTotals()
        self.checkpoint()

    def _keep_as_best(self) -> None:
        self.progress.best_epoch = self.progress.epoch
        changing = self._split_off_frozen(self.method.delivered.model.state_dict())[0]
        self.best_weights = {name: tensor.clone() for name, tensor in changing.items()}

    def _split_off_frozen(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        frozen = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() in self._frozen}
        return {name: tensor for name, tensor in tensors.items() if name not in frozen}, frozen

    def _score(self, rows: NDArray[np.int64]) -> None:
        """In a pass of their own. The columns that the method recorded stay."""
        samples, table_rows = self.job.data.train[rows], torch.from_numpy(rows).to(self.ranks.device)
        self.table.forget_scores(table_rows)  # the training pass's, or those of a pass that was stopped
        outputs = self.job.passes.outputs(self.method.network, samples, "scoring") if len(rows) else ()
        for images, _, logits in outputs:
            self.table.record(table_rows[images.rows], images.mask, logits)

    def _report_epoch(self, val: float | None, test: float | None) -> None:
        totals, live = self.progress.totals, self.live
        good_steps = totals.steps - totals.skipped_steps
        metrics = EpochMetrics(
            epoch=self.progress.epoch,
            seconds=totals.seconds,
            images_per_second=totals.images / totals.seconds,
            data_wait_share=totals.wait_seconds / totals.seconds,
            learning_rate=totals.learning_rate,
            losses={name: loss / good_steps for name, loss in totals.losses.items()},
            estimated_noise_rate=resolved(live.noise_rate),
            val_accuracy=val,
            test_accuracy=test,
            skipped_steps=totals.skipped_steps,
            train_accuracy=accuracy_by_kind(self.table, self.job.data.truth),
        )
        self.progress.history.append(metrics)
        self._publish_epoch()
        self._write(lambda: self.run.write_metrics(self.progress.history))
        if self.ranks.is_leader:
            log.info(describe_epoch(metrics, self.epochs))

    def _publish_epoch(self) -> None:
        """Also on resuming, so that a dashboard is not blank for an epoch."""
        live = self.live
        live.epoch = self.progress.epoch
        for past in self.progress.history:
            accuracies = {"val": past.val_accuracy, "test": past.test_accuracy}
            live.accuracy = live.accuracy | {k: v for k, v in accuracies.items() if v is not None}
            live.noise_rate = past.estimated_noise_rate
        live.queue_fill = self.method.metrics().queue_fill
        self.job.track(self.progress.history)

    def _write(self, write: Callable[[], None]) -> None:
        def write_if_still_ours() -> None:
            confirm_lease(self.run.path)
            write()

        self.ranks.leader_does(write_if_still_ours)

    def state(self) -> dict[str, Tensor]:
        held_out = {"rows": self._held_out, "probe_is_right": self._probe_is_right}
        own = {"table": self.table.state(), "held_out": held_out if self.recipe.data.held_out_share else {}}
        return self.engine.state() | flatten_state(own)

    def checkpoint(self) -> None:
        self.monitor.catch_up()
        self.monitor.checkpoint_due = False
        if self.progress.skipped_in_a_row:
            return  # these weights may be the cause
        if self.progress.totals.damaged > damage_limit(len(self.table), self.recipe.data):
            return  # or the count would stop the run again after the shards were restored
        self.progress.seconds = time.perf_counter() - self.origin
        own = flatten_state({"pending": self.table.joined_pending(self.ranks), "best": self.best_weights})
        self._write(lambda: self.checkpoints.save(*self._split_off_frozen(self.state() | own), self.progress))
        self.live.last_checkpoint_time = time.time()

    @torch.no_grad()
    def _restore(self) -> Progress | None:
        if not (checkpoint := self.checkpoints.load()):
            return None
        saved, progress = checkpoint
        # Only one rank takes the pending scores, because settling adds up what all ranks hold.
        pending = flatten_state({"pending": self.table.pending.state()}) if self.ranks.is_leader else {}
        for name, tensor in (self.state() | pending).items():
            tensor.copy_(saved[name])
        self.best_weights = section(saved, "best")
        if self.ranks.is_leader:
            log.info("Resuming after %d epochs and %d steps.", progress.epoch, progress.step)
        return progress
