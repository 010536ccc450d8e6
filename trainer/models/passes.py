"""Passes over samples that change no weight: evaluation, scoring, features."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from winnow.data_pipelines.index import Samples
from winnow.data_pipelines.loading.loader import Images, Loader
from winnow.data_pipelines.loading.order import sequential_plan
from winnow.data_pipelines.loading.views import Framing
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.models.network import Network
from winnow.trainer.models.predictions import Predictions
from winnow.trainer.models.token_cache import TokenLoader
from winnow.trainer.runs.evaluation import TOP_K
from winnow.trainer.runtime.device import autocast
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.runtime.stopping import Stopped
from winnow.trainer.telemetry.console import shown

_STEPS_BETWEEN_STOP_CHECKS = 16


@dataclass(frozen=True)
class Passes:
    loader: Loader | TokenLoader
    ranks: Ranks
    framing: Framing
    batch_size: int
    bf16: bool
    stop_requested: threading.Event = field(default_factory=threading.Event)
    on_batch: Callable[[], None] = lambda: None

    def outputs(
        self, network: nn.Module, samples: Samples, title: str
    ) -> Iterator[tuple[Images, Tensor, Tensor]]:
        """This rank's share of the samples, with their features and logits. Every rank must take part."""
        ranks = self.ranks
        batch_size = min(self.batch_size, -(-len(samples) // ranks.world_size))
        plan = sequential_plan(len(samples), batch_size, ranks.rank, ranks.world_size)
        batches = self.loader.batches(samples, plan, self.framing)
        progress = shown(batches, title, ranks.is_leader, len(plan))
        with _evaluating(network):
            for step, images in enumerate(progress, start=1):
                with torch.no_grad(), autocast(ranks.device, self.bf16):
                    features, logits = network(images.views[0])
                yield images, features, logits
                self.on_batch()
                if step % _STEPS_BETWEEN_STOP_CHECKS == 0:
                    self._stop_if_any_rank_is_asked()

    def features(self, network: Network, samples: Samples) -> FeatureFile:
        """Of this rank's share of the samples, leaving out damaged images."""
        features = FeatureFile(network.feature_size, self.ranks.device)
        for images, batch, _ in self.outputs(network, samples, "reading features"):
            usable = images.mask & batch.half().isfinite().all(dim=1)
            features.append(images.rows[usable], batch[usable])
        return features

    def accuracy(self, network: nn.Module, samples: Samples) -> float | None:
        return self.predictions(network, samples).accuracy()

    def predictions(self, network: nn.Module, samples: Samples) -> Predictions:
        """For all of the samples, on every rank."""
        likeliest = torch.zeros(len(samples), TOP_K, dtype=torch.long, device=self.ranks.device)
        confidence = torch.zeros(len(samples), device=self.ranks.device)
        if len(samples):
            for images, _, logits in self.outputs(network, samples, "evaluating"):
                top = logits.softmax(dim=1).nan_to_num(1).topk(min(TOP_K, logits.shape[1]))
                places = torch.arange(TOP_K, device=logits.device).clamp(max=logits.shape[1] - 1)
                # Padding repeats rows, so it adds zeros to them.
                likeliest.index_add_(0, images.rows, top.indices[:, places] * images.mask[:, None])
                confidence.index_add_(0, images.rows, top.values[:, 0] * images.mask)
            likeliest, confidence = self.ranks.sum(likeliest), self.ranks.sum(confidence)
        return Predictions(samples, likeliest.cpu().numpy(), confidence.cpu().numpy())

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
