"""A t-SNE map of a sample of the training set."""

import logging
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from winnow.data_pipelines.storage import exists, read_file
from winnow.trainer.runs.folder import reading
from winnow.trainer.runs.label_table import LabelTable

log = logging.getLogger("winnow")

MIN_POINTS = 100  # fewer show no structure, and are not worth the wait
_DIMENSIONS = 32


@dataclass(frozen=True)
class Point:
    row: int  # of the label table
    x: float  # 0 to 1
    y: float


def feature_map(labels: LabelTable) -> list[Point]:
    run = labels.run
    if not exists(run.features):
        return []
    with reading(run.features):
        saved = safetensors.numpy.load(read_file(run.features))
    _, rows, saved_rows = np.intersect1d(labels.sample_id, saved["sample_id"], return_indices=True)
    features = saved["features"][saved_rows].astype(np.float32)
    usable = np.isfinite(features).all(axis=1) & features.any(axis=1)  # a damaged image has zeros
    rows, features = rows[usable], features[usable]
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    # A collapsed model gives every image the same features, which t-SNE cannot place.
    if len({vector.tobytes() for vector in features}) < MIN_POINTS:
        return []
    try:
        places = _embed(features)
    except Exception as error:  # a run is finished only once its report is written
        log.warning("The report has no map of the images: %r", error)
        return []
    places = (places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-12)
    return [Point(row, x, y) for row, (x, y) in zip(rows.tolist(), places.tolist(), strict=True)]


def _embed(features: NDArray[np.float32]) -> NDArray[np.float32]:
    # Slow to import, and small runs have no map.
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    reduced = PCA(min(_DIMENSIONS, *features.shape), random_state=0).fit_transform(features)
    # A third of the usual iterations and a coarse tree: a map this small has settled by then.
    return TSNE(perplexity=20, max_iter=350, angle=0.8, random_state=0).fit_transform(reduced)
