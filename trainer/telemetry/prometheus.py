"""One Prometheus exporter a node. It reads figures that the host already has, and only when scraped."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from winnow.trainer.config import MetricsSettings
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.telemetry.status import LiveStatus

log = logging.getLogger("winnow")

# Attribute of `RankCounters`: metric and help.
_RANK_COUNTERS = {
    "images": ("images_total", "Images trained on."),
    "wait_seconds": ("data_wait_seconds_total", "Step time spent waiting for data."),
    "compute_seconds": ("compute_seconds_total", "Step time spent on everything else."),
    "own_compute_seconds": ("own_compute_seconds_total", "Compute time before the rank waits for its peers."),
    "damaged_images": ("damaged_images_total", "Images left out because their bytes were damaged."),
}
# Attribute of `LiveStatus`: metric and help.
_JOB_METRICS = {
    "steps": ("steps_total", "Optimizer steps."),
    "skipped_steps": ("skipped_steps_total", "Steps skipped for a non-finite loss or gradient."),
    "epoch": ("epoch", "Epochs done, with a fraction for the current one."),
    "epochs": ("planned_epochs", "Epochs in the whole run."),
    "learning_rate": ("learning_rate", "The backbone's learning rate."),
    "noise_rate": ("estimated_noise_ratio", "Estimated share of wrong labels."),
    "clean_share": ("clean_set_ratio", "Share of labels that the method trusts."),
    "queue_fill": ("queue_fill_ratio", "Share of the momentum queue that holds keys."),
    "checkpoint_interval": ("checkpoint_interval_seconds", "The planned time between checkpoints."),
    "last_progress_time": ("last_progress_timestamp_seconds", "When the last batch was done."),
    "last_checkpoint_time": ("last_checkpoint_timestamp_seconds", "When the last checkpoint was taken."),
}


class RunCollector(Collector):
    def __init__(self, live: LiveStatus, ranks: Ranks) -> None:
        self._live = live
        self._ranks = ranks

    def collect(self) -> Iterator[Metric]:
        live, ranks = self._live, self._ranks
        # Each node speaks for its own ranks, so that sums over nodes count nothing twice.
        local_ranks = range(ranks.rank, ranks.rank + ranks.local_size)
        for attribute, (name, text) in _RANK_COUNTERS.items():
            yield _labelled(
                name, text, "rank", {rank: getattr(live.ranks[rank], attribute) for rank in local_ranks}
            )
        for attribute, (name, text) in _JOB_METRICS.items():
            if (value := getattr(live, attribute)) is not None:
                yield _family(name)(f"winnow_{name}", text, value=value)
        yield _labelled("loss", "The latest step's loss.", "term", live.losses)
        yield _labelled("accuracy_ratio", "Accuracy at the last evaluation.", "split", live.accuracy)
        memory = (
            torch.cuda.memory_reserved(ranks.device) if ranks.on_gpu else psutil.Process().memory_info().rss
        )
        yield _labelled(
            "device_memory_bytes", "Memory held by the node's first rank.", "rank", {ranks.rank: memory}
        )


def _family(name: str) -> type[CounterMetricFamily] | type[GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily


def _labelled(name: str, text: str, label: str, values: dict[int, float] | dict[str, float]) -> Metric:
    family = _family(name)(f"winnow_{name}", text, labels=[label])
    for key, value in list(values.items()):
        family.add_metric([str(key)], value)
    return family


@contextmanager
def exporting(live: LiveStatus, settings: MetricsSettings, ranks: Ranks) -> Iterator[None]:
    server = None
    if settings.port and ranks.local_rank == 0:
        registry = CollectorRegistry()
        registry.register(RunCollector(live, ranks))
        try:
            server, _ = start_http_server(settings.port, settings.host, registry)
        except OSError as error:
            log.warning(
                "No metrics: cannot listen on %s:%d (%s).", settings.host, settings.port, error.strerror
            )
    try:
        yield
    finally:
        if server:
            server.shutdown()
            server.server_close()
