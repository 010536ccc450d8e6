"""The reader alone: an epoch of encoded images, with no decoding."""

import time
from collections.abc import Callable

from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading.loader import encoded_steps
from winnow.data_pipelines.loading.order import block_size, shuffled_plan
from winnow.data_pipelines.loading.reader import ShardReader
from winnow.data_pipelines.randomness import keyed_rng

IMAGES = 50_000  # a smaller set is shuffled image by image, and a large one is not
PASSES = 3
_BATCH_SIZE = 256


def read_shuffled(dataset: Dataset) -> None:
    samples = dataset.samples("train")
    plan = shuffled_plan(len(samples), _BATCH_SIZE, block_size(samples), keyed_rng(0))
    for _, images in encoded_steps(ShardReader(dataset), samples, plan):
        if any(image is None for image in images):
            raise SystemExit("The reader returned damaged bytes.")


def images_a_second(dataset: Dataset, *readers: Callable[[Dataset], None]) -> list[list[float]]:
    """For each reader, its speed in each pass. The readers take turns."""
    speeds: list[list[float]] = [[] for _ in readers]
    for _ in range(PASSES):
        for read, found in zip(readers, speeds, strict=True):
            started = time.perf_counter()
            read(dataset)
            found.append(dataset.manifest.samples["train"] / (time.perf_counter() - started))
    return speeds


def describe_images(dataset: Dataset) -> str:
    sizes = dataset.samples("train").size
    return f"{len(sizes):,} generated JPEGs of {sizes.mean() / 1000:.0f} kB"
