"""Images of more than eight bits, and the one scale that maps a data set's values to 0 to 255.

Files do not say how much of their range they use: a 12-bit sensor fills a sixteenth of a 16-bit PNG's.
A scale for each image would erase differences in brightness, which may be what tells the classes apart.
"""

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PpmImagePlugin

ARRAY_MARK = b"winnow array\n"
_USUAL_WHITES = (1, 255, 65535)
_STRAY_PIXELS = 0.001  # at each end of an image's values
_STRAY_IMAGES = 0.1  # at each end of the set's, unless they come within _NEAR spans of the others
_NEAR = 3
_PIXELS_SAMPLED = 256  # along each side
_NO_DATA = 1e30  # floats mark missing pixels with their largest value
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")


class PixelScale(NamedTuple):
    black: float
    white: float

    def apply(self, values: NDArray[Any]) -> Image.Image:
        shown = np.empty(values.shape, np.uint8)
        # A few rows at a time, as floats take four times the room.
        for top in range(0, len(values), 256):
            rows = np.nan_to_num(values[top : top + 256].astype(np.float32), nan=self.black)
            rows = (rows.clip(self.black, self.white) - self.black) * (255 / (self.white - self.black))
            shown[top : top + 256] = rows.round()
        return Image.fromarray(shown)


def value_range(values: NDArray[Any]) -> tuple[float, float] | None:
    """An image's darkest and brightest values, stray pixels aside."""
    steps = [side // _PIXELS_SAMPLED + 1 for side in values.shape[:2]]
    sample = values[:: steps[0], :: steps[1]].astype(np.float64)
    if not (sample := sample[np.abs(sample) < _NO_DATA]).size:
        return None
    low = np.quantile(sample, _STRAY_PIXELS, method="higher")
    return float(low), float(np.quantile(sample, 1 - _STRAY_PIXELS, method="lower"))


def fit_scale(ranges: Sequence[tuple[float, float]]) -> PixelScale:
    """The span of all these images' ranges but the far-off ones."""
    lows, highs = np.array(ranges or [(0, 1)]).T
    low = np.quantile(lows, _STRAY_IMAGES, method="higher")
    high = np.quantile(highs, 1 - _STRAY_IMAGES, method="lower")
    reach = _NEAR * (high - low) if high > low else np.inf
    black, white = float(lows[lows >= low - reach].min()), float(highs[highs <= high + reach].max())
    # Values that fill most of a usual range are in that range, and keep their look.
    usual = next(
        (usual for usual in _USUAL_WHITES if black >= 0 and usual / 2 < white - black <= white <= usual), None
    )
    return PixelScale(0, usual) if usual else PixelScale(black, white if white > black else black + 1)


def nominal_scale(values: NDArray[Any]) -> PixelScale:
    """For an image with no data set: the range of its type, or the smallest usual one that holds it."""
    brightest = float(np.nan_to_num(values).max())
    whites = (65535,) if values.dtype.itemsize == 2 else _USUAL_WHITES
    return PixelScale(0, next((white for white in whites if brightest <= white), brightest))


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is not loaded yet has more than eight bits."""
    if image.format in ("PNG", "TIFF") and _DEEP_COLOUR.fullmatch(_raw_mode(image)):
        return True
    if image.format == "PPM" and image.mode == "RGB":
        return _ppm_white(image) > 255
    return image.mode == "F" or image.mode.startswith("I")


def deep_values(image: Image.Image, content: bytes) -> NDArray[Any]:
    if not image.mode.startswith("RGB"):
        return np.asarray(image)
    if image.format == "PPM":
        return _ppm_values(image, content)
    # Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    other = Image.open(io.BytesIO(content), formats=["PNG", "TIFF"])
    swapped = _raw_mode(image)[:-1] + ("L" if _raw_mode(image).endswith("B") else "B")
    other.tile = [
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))  # type: ignore[index]
        for tile in other.tile
    ]
    return (np.asarray(image).astype(np.uint16) << 8 | np.asarray(other))[..., :3]


def _ppm_white(image: Any) -> int:
    arguments = image.tile[0].args
    return 255 if isinstance(arguments, str) else arguments[-1]


def _ppm_values(image: Any, content: bytes) -> NDArray[Any]:
    """Pillow keeps 16 bits only of grey, so it is given the channels as a grey image three times as wide."""
    grey_kind = {b"P3": b"P2", b"P6": b"P5"}[content[:2]]
    header = b"%b %d %d %d\n" % (grey_kind, 3 * image.width, image.height, _ppm_white(image))
    grey = PpmImagePlugin.PpmImageFile(io.BytesIO(header + content[image.tile[0].offset :]))
    return np.asarray(grey).astype(np.uint16).reshape(image.height, image.width, 3)


def _raw_mode(image: Any) -> str:
    arguments = image.tile[0].args if image.tile else ""
    return arguments if isinstance(arguments, str) else arguments[0]


def encode_array(values: NDArray[Any]) -> bytes:
    """For arrays in memory that no image format holds, such as normalised colour."""
    buffer = io.BytesIO()
    np.save(buffer, values.astype(np.float32)[..., :3] if values.ndim == 3 else values.astype(np.float32))
    return ARRAY_MARK + buffer.getvalue()


def decode_array(content: bytes) -> NDArray[Any] | None:
    return np.load(io.BytesIO(content[len(ARRAY_MARK) :])) if content.startswith(ARRAY_MARK) else None
