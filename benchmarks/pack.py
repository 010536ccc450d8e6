"""Time `winnow pack` against a Pillow and webdataset.ShardWriter script, and watch its memory.

python -m benchmarks.pack [--images FOLDER] [--out results.json]
"""

import argparse
import io
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.output import Measurement, publish, summarise
from benchmarks.photographs import find_photographs, generate_photographs, link_class_folders
from winnow.data_pipelines.cores import usable_cores

SHORT_SIDE = 256
MEMORY_GROWTH = 4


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


def measure(program: str, source: Path, workers: int) -> Measurement:
    out = source.with_name("out")
    start = ["-m", "winnow", "pack"] if program == "winnow" else ["-m", "benchmarks.pack", "--baseline"]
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


def compare(arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    folder = arguments.images or scratch / "generated"
    if not arguments.images:
        generate_photographs(folder)
    images = find_photographs(folder)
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
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    parser.add_argument("--baseline", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        run_baseline(arguments.baseline, arguments.out, arguments.workers)
        return
    with tempfile.TemporaryDirectory() as scratch:
        publish(compare(arguments, Path(scratch)), arguments.out)


if __name__ == "__main__":
    main()
