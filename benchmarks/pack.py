"""Time `winnow pack` against a Pillow and webdataset.ShardWriter script, and watch its memory.

python benchmarks/pack.py [--images FOLDER] [--out results.json]
"""

import argparse
import io
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageOps

SHORT_SIDE = 256
MEMORY_GROWTH = 4
DISTINCT_PHOTOGRAPHS = 24
# Web thumbnails, product shots and camera files, in rough proportion.
PHOTOGRAPH_SIZES = [(500, 375), (375, 500), (640, 480), (800, 800), (1024, 768), (2048, 1536)]

Measurement = dict[str, float]


def write_baseline_shards(job: tuple[str, list[tuple[int, Path, int]]]) -> None:
    import webdataset

    pattern, samples = job
    with webdataset.ShardWriter(pattern, maxcount=4096, verbose=0) as shards:
        for number, path, label in samples:
            try:
                image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
            except OSError:
                continue
            # As `pack` does, keep the bytes of a JPEG that is small enough.
            if min(image.size) <= SHORT_SIDE and path.suffix == ".jpg":
                content = path.read_bytes()
            else:
                scale = min(1, SHORT_SIDE / min(image.size))
                size = (round(image.width * scale), round(image.height * scale))
                encoded = io.BytesIO()
                image.resize(size, Image.Resampling.BILINEAR).save(encoded, "JPEG", quality=90)
                content = encoded.getvalue()
            shards.write({"__key__": f"{number:09d}", "jpg": content, "cls": label})


def run_baseline(source: Path, out: Path, workers: int) -> None:
    """What people write themselves, with the filter and quality that `pack` uses."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # webdataset would spend seconds importing it
    paths = sorted(source.glob("*/*"))
    random.Random(0).shuffle(paths)
    labels = {folder: number for number, folder in enumerate(sorted(source.iterdir()))}
    samples = [(number, path, labels[path.parent]) for number, path in enumerate(paths)]
    out.mkdir()
    jobs = [(f"{out}/{worker}-%06d.tar", samples[worker::workers]) for worker in range(workers)]
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        pool.map(write_baseline_shards, jobs)


def generate_photographs(folder: Path) -> None:
    """Noise at several scales, which compresses about as photographs do."""
    folder.mkdir()
    for number in range(DISTINCT_PHOTOGRAPHS):
        width, height = PHOTOGRAPH_SIZES[number % len(PHOTOGRAPH_SIZES)]
        noise = random.Random(number)
        image = Image.new("RGB", (width, height))
        for coarseness, share in ((64, 1.0), (12, 0.3), (2, 0.08)):
            size = (width // coarseness, height // coarseness)
            layer = Image.frombytes("RGB", size, noise.randbytes(3 * size[0] * size[1]))
            image = Image.blend(image, layer.resize(image.size, Image.Resampling.BILINEAR), share)
        image.save(folder / f"{number}.jpg", quality=90)


def link_class_folders(images: list[Path], folder: Path, count: int) -> Path:
    for number in range(count):
        image = images[number % len(images)]
        link = folder / f"class{number % 10}" / f"{number}{image.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image)
    return folder


def measure(program: str, source: Path, workers: int) -> Measurement:
    out = source.with_name("out")
    start = ["-m", "trainer", "pack"] if program == "winnow" else [__file__, "--baseline"]
    command = [sys.executable, *start, str(source), "--out", str(out), "--workers", str(workers)]
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=Path(__file__).parents[1])
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            raise SystemExit(f"{program} failed:\n{log.read()}")
    shutil.rmtree(out)
    # For the baseline, the peak is that of its largest process, not their sum.
    return {
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / 1024,
    }


def summarise(runs: list[Measurement]) -> dict[str, Measurement]:
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    return {
        name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for name, values in columns.items()
    }


def compare(arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    folder = arguments.images or scratch / "generated"
    if not arguments.images:
        generate_photographs(folder)
    images = sorted(path for path in folder.resolve().rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not images:
        raise SystemExit(f"{folder} holds no JPEG files.")
    count, larger_count = arguments.count, arguments.count * MEMORY_GROWTH
    source = link_class_folders(images, scratch / "source", count)
    runs: dict[str, list[Measurement]] = {"baseline": [], "winnow": []}
    for _ in range(arguments.repeats):
        for program, results in runs.items():
            results.append(measure(program, source, arguments.workers))
    baseline, winnow = summarise(runs["baseline"]), summarise(runs["winnow"])
    larger = measure(
        "winnow", link_class_folders(images, scratch / "larger", larger_count), arguments.workers
    )
    return {
        "images": str(arguments.images or "generated"),
        "count": count,
        "workers": arguments.workers,
        "baseline": baseline,
        "winnow": winnow,
        "speedup": baseline["seconds"]["median"] / winnow["seconds"]["median"],
        "cpu_speedup": baseline["cpu_seconds"]["median"] / winnow["cpu_seconds"]["median"],
        "winnow_peak_mb_by_count": {count: winnow["peak_mb"]["median"], larger_count: larger["peak_mb"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEG photographs (default: generated ones)")
    parser.add_argument(
        "--count", type=int, default=4000, help="images to pack; they repeat if there are fewer"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    parser.add_argument("--baseline", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        run_baseline(arguments.baseline, arguments.out, arguments.workers)
        return
    with tempfile.TemporaryDirectory() as scratch:
        results = json.dumps(compare(arguments, Path(scratch)), indent=2)
    print(results)
    if arguments.out:
        arguments.out.write_text(results + "\n")


if __name__ == "__main__":
    main()
