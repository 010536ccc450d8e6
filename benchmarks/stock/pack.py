"""Class folders to shuffled WebDataset shards with Pillow, at the size, filter and quality of `pack`."""

import argparse
import io
import multiprocessing
import os
import random
import sys
from pathlib import Path

from PIL import Image, ImageOps

SHORT_SIDE = 256


def encode(path: Path) -> bytes:
    opened = Image.open(path)
    is_small = min(opened.size) <= SHORT_SIDE
    opened.draft("RGB", (SHORT_SIDE, SHORT_SIDE))  # decodes a large JPEG at a fraction of its size
    image = ImageOps.exif_transpose(opened).convert("RGB")
    if is_small and opened.format == "JPEG":
        return path.read_bytes()
    scale = min(1, SHORT_SIDE / min(image.size))
    size, encoded = (round(image.width * scale), round(image.height * scale)), io.BytesIO()
    image.resize(size, Image.Resampling.BILINEAR).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def write_shards(pattern: str, samples: list[tuple[int, Path, int]]) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # webdataset would spend seconds importing it
    import webdataset

    with webdataset.ShardWriter(pattern, maxcount=4096, verbose=0) as shards:
        for number, path, label in samples:
            shards.write({"__key__": f"{number:09d}", "jpg": encode(path), "cls": label})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    paths = sorted(arguments.folder.glob("*/*"))
    random.Random(0).shuffle(paths)
    labels = {folder: number for number, folder in enumerate(sorted(arguments.folder.iterdir()))}
    samples = [(number, path, labels[path.parent]) for number, path in enumerate(paths)]
    arguments.out.mkdir()
    workers = len(os.sched_getaffinity(0))
    jobs = [(f"{arguments.out}/{worker}-%06d.tar", samples[worker::workers]) for worker in range(workers)]
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        pool.starmap(write_shards, jobs)


if __name__ == "__main__":
    main()
