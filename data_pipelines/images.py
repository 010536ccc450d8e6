"""Any image that Pillow reads, turned into one that every decoder shows the same."""

import io
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import cykooz_resizer as resizer
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, UnidentifiedImageError

from winnow.data_pipelines.budget import Budget
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import readable_formats
from winnow.data_pipelines.jpeg_segments import END_OF_IMAGE, has_every_scan, is_well_formed, padded_endings
from winnow.data_pipelines.pixel_scale import (
    PixelScale,
    decode_array,
    deep_values,
    is_deep,
    nominal_scale,
    value_range,
)

MAX_PIXELS = 150_000_000
NOT_AN_IMAGE = ("not an image", "HTML or XML, not an image", "empty file")

_TOO_LARGE = f"larger than the limit of {MAX_PIXELS:,} pixels"
_SHRUNK_QUALITY = 90
_FULL_SIZE_QUALITY = 95
_SMALL_SIDE = 128  # below this, halving the colour resolution loses real detail
_DECODED_PIXELS = Budget(64_000_000)  # across threads
_UNCOUNTED_PIXELS = 1_000_000
_STRIP_PIXELS = 4_000_000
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
    is_deep: bool = False  # it came with more than eight bits


T = TypeVar("T")
ScaleSource = Callable[[], PixelScale | None]


def prepare_image(
    content: bytes, short_side: int, *, jpeg_only: bool = True, scale: ScaleSource = lambda: None
) -> PreparedImage:
    """Decode an image fully, and return it as an upright RGB JPEG no larger than `short_side` (0: any size).

    `content` itself is returned if it needs no change. Without `jpeg_only`, so is a plain PNG or WebP.
    `scale` is called only for an image of more than eight bits.
    """
    with _as_unusable(content):
        if (values := decode_array(content)) is not None:
            return _prepare_deep(values, scale(), short_side, orientation=1)
        try:
            return _prepare(content, short_side, jpeg_only, scale)
        except OSError:
            if not _lacks_only_its_end(content):
                raise
        return _prepare(content + END_OF_IMAGE, short_side, jpeg_only, scale)


def deep_range(content: bytes) -> tuple[float, float] | None:
    """The range of an image's values, if it has more than eight bits."""
    with _as_unusable(content):
        if (values := decode_array(content)) is not None:
            return value_range(values)
        if not is_deep(image := _open(content)):
            return None
        return _with_room(image.size, lambda: value_range(deep_values(image, content)))


@contextmanager
def _as_unusable(content: bytes) -> Iterator[None]:
    if not content:
        raise UnusableImage("empty file")
    try:
        yield
    except (UnusableImage, MemoryError, WinnowError):
        raise
    except UnidentifiedImageError as error:
        is_page = content.lstrip().startswith(b"<")
        raise UnusableImage("HTML or XML, not an image" if is_page else "not an image") from error
    except Image.DecompressionBombError as error:
        raise UnusableImage(_TOO_LARGE) from error
    except Exception as error:  # Pillow's parsers raise almost any type on damaged input
        raise UnusableImage(f"damaged image: {error}") from error


def _open(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=readable_formats())
    if math.prod(image.size) > MAX_PIXELS:
        raise UnusableImage(_TOO_LARGE)
    return image


def _with_room(size: tuple[int, int], decode: Callable[[], T]) -> T:
    if (pixels := math.prod(size)) <= _UNCOUNTED_PIXELS:
        return decode()
    # malloc keeps up to 64 MB of what a thread frees for that thread. One that ends hands it to the next.
    with _DECODED_PIXELS.share(pixels), ThreadPoolExecutor(1) as thread:
        return thread.submit(decode).result()


def _lacks_only_its_end(content: bytes) -> bool:
    """A decoder fills a cut JPEG with grey once it is given an end marker, so that alone proves nothing."""
    if not content.startswith(b"\xff\xd8") or not has_every_scan(content):
        return False
    images = (_open(content + ending) for ending in padded_endings())
    return _with_room(_open(content).size, lambda: len({hash(image.tobytes()) for image in images}) == 1)


