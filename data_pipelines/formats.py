"""Which files are images, as far as their names and first bytes tell."""

from functools import cache

from PIL import Image, PngImagePlugin

# Also those of images that cannot be read, such as a camera's raw files, so that losing them is noticed.
_SUFFIXES = frozenset(
    "avif bmp gif heic heif hif jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tga tif tiff webp "  # noqa: SIM905
    "arw cr2 cr3 dcm dicom dng exr jxl nef orf raf rw2".split()
)
HEAD_BYTES = 32
MAX_FILE_BYTES = 1_000_000_000
FILE_TOO_LARGE = f"larger than the limit of {MAX_FILE_BYTES:,} bytes"
_MAX_PNG_METADATA = 32 * 1024 * 1024


def has_image_suffix(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and suffix.lower() in _SUFFIXES


@cache
def readable_formats() -> list[str]:
    """Pillow's names for them. Both changes to Pillow hold for the whole process: it has no other way."""
    import pillow_heif

    Image.init()
    pillow_heif.register_heif_opener(thumbnails=False)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PNG_METADATA)
    # Pillow shows EPS by running it in Ghostscript, which scraped files must not reach. MPEG it only names.
    return sorted(set(Image.ID) - {"EPS", "MPEG"}, key=lambda name: (name != "JPEG", Image.ID.index(name)))


def begins_like_image(name: str, head: bytes) -> bool:
    """For members of archives, where Pillow's own look would read back and forth."""
    tests = (Image.OPEN[kind][1] for kind in readable_formats())
    return name.lower().endswith(".tga") or any(
        test(head.ljust(HEAD_BYTES)) is True for test in tests if test
    )


def looks_like_image(file: str) -> bool:
    """Whether a file begins as an image does."""
    try:
        with Image.open(file, formats=readable_formats()):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
