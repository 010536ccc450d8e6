"""How far training has fitted right and wrong labels, where the truth is known: PNP's Figure 3."""

import numpy as np
from numpy.typing import NDArray

from winnow.data_pipelines.index import TRUTH_NO_CLASS, TRUTH_UNKNOWN
from winnow.trainer.samples.table import SampleTable


def accuracy_by_kind(table: SampleTable, truth: NDArray[np.int32]) -> dict[str, float]:
    """Of the latest predictions. A kind that has no scored sample is left out."""
    given, predicted, seen = (column.cpu().numpy() for column in (table.labels, table.predicted, table.seen))
    mislabeled = (truth != given) & ~np.isin(truth, (TRUTH_UNKNOWN, TRUTH_NO_CLASS))
    kinds = {
        "clean": (truth == given, given),
        "mislabeled_as_given": (mislabeled, given),
        "mislabeled_as_true": (mislabeled & (truth >= 0), truth),
        "out_of_distribution_as_given": (truth == TRUTH_NO_CLASS, given),
    }
    return {
        kind: float((predicted == labels)[members & seen].mean())
        for kind, (members, labels) in kinds.items()
        if (members & seen).any()
    }
