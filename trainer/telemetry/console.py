"""Progress for a person: a bar on a terminal, a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from tqdm import tqdm

from winnow.trainer.runs.folder import EpochMetrics

log = logging.getLogger("winnow")

_SECONDS_BETWEEN_LINES = 30


T = TypeVar("T")


def shown(steps: Iterable[T], title: str, is_leader: bool, total: int | None = None) -> Iterator[T]:
    """`steps`, with their progress. Work that ends within a second shows nothing."""
    total = len(steps) if isinstance(steps, Sized) else total
    started = last_line = time.perf_counter()
    logs = is_leader and not sys.stderr.isatty()
    bar = tqdm(steps, title, total, leave=False, disable=None if is_leader else True, delay=1)
    for done, step in enumerate(bar, start=1):
        yield step
        if logs and total and (now := time.perf_counter()) - last_line > _SECONDS_BETWEEN_LINES:
            last_line, left = now, tqdm.format_interval((now - started) * (total - done) / done)
            log.info("%s: %d%%, %s left", title, 100 * done // total, left)


class EpochBar:
    def __init__(self, epoch: int, epochs: int, step: int, steps: int, batch_size: int, shown: bool) -> None:
        self._title = f"epoch {epoch + 1}/{epochs}"
        self._step = self._first_step = step
        self._steps = steps
        self._later_steps = (epochs - epoch - 1) * steps
        self._batch_size = batch_size
        self._started = self._last_line = time.perf_counter()
        self._logs = shown and not sys.stderr.isatty()
        self._bar = tqdm(
            desc=self._title,
            initial=step,
            total=steps,
            leave=False,
            disable=None if shown else True,
            bar_format="{desc} {bar:20} {n_fmt}/{total_fmt}{postfix}",
        )

    def advance(self, loss: float | None) -> None:
        self._step += 1
        now = time.perf_counter()
        pace = (now - self._started) / (self._step - self._first_step)
        left = tqdm.format_interval(pace * (self._steps - self._step + self._later_steps))
        text = f"{self._batch_size / pace:,.0f} images/s, {left} left" + (
            f", loss {loss:.3f}" if loss else ""
        )
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()
        if self._logs and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info("%s, step %d/%d: %s", self._title, self._step, self._steps, text)

    def close(self) -> None:
        self._bar.close()


def describe_probe(noise_rate: float, test_accuracy: float | None) -> str:
    test = "" if test_accuracy is None else f"  test {test_accuracy:.1%}"
    return f"probe{test}  noise {noise_rate:.1%}"


def describe_epoch(metrics: EpochMetrics, epochs: int) -> str:
    parts = [f"epoch {metrics.epoch}/{epochs}"]
    parts += [f"loss {metrics.losses['total']:.3f}"] if metrics.losses else []
    for split, accuracy in (("val", metrics.val_accuracy), ("test", metrics.test_accuracy)):
        parts += [] if accuracy is None else [f"{split} {accuracy:.1%}"]
    parts += [
        f"noise {metrics.estimated_noise_rate:.1%}",
        f"{metrics.images_per_second:,.0f} images/s",
        f"data wait {metrics.data_wait_share:.0%}",
    ]
    parts += [f"{metrics.skipped_steps} non-finite steps skipped"] if metrics.skipped_steps else []
    parts += [f"{tqdm.format_interval(metrics.seconds * (epochs - metrics.epoch))} left"] * (
        metrics.epoch < epochs
    )
    return "  ".join(parts)
