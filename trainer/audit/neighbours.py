"""Each image's nearest neighbours by cosine, from scikit-learn's search, or cuML's on a GPU.

A large set is cut into cells by k-means. Each image joins its two nearest cells and is compared only within
them, so the time grows about linearly.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from sklearn import config_context
from torch import Tensor

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.features import Features, own_chunks, read_rows
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.telemetry.console import shown

NEIGHBOURS = 10
_EXACT_UP_TO = 20_000
_IMAGES_A_CELL = 1000
_SAMPLES_A_CENTRE = 30
_WORKING_MEGABYTES = 64


class Neighbours(NamedTuple):
    """[images, cells x NEIGHBOURS], nearest first within a cell. An empty slot has the cosine 0."""

    rows: Tensor
    cosines: Tensor


def nearest_neighbours(features: Features, rows: Tensor, ranks: Ranks) -> Neighbours:
    """Among `rows`, which are shared out between the ranks."""
    library = "cuml" if ranks.on_gpu and find_spec("cuml") else "sklearn"  # cuML has never been run
    cells = _cells(features, rows, ranks, library)
    found = rows.new_zeros(len(features), cells.shape[1], NEIGHBOURS, dtype=torch.int32)
    cosines = torch.zeros_like(found, dtype=torch.float32)
    places = cells.flatten().argsort(stable=True).split(cells.flatten().bincount().tolist())
    # Look-alike images can crowd into one cell.
    parts = [part for cell in places for part in cell.split(_EXACT_UP_TO) if len(part) > 1]
    for part in shown(parts[ranks.rank :: ranks.world_size], "finding copies", ranks.is_leader):
        members, choice = rows[part // cells.shape[1]], part % cells.shape[1]
        count = min(NEIGHBOURS, len(part) - 1)
        distances, others = _search(read_rows(features, members), None, count, library)
        found[members, choice, :count] = members[others].int()
        cosines[members, choice, :count] = 1 - distances
    return Neighbours(ranks.merge(found).flatten(1), ranks.merge(cosines).flatten(1))


def _cells(features: Features, rows: Tensor, ranks: Ranks, library: str) -> Tensor:
    """[rows, 1 or 2]."""
    if len(rows) <= _EXACT_UP_TO:
        return rows.new_zeros(len(rows), 1)
    count = max(2, len(rows) // _IMAGES_A_CELL)
    chosen = keyed_rng("cells").permutation(len(rows))[: _SAMPLES_A_CENTRE * count]
    sample = read_rows(features, rows[torch.from_numpy(chosen).to(rows.device)]).cpu().numpy()
    k_means = import_module(f"{library}.cluster").KMeans(
        n_clusters=count, init="random", n_init=1, max_iter=8, random_state=0
    )
    centres = ranks.broadcast(torch.as_tensor(k_means.fit(sample).cluster_centers_, device=rows.device))
    cells = rows.new_zeros(len(rows), 2)
    for places, chunk in own_chunks(features, rows, ranks, "sorting into cells"):
        cells[places] = _search(centres, chunk, 2, library)[1]
    return ranks.merge(cells)


def _search(points: Tensor, queries: Tensor | None, count: int, library: str) -> tuple[Tensor, Tensor]:
    """Cosine distances, and positions. With no queries, each point's neighbours among the others."""
    # By the Euclidean distance, scikit-learn would work in double precision, at half the speed.
    search: Any = import_module(f"{library}.neighbors").NearestNeighbors(
        n_neighbors=count, algorithm="brute", metric="cosine"
    )
    with config_context(working_memory=_WORKING_MEGABYTES):
        found = search.fit(points.cpu().numpy()).kneighbors(
            None if queries is None else queries.cpu().numpy()
        )
    distances, positions = (torch.as_tensor(part, device=points.device) for part in found)
    return distances.float(), positions.long()
