"""What a model made of a split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.index import Dataset, Samples
from winnow.trainer.runs.evaluation import Evaluation, measure


@dataclass(frozen=True)
class Predictions:
    samples: Samples
    likeliest: NDArray[np.int64]  # [samples, TOP_K]; with fewer classes than that, the last recurs
    confidence: NDArray[np.float32]  # the first one's probability; 0 for a damaged image

    @property
    def is_right(self) -> NDArray[np.bool_]:
        return (self.likeliest[:, 0] == self.samples.label) & (self.confidence > 0)

    def accuracy(self, among: NDArray[np.bool_] | bool = True) -> float | None:
        is_right = self.is_right[(self.confidence > 0) & among]
        return float(is_right.mean()) if len(is_right) else None

    def evaluation(self, dataset: Dataset, classes: list[str]) -> Evaluation | None:
        if not (read := self.confidence > 0).any():
            return None
        keys = dataset.keys.take(self.samples.id[read]).to_pylist()
        labels = [classes[label] for label in self.samples.label[read]]
        result = measure(classes, keys, labels, self.likeliest[read], self.confidence[read])
        damaged = dataset.keys.take(self.samples.id[~read]).to_pylist()
        result.left_out = dict.fromkeys(damaged, "damaged in its shard")
        return result
