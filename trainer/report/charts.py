"""The geometry of the charts. `assets/chart.html` draws it as SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from winnow.trainer.runs.folder import Mixture
from winnow.trainer.runs.label_table import LabelTable

_BINS = 50
_COLOURS = 8  # `.colour-N` in the style sheet

Points = list[tuple[float, float]]
Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Series:
    name: str
    style: str  # CSS classes
    points: Points


@dataclass(frozen=True)
class Chart:
    """All positions are shares of the plot's width and height."""

    title: str
    x_label: str
    x_ticks: Ticks
    y_ticks: Ticks
    series: list[Series]


def epoch_chart(
    title: str, by_epoch: Mapping[str, Mapping[int, float | None]], *, percent: bool = False
) -> Chart | None:
    """A curve's colour follows its place in `by_epoch`, so a run keeps its colour from chart to chart."""
    curves = {
        name: [(x, y) for x, y in curve.items() if y is not None and math.isfinite(y)]
        for name, curve in by_epoch.items()
    }
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return None
    epochs, values = zip(*points, strict=True)
    first, span = min(epochs), max(max(epochs) - min(epochs), 1)
    x_ticks = [x for x in _round_numbers(first, first + span) if x == int(x) and first <= x <= max(epochs)]
    y_ticks = _round_numbers(min(values), max(values))

    def across(epoch: float) -> float:
        return (epoch - first) / span

    def up(value: float) -> float:
        return (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])

    return Chart(
        title,
        "epoch",
        [(across(x), f"{x:g}") for x in x_ticks],
        [(up(y), f"{100 * y:g}%" if percent else f"{y:g}") for y in y_ticks],
        [
            Series(name, f"line colour-{place % _COLOURS}", [(across(x), up(y)) for x, y in curve])
            for place, (name, curve) in enumerate(curves.items())
            if curve
        ],
    )


def loss_histogram(labels: LabelTable, mixture: Mixture | None) -> Chart | None:
    finite = np.isfinite(labels.loss)
    if not finite.any():
        return None
    # One huge loss would squeeze the rest into a single bin, so the last bin takes the tail.
    x_ticks = _round_numbers(0, float(np.quantile(labels.loss[finite], 0.995, method="lower")))
    edges = np.linspace(0, x_ticks[-1], _BINS + 1)
    clipped = labels.loss.astype(np.float64).clip(0, edges[-1])
    looks_right = np.histogram(clipped[finite & ~labels.flagged], edges)[0]
    flagged = np.histogram(clipped[finite & labels.flagged], edges)[0]
    # A square-root axis keeps a few wrong labels visible beside many right ones.
    roots = _round_numbers(0, max(math.sqrt(max(looks_right.max(), flagged.max())), 4))

    def up(count: float) -> float:
        return min(math.sqrt(max(count, 0)) / roots[-1], 1)

    series = []
    for name, style, counts in (("looks right", "clean", looks_right), ("flagged", "flagged", flagged)):
        tops = [((place + side) / _BINS, up(count)) for place, count in enumerate(counts) for side in (0, 1)]
        series.append(Series(name, f"area {style}", [(0, 0), *tops, (1, 0)]))
    if mixture:
        components = zip(mixture.weights, mixture.means, mixture.deviations, strict=True)
        for (name, style), (weight, mean, deviation) in zip(
            (("fit: right", "clean"), ("fit: wrong", "flagged")), components, strict=True
        ):
            if math.isfinite(weight + mean + deviation) and deviation > 0:
                shares = np.diff([NormalDist(mean, deviation).cdf(edge) for edge in edges])
                counts = shares * weight * finite.sum()
                curve = [((place + 0.5) / _BINS, up(count)) for place, count in enumerate(counts)]
                series.append(Series(name, f"fit {style}", curve))
    return Chart(
        "Images by loss (square-root scale)",
        "loss against the given label",
        [(x / x_ticks[-1], f"{x:g}") for x in x_ticks],
        [(root / roots[-1], f"{root**2:,.0f}") for root in roots],
        series,
    )


def _round_numbers(low: float, high: float) -> list[float]:
    """About five round numbers that span low to high."""
    high = max(high, low + 0.01 * max(abs(low), 1))
    rough_step = (high - low) / 5
    decade = 10.0 ** math.floor(math.log10(rough_step))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough_step)
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    return [round(step * count, 12) for count in range(first, last + 1)]
