"""Generated JPEGs, so that speed can be measured on any machine."""

import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

DISTINCT_PHOTOGRAPHS = 24
# Web thumbnails, product shots and camera files, in rough proportion.
PHOTOGRAPH_SIZES = [(500, 375), (375, 500), (640, 480), (800, 800), (1024, 768), (2048, 1536)]
PACKED_SIZES = [(341, 256), (256, 341), (256, 256), (384, 256)]  # as `pack` stores them


def generate_photographs(folder: Path, sizes: Sequence[tuple[int, int]] = PHOTOGRAPH_SIZES) -> list[Path]:
    """Noise at several scales, which compresses about as photographs do."""
    folder.mkdir()
    for number in range(DISTINCT_PHOTOGRAPHS):
        width, height = sizes[number % len(sizes)]
        noise = random.Random(number)
        image = Image.new("RGB", (width, height))
        for coarseness, share in ((64, 1.0), (12, 0.3), (2, 0.08)):
            size = (width // coarseness, height // coarseness)
            layer = Image.frombytes("RGB", size, noise.randbytes(3 * size[0] * size[1]))
            image = Image.blend(image, layer.resize(image.size, Image.Resampling.BILINEAR), share)
        image.save(folder / f"{number}.jpg", quality=90)
    return sorted(folder.iterdir())


def find_photographs(folder: Path) -> list[Path]:
    images = sorted(path for path in folder.resolve().rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not images:
        raise SystemExit(f"{folder} holds no JPEG files.")
    return images


def link_class_folders(images: list[Path], folder: Path, count: int) -> Path:
    for number in range(count):
        image = images[number % len(images)]
        link = folder / f"class{number % 10}" / f"{number}{image.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image)
    return folder
