"""Measuring a data set's pixel scale, if and when its first deep image turns up."""

import threading
from itertools import islice

import numpy as np
import pyarrow as pa

from winnow.data_pipelines.images import UnusableImage, deep_range
from winnow.data_pipelines.packing.shard_writer import read_input
from winnow.data_pipelines.pixel_scale import PixelScale, fit_scale

_IMAGES_MEASURED = 256


class MeasuredScale:
    """The same scale whichever image or thread asks first. Sets of ordinary images never pay for it."""

    def __init__(self, rows: pa.Table) -> None:
        self._rows = rows
        self._scale: PixelScale | None = None
        self._lock = threading.Lock()

    def __call__(self) -> PixelScale:
        with self._lock:
            if self._scale is None:
                is_train = self._rows["split"].to_numpy() == 0
                self._scale = fit_scale(self._ranges(is_train) or self._ranges(~is_train))
            return self._scale

    def _ranges(self, chosen: np.ndarray) -> list[tuple[float, float]]:
        order = np.random.default_rng(0).permutation(np.flatnonzero(chosen))
        return list(islice(filter(None, map(self._range, order)), _IMAGES_MEASURED))

    def _range(self, row: int) -> tuple[float, float] | None:
        try:
            return deep_range(read_input(self._rows.slice(row, 1).to_pylist()[0]))
        except UnusableImage:
            return None
