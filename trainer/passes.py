"""Passes over samples that change no weight: evaluation, scoring, features."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from data_pipelines.index import Samples
from data_pipelines.loader import Images, Loader
from data_pipelines.order import sequential_plan
from data_pipelines.views import Framing
from trainer.hardware import autocast
from trainer.ranks import Ranks
from trainer.stopping import Stopped
from trainer.telemetry.status import LiveStatus

_STEPS_BETWEEN_STOP_CHECKS = 16


@dataclass(frozen=True)
class Passes:
    loader: Loader
    ranks: Ranks
    framing: Framing
    batch_size: int
    bf16: bool
    stop_requested: threading.Event
    live: LiveStatus

    def outputs(
        self, network: nn.Module, samples: Samples, title: str
    ) -> Iterator[tuple[Images, Tensor, Tensor]]:
        """This rank's share of the samples, with their features and logits. Every rank must take part."""
        ranks = self.ranks
        batch_size = min(self.batch_size, -(-len(samples) // ranks.world_size))
        plan = sequential_plan(len(samples), batch_size, ranks.rank, ranks.world_size)
        batches = self.loader.batches(samples, plan, self.framing)
        progress = tqdm(batches, title, len(plan), leave=False, disable=None if ranks.is_leader else True)
        with _evaluating(network):
            for step, images in enumerate(progress, start=1):
                with torch.no_grad(), autocast(ranks.device, self.bf16):
                    features, logits = network(images.views[0])
                yield images, features, logits
                self.live.last_progress_time = time.time()
                if step % _STEPS_BETWEEN_STOP_CHECKS == 0:
                    self._stop_if_any_rank_is_asked()

    def accuracy(self, network: nn.Module, samples: Samples) -> float | None:
        if not len(samples):
            return None
        labels = torch.tensor(samples.label, device=self.ranks.device)
        counts = torch.zeros(2, dtype=torch.long, device=self.ranks.device)
        for images, _, logits in self.outputs(network, samples, "evaluating"):
            right = images.mask & (logits.argmax(dim=1) == labels[images.rows])
            counts += torch.stack([right.sum(), images.mask.sum()])
        right_count, total = self.ranks.sum(counts).tolist()
        return right_count / total if total else None

    def _stop_if_any_rank_is_asked(self) -> None:
        if self.ranks.sum(torch.tensor(int(self.stop_requested.is_set()), device=self.ranks.device)):
            raise Stopped("Stopped on request. Run the same command again to resume.")


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    was_training = network.training
    network.eval()
    try:
        yield
    finally:
        network.train(was_training)