def _prepare(content: bytes, short_side: int, jpeg_only: bool, scale: ScaleSource) -> PreparedImage:
    image = _open(content)
    size = image.size
    shrunk = 0 < short_side < min(size)
    # Reading a PNG's EXIF decodes it, so any format but JPEG needs its room from the start.
    is_draftable = image.format in ("JPEG", "MPO") and not image.info.get("progressive")

    def deep(measured: PixelScale | None) -> PreparedImage:
        with closing(image):
            return _prepare_deep(deep_values(image, content), measured, short_side, _orientation(image))

    def converted(extent: tuple[float, float] | None) -> PreparedImage:
        image.load()
        # Loading turns a TIFF upright.
        full_size = size if extent else image.size
        return _convert(image, full_size, extent or image.size, short_side, _orientation(image))

    def ordinary() -> PreparedImage:
        with closing(image):
            if not shrunk and _is_portable(image, content, jpeg_only):
                # At an eighth of the size, a JPEG decoder still reads and checks every coefficient.
                image.draft(None, (1, 1))
                image.load()
                return PreparedImage(content, *size, shrunk=False)
            drafted = image.draft(None, _shrunk_size(size, short_side))
            convert = partial(converted, drafted[1][2:] if drafted else None)
            return _with_room(image.size, convert) if is_draftable else convert()

    if is_deep(image):
        return _with_room(size, partial(deep, scale()))  # measuring needs room too, so it comes first
    return ordinary() if is_draftable else _with_room(size, ordinary)


def _prepare_deep(
    values: NDArray[Any], scale: PixelScale | None, short_side: int, orientation: int
) -> PreparedImage:
    image = (scale or nominal_scale(values)).apply(values)
    return _convert(image, image.size, image.size, short_side, orientation)._replace(is_deep=True)


def _shrunk_size(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    factor = short_side / min(size) if 0 < short_side < min(size) else 1
    return round(size[0] * factor), round(size[1] * factor)


def _convert(
    image: Image.Image,
    full_size: tuple[int, int],
    extent: tuple[float, float],
    short_side: int,
    orientation: int,
) -> PreparedImage:
    size = _shrunk_size(full_size, short_side)
    shrunk = size != full_size
    # Averaging blocks first changes little, so long as the filter is left a factor of two.
    block = min(image.size) // min(size) // 2 if math.prod(image.size) > 4 * _STRIP_PIXELS else 1
    pixels = _to_rgb(image) if block < 2 else _reduced_rgb(image, block)
    if shrunk:
        pixels = _resize(pixels, size, extent if block < 2 else (extent[0] / block, extent[1] / block))
    if (turn := _UPRIGHTING.get(orientation)) is not None:
        pixels = pixels.transpose(turn)
    is_photograph = shrunk and short_side >= _SMALL_SIDE and image.format in ("JPEG", "MPO", "HEIF")
    return PreparedImage(_encode(pixels, is_photograph), *pixels.size, shrunk)


def _reduced_rgb(image: Image.Image, block: int) -> Image.Image:
    """Strip by strip, so that a huge image is never copied whole."""
    reduced = Image.new("RGB", (math.ceil(image.width / block), math.ceil(image.height / block)))
    rows = block * max(1, _STRIP_PIXELS // image.width // block)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        reduced.paste(_to_rgb(strip).reduce(block), (0, top // block))
    return reduced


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
    # Pillow lets other threads run while it encodes only if it writes to a file descriptor.
    with (
        os.fdopen(os.memfd_create("jpeg"), "w+b") if hasattr(os, "memfd_create") else io.BytesIO() as encoded
    ):
        pixels.save(encoded, "JPEG", quality=quality, subsampling=subsampling, comment=None, xmp=None)
        encoded.seek(0)
        return encoded.read()


def _is_portable(image: Image.Image, content: bytes, jpeg_only: bool) -> bool:
    """Whether DALI and TorchCodec, on a CPU or a GPU, all show these bytes as Pillow does."""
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
    transform = _colour_transform(image)
    if image.has_transparency_data:
        on_white = Image.new("RGBA", image.size, "white")
        on_white.alpha_composite(image.convert("RGBA"))
        image = on_white.convert("RGB")
    if transform is not None and transform.input_mode == image.mode:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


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
