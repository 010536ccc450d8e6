"""The images that a run's model was trained on, in that run or in any that it started from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset, Samples
from winnow.data_pipelines.pixel_scale import PixelScale
from winnow.data_pipelines.storage import exists
from winnow.data_pipelines.tables import read_parquet, write_parquet
from winnow.trainer.runs.folder import RunFolder, reading
from winnow.trainer.runs.label_table import LabelTable


@dataclass(frozen=True)
class StoredImages:
    """Their digests are of the bytes that `short_side` and `pixel_scale` gave."""

    keys: pa.ChunkedArray
    digests: NDArray[np.uint64]
    short_side: int | None
    pixel_scale: PixelScale | None

    @classmethod
    def of(cls, dataset: Dataset, samples: Samples) -> Self:
        manifest = dataset.manifest
        return cls(dataset.keys.take(samples.id), samples.digest, manifest.short_side, manifest.pixel_scale)


def was_learnt(run: RunFolder, images: StoredImages, cautious: bool = False) -> NDArray[np.bool_] | None:
    """None if that cannot be told.

    An image is known by its bytes or, if it would be stored as other bytes now, by its key. With `cautious`,
    its file name is enough, because a key changes with the source's root and with the image's folder.
    """
    if (learnt := learnt_by(run)) is None:
        return None
    side, limit = learnt["side"].to_numpy(), images.short_side or np.inf
    is_resized = np.where(learnt["is_shrunk"].to_numpy(), side != limit, side > limit)
    is_rescaled = pc.not_equal(learnt["pixel_scale"], _as_text(images.pixel_scale)).to_numpy()
    found = np.isin(images.digests, learnt["digest"].to_numpy())
    if len(changed := learnt["key"].filter(is_resized | is_rescaled)):
        keys = images.keys
        if cautious:
            keys, changed = (pc.replace_substring_regex(each, "^.*/", "") for each in (keys, changed))
        found |= np.asarray(pc.is_in(keys, changed))
    return found


def learnt_by(run: RunFolder) -> pa.Table | None:
    """None if the record is damaged, or is missing and cannot be made from the run's data set."""
    try:
        if exists(run.learnt):
            with reading(run.learnt):
                return read_parquet(run.learnt)
        if run.read_config().get("model", {}).get("start_from"):
            return None
        labels = LabelTable(run)  # version 0.1.0 kept no record
        if not (dataset := labels.dataset):
            return None
        return _rows(dataset, dataset.samples()[labels.sample_id[labels.trained_on]])
    except WinnowError:
        return None


def inherit_learnt(run: RunFolder, earlier: RunFolder) -> None:
    """At the start, because `earlier` may be gone by the end."""
    if (learnt := learnt_by(earlier)) is not None:
        write_parquet(run.learnt, learnt)
    elif exists(run.learnt):  # of a start that failed
        run.learnt.unlink()


def record_learnt(run: RunFolder, dataset: Dataset, samples: Samples, inherits: bool) -> None:
    """If what the run `inherits` is unknown, it keeps no record: a part would pass for the whole."""
    learnt = _rows(dataset, samples)
    if inherits:
        if (before := learnt_by(run)) is None:
            return
        learnt = pa.concat_tables([before, learnt])
        learnt = learnt.group_by(learnt.column_names, use_threads=False).aggregate([])
    write_parquet(run.learnt, learnt)


def _rows(dataset: Dataset, samples: Samples) -> pa.Table:
    side, manifest = np.minimum(samples.width, samples.height), dataset.manifest
    return pa.table(
        {
            "key": dataset.keys.take(samples.id),
            "digest": samples.digest,
            "side": side,
            "is_shrunk": side == (manifest.short_side or 0),
            "pixel_scale": pa.repeat(_as_text(manifest.pixel_scale), len(samples)),
        }
    )


def _as_text(scale: PixelScale | None) -> str:
    return " ".join(str(float(level)) for level in scale or ())
