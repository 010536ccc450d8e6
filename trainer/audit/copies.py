"""Groups of near copies: resized, re-encoded, recoloured or slightly cropped.

Features propose pairs, but cannot settle them: two photographs of one shelf are often nearer than a
photograph and its crop. So each pair's thumbnails are aligned, and compared by their detail and colours.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.audit.features import Features, read_rows
from winnow.trainer.audit.neighbours import NEIGHBOURS, Neighbours, nearest_neighbours
from winnow.trainer.audit.thumbnails import THUMBNAIL_SIDE, colours_of, grey_of
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.telemetry.console import shown

_MOST_RESIDUAL = 0.06  # one minus the correlation of two aligned thumbnails' detail
# A second shot of a scene may align nearly as well as a crop does, but never has exactly the same framing.
_SAME_FRAMING, _STRICTER_IF_REFRAMED = 0.015, 3.5
_ROUGH_CORRELATION = 0.6  # of two 8 x 8 thumbnails before alignment; most pairs end here
_NEARER = 0.25  # a copy is at most this share as far away as an image's tenth neighbour usually is
_FEATURE_DISTANCES, _LEAST_RESIDUAL_SHARE = (0.02, 0.07), 0.005  # of those between two random images
_LIGHTER, _MORE_SATURATED = 1.5, 2.5  # the factors that may lie between two copies' pixels
_OTHER_COLOUR, _SAME_LIGHTNESS = 20, 6  # differences, in levels of 255
_MOST_OF_OTHER_COLOUR = 0.04  # a share of the pixels
_PAIRS_AT_ONCE = 2048
_ALIGNMENT_SIDES = (8, 8, 16, 16, 16, 32, 32)  # one Gauss-Newton step at each


def copy_groups(
    features: Features,
    rows: Tensor,
    ranks: Ranks,
    thumbnails: NDArray[np.uint8] | None = None,
    digests: NDArray[np.uint64] | None = None,
) -> Tensor:
    """A number for each row of the features, which copies among `rows` share. Equal digests are copies."""
    edges = np.empty((2, 0), dtype=np.int64)
    if digests is not None:
        listed = rows.cpu().numpy()
        _, firsts, group = np.unique(digests[listed], return_index=True, return_inverse=True)
        edges, rows = (
            np.stack([listed, listed[firsts][group]]),
            torch.from_numpy(listed[np.sort(firsts)]).to(rows.device),
        )
    if len(rows) > 1:
        neighbours = nearest_neighbours(features, rows, ranks)
        pairs = (
            _by_features(neighbours, rows, features)
            if thumbnails is None
            else _by_pixels(neighbours, rows, thumbnails, ranks)
        )
        edges = np.concatenate([edges, pairs.cpu().numpy()], axis=1)
    graph = coo_array((np.ones(edges.shape[1], dtype=np.bool_), tuple(edges)), (len(features), len(features)))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).to(ranks.device).long()


def _by_features(neighbours: Neighbours, rows: Tensor, features: Features) -> Tensor:
    some, *others = (read_rows(features, part) for part in _yardsticks(neighbours, rows))
    near, far = (float((1 - (some * other).sum(dim=1)).median()) for other in others)
    least, most = (share * far for share in _FEATURE_DISTANCES)
    return _pairs(neighbours, 1 - neighbours.cosines <= min(max(_NEARER * near, least), most))


def _yardsticks(neighbours: Neighbours, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Some rows, the tenth neighbour of each, and a random row for each.

    The tenth neighbour is itself a copy where images have many, and of another class where classes are small.
    So what it says is kept within bounds that the random rows set.
    """
    order = torch.from_numpy(keyed_rng("yardsticks").permutation(len(rows))[:256]).to(rows.device)
    some = rows[order]
    return some, neighbours.rows[some, min(NEIGHBOURS, len(rows) - 1) - 1], some.roll(1)


def _by_pixels(neighbours: Neighbours, rows: Tensor, thumbnails: NDArray[np.uint8], ranks: Ranks) -> Tensor:
    def read(rows: Tensor) -> Tensor:
        return torch.from_numpy(thumbnails[rows.cpu().numpy()]).to(ranks.device)

    # Where different images look alike, as scans or digits do, a copy must be closer still.
    some, *others = (grey_of(read(part)) for part in _yardsticks(neighbours, rows))
    near, far = (float(_residuals(some, other, _alignment(some, other)).median()) for other in others)
    limit = min(max(_NEARER**2 * near, _LEAST_RESIDUAL_SHARE * far), _MOST_RESIDUAL)

    pairs = _pairs(neighbours, neighbours.cosines > 0)
    are_copies = torch.zeros_like(pairs[0], dtype=torch.bool)
    parts = torch.arange(pairs.shape[1], device=ranks.device).split(_PAIRS_AT_ONCE)
    for part in shown(parts[ranks.rank :: ranks.world_size], "comparing copies", ranks.is_leader):
        first, second = map(read, pairs[:, part])
        alike = (
            _correlations(*(F.avg_pool2d(grey_of(each), 4) for each in (first, second))) > _ROUGH_CORRELATION
        )
        if alike.any():
            are_copies[part[alike]] = _match(first[alike], second[alike], limit)
    return pairs[:, ranks.merge(are_copies)]


