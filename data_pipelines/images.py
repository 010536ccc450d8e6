"""Any image that Pillow reads, turned into one that every decoder shows the same."""

import io
import os
from functools import cache, lru_cache
from typing import NamedTuple

import cykooz_resizer as resizer
import numpy as np
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, UnidentifiedImageError

from winnow.data_pipelines.jpeg_segments import is_well_formed

MAX_PIXELS = 150_000_000

_TOO_LARGE = f"larger than the limit of {MAX_PIXELS:,} pixels"
_SHRUNK_QUALITY = 90
_FULL_SIZE_QUALITY = 95
_SMALL_SIDE = 128  # below this, halving the colour resolution loses real detail
_PNG_DEPTH_AT = 24
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnusableImage(Exception):
    """Bytes that cannot be trained on. The message is the reason."""


class PreparedImage(NamedTuple):
    content: bytes
    width: int
    height: int
    shrunk: bool


def prepare_image(content: bytes, short_side: int, *, jpeg_only: bool = True) -> PreparedImage:
    """Decode an image fully, and return it as an upright RGB JPEG no larger than `short_side` (0: any size).

    `content` itself is returned if it needs no change. Without `jpeg_only`, so is a plain PNG or WebP.
    """
    if not content:
        raise UnusableImage("empty file")
    try:
        return _prepare(content, short_side, jpeg_only)
    except (UnusableImage, MemoryError):
        raise
    except UnidentifiedImageError as error:
        is_page = content.lstrip().startswith(b"<")
        raise UnusableImage("HTML or XML, not an image" if is_page else "not an image") from error
    except Image.DecompressionBombError as error:
        raise UnusableImage(_TOO_LARGE) from error
    except Exception as error:  # Pillow's parsers raise almost any type on damaged input
        raise UnusableImage(f"damaged image: {error}") from error


def looks_like_image(file: str) -> bool:
    """Whether a file begins as an image does."""
    try:
        with Image.open(file, formats=_formats()):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


@cache
def _formats() -> list[str]:
    Image.init()
    # Pillow shows EPS by running it in Ghostscript, which scraped files must not reach.
    return sorted(set(Image.ID) - {"EPS"}, key=lambda name: (name != "JPEG", Image.ID.index(name)))


def _prepare(content: bytes, short_side: int, jpeg_only: bool) -> PreparedImage:
    image = Image.open(io.BytesIO(content), formats=_formats())
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise UnusableImage(_TOO_LARGE)
    shrunk = 0 < short_side < min(width, height)
    if not shrunk and _is_portable(image, content, jpeg_only):
        # At an eighth of the size, a JPEG decoder still reads and checks every coefficient.
        image.draft(None, (1, 1))
        image.load()
        return PreparedImage(content, width, height, shrunk=False)

    scale = short_side / min(width, height) if shrunk else 1
    drafted = image.draft(None, (round(width * scale), round(height * scale)))
    image.load()
    if not drafted:
        width, height = image.size  # loading turns a TIFF upright
    size = (round(width * scale), round(height * scale))
    pixels = _to_rgb(image)
    if shrunk:
        pixels = _resize(pixels, size, drafted[1][2:] if drafted else pixels.size)
    if (turn := _UPRIGHTING.get(_orientation(image))) is not None:
        pixels = pixels.transpose(turn)
    is_photograph = shrunk and short_side >= _SMALL_SIDE and image.format in ("JPEG", "MPO")
    return PreparedImage(_encode(pixels, is_photograph), *pixels.size, shrunk)


def _resize(pixels: Image.Image, size: tuple[int, int], extent: tuple[float, float]) -> Image.Image:
    """Pillow's antialiased bilinear filter, vectorised: Pillow's own takes longer than decoding does.

    `extent` leaves out the part of a pixel that decoding at a fraction of the size rounds up to.
    """
    options = resizer.ResizeOptions(
        resizer.ResizeAlg.convolution(resizer.FilterType.bilinear), crop_box=resizer.CropBox(0, 0, *extent)
    )
    # Through bytes, because the library's Pillow interface depends on Pillow's internals.
    resized = resizer.ImageData(*size, resizer.PixelType.U8x3)
    resizer.Resizer().resize(
        resizer.ImageData(*pixels.size, resizer.PixelType.U8x3, pixels.tobytes()), resized, options
    )
    return Image.frombytes("RGB", size, resized.get_buffer())


def _encode(pixels: Image.Image, is_photograph: bool) -> bytes:
    quality, subsampling = (_SHRUNK_QUALITY, "4:2:0") if is_photograph else (_FULL_SIZE_QUALITY, "4:4:4")
    pixels.info = {}
    # Pillow lets other threads run while it encodes only if it writes to a file descriptor.
    with (
        os.fdopen(os.memfd_create("jpeg"), "w+b") if hasattr(os, "memfd_create") else io.BytesIO() as encoded
    ):
        pixels.save(encoded, "JPEG", quality=quality, subsampling=subsampling)
        encoded.seek(0)
        return encoded.read()


def _is_portable(image: Image.Image, content: bytes, jpeg_only: bool) -> bool:
    """Whether DALI and torchvision, on a CPU or a GPU, all show these bytes as Pillow does."""
    if image.mode != "RGB" or image.has_transparency_data or getattr(image, "is_animated", False):
        return False
    if _orientation(image) != 1 or _colour_transform(image) is not None:
        return False
    if image.format == "JPEG":
        is_ycbcr = image.info.get("adobe_transform", 1) == 1
        return is_ycbcr and JpegImagePlugin.get_sampling(image) != -1 and is_well_formed(content)
    return not jpeg_only and (image.format == "WEBP" or (image.format == "PNG" and _is_sound_png(content)))


def _is_sound_png(content: bytes) -> bool:
    """Eight bits deep, with correct checksums. Pillow skips them when it decodes; other decoders do not."""
    try:
        Image.open(io.BytesIO(content), formats=["PNG"]).verify()
    except (OSError, SyntaxError):
        return False
    return content[_PNG_DEPTH_AT] == 8 and content.endswith(_PNG_END)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, or 0 where it cannot be read."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata is no reason to lose the picture
        return 0


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey_to_8_bits(image).convert("RGB")
    transform = _colour_transform(image)
    if image.has_transparency_data:
        on_white = Image.new("RGBA", image.size, "white")
        on_white.alpha_composite(image.convert("RGBA"))
        image = on_white.convert("RGB")
    if transform is not None and transform.input_mode == image.mode:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    brightest = float(values.max())
    # 32-bit formats state no range, so take the smallest usual one that holds the values.
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((white for white in whites if brightest <= white), brightest)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _colour_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = image.info.get("icc_profile")
    return _to_srgb(profile, "CMYK" if image.mode == "CMYK" else "RGB") if profile else None


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a broken profile, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in (source.profile.profile_description or ""):
            return None
        target = ImageCms.createProfile("sRGB")
        # Threads share the transform, so it must not keep a cache of its own.
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None
