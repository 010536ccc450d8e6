"""Time one rank's reader against an S3 server on loopback, with a delay added to each request.

python -m benchmarks.object_store [--count 60000] [--delay-ms 30] [--out results.json]

It needs `.ci/install-servers`. The server and the relay that adds the delay share the reader's cores.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.output import Measurement, publish, summarise
from benchmarks.reader import read_an_epoch
from winnow.data_pipelines.loading import reader
from winnow.data_pipelines.index import (
    INDEX_FILE,
    INDEX_SCHEMA,
    MANIFEST_FILE,
    Dataset,
    Manifest,
    Shard,
    image_digest,
)
from winnow.data_pipelines.packing.pack import SHARD_BYTES
from winnow.data_pipelines.storage import locate, read_file, write_file
from winnow.data_pipelines.tables import write_parquet
from tests.s3 import BUCKET, s3_server

IMAGE_BYTES = 25_000
STRIDE = 25_088 + 3 * 512  # in a tar: the padded image, its label, and a header for each
CLASSES = 14


def upload_dataset(url: str, count: int) -> Dataset:
    """Random bytes stand in for images, which the reader checks but does not decode."""
    folder, rng, per_shard = locate(url), np.random.default_rng(0), SHARD_BYTES // STRIDE
    shards: list[Shard] = []
    digests = []
    for first in range(0, count, per_shard):
        content = rng.bytes(min(per_shard, count - first) * STRIDE)
        digests += [image_digest(content[at : at + IMAGE_BYTES]) for at in range(0, len(content), STRIDE)]
        shards.append(Shard(name=f"train-{len(shards):06d}.tar", size=len(content)))
        write_file(folder / shards[-1].name, content)
    rows = np.arange(count)
    constants = {"split": "train", "truth": -1, "size": IMAGE_BYTES, "width": 256, "height": 256}
    columns = {name: [value] * count for name, value in constants.items()}
    index = columns | {
        "key": rows.astype(str),
        "label": rng.integers(CLASSES, size=count),
        "shard": rows // per_shard,
        "offset": rows % per_shard * STRIDE,
        "digest": digests,
    }
    write_parquet(folder / INDEX_FILE, pa.table(index, INDEX_SCHEMA))
    classes = [str(number) for number in range(CLASSES)]
    manifest = Manifest(
        classes=classes, shards=shards, samples={"train": count}, short_side=None, fingerprint=""
    )
    write_file(folder / MANIFEST_FILE, manifest.model_dump_json().encode())
    return Dataset(url)


def read_sequentially(dataset: Dataset) -> None:
    for shard in range(len(dataset.manifest.shards)):
        read_file(dataset.shard_path(shard))


def compare(arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    with s3_server(scratch) as server:
        dataset = upload_dataset(f"s3://{BUCKET}/benchmark", arguments.count)
        server.relay.delay = arguments.delay_ms / 1000
        if not arguments.small_set:
            reader._MAX_KEPT_BYTES = 0  # read as from a set of a million images

        def measure(read: Callable[[], None]) -> Measurement:
            requests, started, cpu_started = server.relay.requests, time.perf_counter(), time.process_time()
            read()
            seconds = time.perf_counter() - started
            return {
                "samples_per_second": arguments.count / seconds,
                "cpu_seconds": time.process_time() - cpu_started,  # the relay's too, but not the server's
                "requests": server.relay.requests - requests,
            }

        runs: dict[str, list[Measurement]] = {"sequential": [], "winnow": []}
        for _ in range(arguments.repeats):
            runs["sequential"].append(measure(lambda: read_sequentially(dataset)))
            runs["winnow"].append(measure(lambda: read_an_epoch(dataset, arguments.batch_size)))
    settings = {name: getattr(arguments, name) for name in ("count", "batch_size", "delay_ms", "small_set")}
    return settings | {"image_bytes": IMAGE_BYTES} | {name: summarise(found) for name, found in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60_000, help="images; under 50,000, add --small-set")
    parser.add_argument("--small-set", action="store_true", help="let the reader keep a set of up to 2 GiB")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        publish(compare(arguments, Path(scratch)), arguments.out)


if __name__ == "__main__":
    main()
