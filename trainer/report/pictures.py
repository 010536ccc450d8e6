"""The images of a data set as JPEG files for a page. All are encoded anew, so none carries its metadata."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from winnow.data_pipelines.images import UnusableImage, prepare_image
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading.reader import ShardReader

THUMBNAIL_SIDE = 352
_LARGEST_EMBEDDED, _SMALLEST_EMBEDDED = 800, 64
_PIXELS_PER_BYTE = 6  # about what a photograph compresses to
_SAME_PICTURE = 8  # mean difference of two tiny copies, of 255
_IMAGES_PER_READ = 64  # originals can be megabytes each


class Pictures:
    """Each method gives nothing for an image that can no longer be read."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._samples = dataset.samples()
        self._reader = ShardReader(dataset)

    def thumbnail(self, sample_id: int) -> bytes | None:
        for _, image in self._decoded([sample_id], THUMBNAIL_SIDE):
            return _encode(image, 85)
        return None

    def full_size(self, sample_id: int) -> bytes | None:
        for _, stored in self._decoded([sample_id], None):
            return _encode(self._original(sample_id, stored) or stored, 95)
        return None

    def data_urls(self, sample_ids: Sequence[int], max_bytes: int) -> dict[int, str]:
        """Each as large as fits in `max_bytes`, which bounds the size of a page."""
        side = min(math.isqrt(max_bytes * _PIXELS_PER_BYTE), _LARGEST_EMBEDDED)
        return {
            sample_id: f"data:image/jpeg;base64,{base64.b64encode(encode_within(image, max_bytes)).decode()}"
            for sample_id, image in self._decoded(sample_ids, side)
        }

    def _decoded(self, sample_ids: Sequence[int], side: int | None) -> Iterator[tuple[int, Image.Image]]:
        samples = self._samples[np.unique(np.array(sample_ids, dtype=np.int64))]
        for shard in np.unique(samples.shard):
            in_shard = samples[samples.shard == shard]
            for start in range(0, len(in_shard), _IMAGES_PER_READ):
                batch = in_shard[start : start + _IMAGES_PER_READ]
                try:
                    images = self._reader.read(batch)
                except FileNotFoundError:
                    break
                for sample_id, encoded in zip(batch.id.tolist(), images, strict=True):
                    if encoded is not None and (image := _decode(encoded, side)):
                        yield sample_id, image

    def _original(self, sample_id: int, stored: Image.Image) -> Image.Image | None:
        """The file that `pack` shrank, if it is still there and still the same picture."""
        manifest = self._dataset.manifest
        if not manifest.short_side or not manifest.root:
            return None
        with suppress(OSError, UnusableImage):
            file = Path(manifest.root, self._dataset.keys[sample_id].as_py())
            if file.is_file():
                original = _decode(prepare_image(file.read_bytes(), short_side=0).content, None)
                if original and np.abs(_tiny(original) - _tiny(stored)).mean() < _SAME_PICTURE:
                    return original
        return None


def encode_within(image: Image.Image, max_bytes: int) -> bytes:
    while True:
        side = max(image.size)
        jpeg = _encode(image, 70 if side > _SMALLEST_EMBEDDED else 85)
        if len(jpeg) <= max_bytes or side <= _SMALLEST_EMBEDDED:
            return jpeg
        side = max(int(0.9 * side * math.sqrt(max_bytes / len(jpeg))), _SMALLEST_EMBEDDED)
        image.thumbnail((side, side), Image.Resampling.HAMMING)


def _decode(encoded: bytes | memoryview, side: int | None) -> Image.Image | None:
    try:
        opened = Image.open(io.BytesIO(encoded))
        if side:
            opened.draft("RGB", (side, side))
        image = opened.convert("RGB")
    except (OSError, Image.DecompressionBombError):
        return None
    if side:
        image.thumbnail((side, side), Image.Resampling.HAMMING)
    return image


def _encode(image: Image.Image, quality: int) -> bytes:
    image.info.clear()  # Pillow would copy a comment of any length
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=quality, optimize=True)
    return jpeg.getvalue()


def _tiny(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((16, 16), Image.Resampling.BOX), dtype=np.float32)
