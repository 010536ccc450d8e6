"""The reader alone against the webdataset library's: encoded bytes from the page cache, on one core.

python -m benchmarks.reader [--count 50000] [--out results.json]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import webdataset

from benchmarks.output import Measurement, publish, summarise
from benchmarks.photographs import PACKED_SIZES, generate_photographs, link_class_folders
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading.loader import encoded_steps
from winnow.data_pipelines.loading.order import block_size, shuffled_plan
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.randomness import keyed_rng
from winnow.data_pipelines.loading.reader import ShardReader


def read_an_epoch(dataset: Dataset, batch_size: int = 256) -> None:
    samples = dataset.samples("train")
    plan = shuffled_plan(len(samples), batch_size, block_size(samples), keyed_rng(0))
    for _, images in encoded_steps(ShardReader(dataset), samples, plan):
        if any(image is None for image in images):
            raise SystemExit("The reader returned damaged bytes.")


def read_with_webdataset(dataset: Dataset) -> None:
    shards = [str(dataset.shard_path(shard)) for shard in range(len(dataset.manifest.shards))]
    for _ in webdataset.WebDataset(shards, shardshuffle=100).shuffle(1000):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    readers: dict[str, Callable[[Dataset], None]] = {
        "webdataset": read_with_webdataset,
        "winnow": read_an_epoch,
    }
    runs: dict[str, list[Measurement]] = {name: [] for name in readers}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        images = generate_photographs(scratch / "generated", PACKED_SIZES)
        dataset = pack(link_class_folders(images, scratch / "source", arguments.count), scratch / "packed")
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for _ in range(arguments.repeats):
            for name, read in readers.items():
                started = time.perf_counter()
                read(dataset)
                runs[name].append({"samples_per_second": arguments.count / (time.perf_counter() - started)})
        sizes = {"count": arguments.count, "mean_image_bytes": dataset.samples().size.mean()}
    publish(sizes | {name: summarise(found) for name, found in runs.items()}, arguments.out)


if __name__ == "__main__":
    main()
