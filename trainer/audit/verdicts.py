"""From probabilities to a verdict on each label."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from winnow.trainer.audit.evidence import CANDIDATES, GIVEN, NONE, REST
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.runs.folder import VERDICTS

SUSPECT_BELOW = 0.6  # F1 is highest a little above one half


class Posterior(NamedTuple):
    classes: Tensor  # [samples, candidates]; the first is the given label, if there is one
    probabilities: Tensor  # [samples, candidates + 2]: those classes, all the other classes, and no class
    loss: Tensor  # of the given label, by the evidence alone; NaN where there is none

    def take(self, rows: Tensor | slice) -> Self:
        return type(self)(*(column[rows] for column in self))

    def soft_labels(self, class_count: int) -> SoftLabels:
        """The class after the last stands for no class."""
        weights = torch.cat([self.probabilities[:, CANDIDATES], self.probabilities[:, NONE, None]], dim=1)
        return SoftLabels(F.pad(self.classes, (0, 1), value=class_count), weights)

    @property
    def noise_rate(self) -> float:
        return 1 - float(self.probabilities[:, GIVEN].double().mean())


class Verdicts(NamedTuple):
    verdict: NDArray[np.int64]  # positions in `VERDICTS`
    suggested: NDArray[np.int64]  # -1 for an unlabelled image that was not judged
    clean_probability: NDArray[np.float32]
    suggested_probability: NDArray[np.float32]
    no_class_probability: NDArray[np.float32]


def judge(posterior: Posterior, labels: NDArray[np.integer]) -> Verdicts:
    """An image with the label -1 has none, so it gets a suggestion, unless it was not judged."""
    classes, probabilities = posterior.classes.cpu().numpy(), posterior.probabilities.cpu().numpy()
    rows, labelled = np.arange(len(labels)), labels >= 0
    clean, no_class = np.where(labelled, probabilities[:, GIVEN], 0), probabilities[:, NONE]
    flagged = np.where(labelled, clean < SUSPECT_BELOW, probabilities[:, REST] < 1)
    rivals = probabilities[:, CANDIDATES].copy()
    rivals[labelled, GIVEN] = -1
    column = np.where(flagged, rivals.argmax(axis=1), GIVEN)
    is_stray = no_class > (1 - clean) / 2
    kind = np.where(is_stray, VERDICTS.index("out_of_distribution"), VERDICTS.index("mislabeled"))
    return Verdicts(
        np.where(flagged, kind, VERDICTS.index("clean")),
        np.where(flagged, classes[rows, column], labels),
        clean,
        probabilities[rows, column],
        no_class,
    )


def verdict_columns(verdicts: Verdicts, given: pa.Array, classes: pa.Array) -> dict[str, object]:
    """The columns of labels.parquet that every audit has, after `key`."""
    suggested = classes.take(pa.array(verdicts.suggested, mask=verdicts.suggested < 0))
    return {
        "given_label": given,
        "suggested_label": pc.coalesce(suggested, given.cast(suggested.type)),
        "clean_probability": verdicts.clean_probability,
        "verdict": pa.array(VERDICTS).take(verdicts.verdict),
        "suggested_probability": verdicts.suggested_probability,
        "no_class_probability": verdicts.no_class_probability,
    }
