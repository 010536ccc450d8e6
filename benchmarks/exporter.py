"""What telemetry costs: the bookkeeping in each step, and each scrape of the Prometheus exporter.

python -m benchmarks.exporter [--ranks 8] [--step-ms 50] [--out results.json]

Two training runs differ by more than the cost itself, so it is timed alone and set against a step time.
"""

import argparse
import socket
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.output import Measurement, publish, summarise
from winnow.trainer.config import MetricsSettings
from winnow.trainer.training.engine import StepResult
from winnow.trainer.training.progress import Progress
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.telemetry.own_compute import OwnComputeClock
from winnow.trainer.telemetry.prometheus import exporting
from winnow.trainer.telemetry.status import LiveStatus
from winnow.trainer.training.step_monitor import RankStatus, StepMonitor

LOSS_NAMES = ("classification", "contrastive", "kl")


def cpu_seconds(action: Callable[[], object], count: int) -> float:
    """Of all threads, so a scrape is charged for its client too."""
    started = time.process_time()
    for _ in range(count):
        action()
    return (time.process_time() - started) / count


def measure(arguments: argparse.Namespace) -> Measurement:
    live = LiveStatus()
    monitor, layer = StepMonitor(Progress(), live), torch.nn.Linear(1, 1)
    clock = OwnComputeClock(layer)
    result = StepResult(
        LOSS_NAMES, torch.zeros(arguments.ranks, len(RankStatus._fields) + len(LOSS_NAMES) + 1)
    )

    def step() -> None:
        clock.start_step()
        clock._note_gradient(layer.weight)
        monitor.add(result)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    node = Ranks(0, arguments.ranks, 0, arguments.ranks, torch.device("cpu"))
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with exporting(live, MetricsSettings(port=port), node):
        per_step = cpu_seconds(step, 10_000)
        per_scrape = cpu_seconds(lambda: client.open(f"http://127.0.0.1:{port}/metrics").read(), 200)
    return {
        "microseconds_a_step": 1e6 * per_step,
        "milliseconds_a_scrape": 1e3 * per_scrape,
        "share_of_step_time": per_step / (arguments.step_ms / 1000) + per_scrape / arguments.scrape_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8, help="on the node")
    parser.add_argument("--step-ms", type=float, default=50, help="the step time to set the cost against")
    parser.add_argument("--scrape-seconds", type=float, default=15, help="between scrapes")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("ranks", "step_ms", "scrape_seconds")}
    publish(settings | summarise([measure(arguments) for _ in range(arguments.repeats)]), arguments.out)


if __name__ == "__main__":
    main()