def _match(first: Tensor, second: Tensor, limit: float) -> Tensor:
    greys = grey_of(first), grey_of(second)
    warp = _alignment(*greys)
    moved, inside = _warped(colours_of(first), warp)
    changed = (_differ_in_colour(moved, colours_of(second)) & inside[:, 0]).float().mean(dim=(1, 2))
    return (_residuals(*greys, warp) < limit) & (changed <= _MOST_OF_OTHER_COLOUR)


def _differ_in_colour(first: Tensor, second: Tensor) -> Tensor:
    """For each pixel, whether it differs by more than a change of brightness or saturation explains."""
    both = torch.stack([first, second])
    (darker, lighter), (duller, stronger) = (
        values.aminmax(dim=0) for values in (both[:, :, 0], both[:, :, 1:].square().sum(dim=2).sqrt())
    )
    hue = (2 * (duller * stronger - (first * second)[:, 1:].sum(dim=1))).relu().sqrt()  # as CIE's delta H
    # A copy in greyscale has lost all of its saturation, but none of its lightness.
    saturation = (stronger - _MORE_SATURATED * duller) * (lighter - darker > _SAME_LIGHTNESS)
    return torch.stack([hue, saturation, lighter - _LIGHTER * darker]).amax(dim=0) > _OTHER_COLOUR


def _pairs(neighbours: Neighbours, chosen: Tensor) -> Tensor:
    """[2, pairs], each pair once."""
    first, second, count = chosen.nonzero()[:, 0], neighbours.rows[chosen].long(), len(chosen)
    codes = (torch.minimum(first, second) * count + torch.maximum(first, second)).unique()
    return torch.stack([codes // count, codes % count])


def _alignment(first: Tensor, second: Tensor) -> Tensor:
    """The zoom and shift that take `first` onto `second`, by Lucas and Kanade's method."""
    warp = first.new_zeros(len(first), 3)  # the change of scale, and the shifts across and down
    for side in _ALIGNMENT_SIDES:
        moving, fixed = (F.avg_pool2d(images, THUMBNAIL_SIDE // side) for images in (first, second))
        moved, inside = _warped(moving, warp)
        moved, fixed = _standardised(moved, inside), _standardised(fixed, inside)
        down, across = torch.gradient((moved + fixed)[:, 0] / 2, spacing=2 / side, dim=(1, 2))
        places = _places(side, first.device)
        slopes = torch.stack([across * places + down * places[:, None], across, down], dim=1) * inside
        slopes, errors = slopes.flatten(2), ((fixed - moved) * inside).flatten(2)
        normal = slopes @ slopes.mT + 1e-3 * torch.eye(3, device=first.device)
        warp = (warp + torch.linalg.solve(normal, slopes @ errors.mT)[..., 0]).clamp(-0.25, 0.25)
    return warp


def _residuals(first: Tensor, second: Tensor, warp: Tensor) -> Tensor:
    moved, inside = _warped(first, warp)
    residuals = 1 - _correlations(_detail(moved, inside), _detail(second, inside))
    return torch.where(warp.abs().amax(dim=1) < _SAME_FRAMING, residuals, _STRICTER_IF_REFRAMED * residuals)


def _warped(images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """The images, and where they have pixels."""
    places = _places(images.shape[-1], images.device)
    grid = torch.stack(torch.meshgrid(places, places, indexing="xy"), dim=-1)
    grid = (1 + warp[:, None, None, :1]) * grid + warp[:, None, None, 1:]
    moved = F.grid_sample(images, grid, "bicubic", "border", align_corners=False)
    return moved, (grid.abs().amax(dim=-1) < 1)[:, None]


def _places(side: int, device: torch.device) -> Tensor:
    return (torch.arange(side, device=device) + 0.5) * 2 / side - 1


def _standardised(images: Tensor, inside: Tensor) -> Tensor:
    count = inside.sum(dim=(2, 3), keepdim=True)
    centred = images - (images * inside).sum(dim=(2, 3), keepdim=True) / count
    return centred * ((centred * inside).square().sum(dim=(2, 3), keepdim=True) / count + 1e-3).rsqrt()


def _detail(images: Tensor, inside: Tensor) -> Tensor:
    """Without the broad shapes, which photographs of one scene share too, or the grain of single pixels."""
    both = torch.cat([images * inside, inside], dim=1)
    narrow, broad = (F.avg_pool2d(both, side, 1, side // 2) for side in (3, 5))
    narrow, broad = (sums[:, :1] / sums[:, 1:].clamp(min=1e-6) for sums in (narrow, broad))
    return ((images + 2 * narrow) / 3 - broad) * inside


def _correlations(first: Tensor, second: Tensor) -> Tensor:
    first, second = (
        images.flatten(1) - images.flatten(1).mean(dim=1, keepdim=True) for images in (first, second)
    )
    return F.cosine_similarity(first, second, dim=1, eps=1e-3)
