"""Small copies of images, as data URLs."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading.reader import ShardReader

# Pictures that compress badly are made smaller until they fit, which bounds the size of the page.
MAX_JPEG_BYTES = 7000
_SIDES = (176, 144, 112, 80)
_IMAGES_PER_READ = 64  # originals can be megabytes each


def thumbnails(dataset: Dataset, sample_ids: Sequence[int]) -> dict[int, str]:
    """A data URL for each of these samples that can still be read."""
    samples = dataset.samples()[np.unique(np.array(sample_ids, dtype=np.int64))]
    reader = ShardReader(dataset)
    urls = {}
    for shard in np.unique(samples.shard):
        in_shard = samples[samples.shard == shard]
        for start in range(0, len(in_shard), _IMAGES_PER_READ):
            batch = in_shard[start : start + _IMAGES_PER_READ]
            try:
                images = reader.read(batch)
            except FileNotFoundError:
                break
            for sample_id, encoded in zip(batch.id.tolist(), images, strict=True):
                if encoded is not None and (jpeg := _shrink(encoded)):
                    urls[sample_id] = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return urls


def _shrink(encoded: memoryview) -> bytes | None:
    try:
        original = Image.open(io.BytesIO(encoded))
        original.draft("RGB", (_SIDES[0], _SIDES[0]))
        image = original.convert("RGB")
    except (OSError, Image.DecompressionBombError):
        return None
    image.info.clear()  # Pillow would copy a comment of any length
    for side in _SIDES:
        image.thumbnail((side, side), Image.Resampling.HAMMING)
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=65 if max(image.size) > _SIDES[-1] else 85, optimize=True)
        if jpeg.tell() <= MAX_JPEG_BYTES:
            break
    return jpeg.getvalue()
