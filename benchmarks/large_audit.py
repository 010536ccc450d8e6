"""`winnow.find_label_issues` on made-up features. Its arguments are SAMPLES CLASSES WIDTH."""

import json
import sys
import time

import numpy as np

import winnow
from winnow.trainer.models.feature_file import CHUNK_ROWS, temporary_array

WRONG_SHARE, COPIED_SHARE = 0.2, 0.01
_SPREAD, _COPY_SPREAD = 1.5, 0.4  # beside class means whose spread is 1


def measure(samples: int, classes: int, width: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    truth, means = rng.integers(classes, size=samples), rng.standard_normal((classes, width), np.float32)
    features = temporary_array((samples, width), np.float16)
    for start in range(0, samples, CHUNK_ROWS):
        centres = means[truth[start : start + CHUNK_ROWS]]
        features[start : start + CHUNK_ROWS] = centres + _SPREAD * rng.standard_normal(
            centres.shape, np.float32
        )
    labels = (truth + (rng.random(samples) < WRONG_SHARE) * rng.integers(1, classes, samples)) % classes
    originals, copies = rng.permutation(samples)[: 2 * int(COPIED_SHARE * samples)].reshape(2, -1)
    features[copies] = features[originals] + _COPY_SPREAD * rng.standard_normal((len(copies), width))
    truth[copies], labels[copies] = truth[originals], labels[originals]

    find_label_issues, started = winnow.find_label_issues, time.perf_counter()
    table = find_label_issues(features, labels)
    seconds = time.perf_counter() - started
    flagged, wrong, groups = (
        table["verdict"].to_numpy() != "clean",
        labels != truth,
        table["copy_group"].to_numpy(),
    )
    return {
        "seconds": seconds,
        "f1": 2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum()),
        "copies": (groups[originals] == groups[copies]).mean(),
    }


if __name__ == "__main__":
    print("measured:", json.dumps(measure(*map(int, sys.argv[1:]))))
