"""A million samples, object storage and many GPUs, as far as one machine can show them."""

import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from benchmarks import generated, reading
from benchmarks.baselines import printed
from benchmarks.bench import TINY_MODEL, Bench, Settings, Unavailable
from benchmarks.processes import Process, run_python, run_winnow, set_flags
from benchmarks.tables import Table, median_and_range
from winnow import Dataset
from winnow.data_pipelines.storage import locate, read_file, write_file
from winnow.trainer.config import resolved
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runtime.stopping import Stopped

# Random weights skip the pretrained backbone's pass over every image. Small images keep a step short.
_LARGE_RECIPE = {
    "method": "ce+snscl",
    "model.name": "resnet50.tv_in1k",
    "model.pretrained": False,
    "data.image_size": 32,
}
_STORED_IMAGES = 1000
_REQUEST_DELAY = 0.03
_SHIPPED = "clothing1m_snscl.json"
_GPUS_A_NODE = 8
_ASSUMED_GIGABYTES_A_SECOND = {8: 200, 16: 25}  # by the number of GPUs: inside a node, and between nodes
_ASSUMED_IMAGES_A_SECOND = (2000, 6000)


def million(bench: Bench) -> Table:
    stored = bench.size(_STORED_IMAGES, 200)
    counts = bench.size([stored, 1_000_000], [2000])
    small = generated.packed(bench, stored)
    finished = bench.train(small, TINY_MODEL | {"method": "ce+snscl", "epochs": 2}).path
    settings = bench.training_settings(_LARGE_RECIPE | {"batch_size": 16, "checkpoint.every_steps": 1})
    figures: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for count in counts * bench.repeats:
        dataset = bench.made(generated.enlarged_dataset, small, count)
        with bench.scratch() as out:
            found = _stop_and_resume(dataset, out / "run", settings)
            generated.copy_enlarged_run(finished, dataset, out / "finished")
            for command in ("report", "export"):
                found[f"`winnow {command}`, s"] = run_winnow(command, out / "finished").seconds
        for name, value in found.items():
            figures[name][count].append(value)
    rows = [[name, *map(median_and_range, values.values())] for name, values in figures.items()]
    note = (
        f"`{settings['model.name']}` with `{settings['method']}`. The rows point at {stored:,} stored images."
    )
    return Table(["Measure", *(f"{count:,} samples" for count in counts)], rows, note)


def _stop_and_resume(dataset: Path, run: Path, settings: Settings) -> dict[str, float]:
    command = ("-m", "winnow", "train", "--data", dataset, "--out", run, *set_flags(settings))
    checkpoints = run / "checkpoints"
    with Process(*command) as process:
        first = _seconds_to_new_checkpoint(process, checkpoints)
        second = _seconds_to_new_checkpoint(process, checkpoints)
        process.terminate()
        stopped = process.wait(Stopped.exit_code)
    size = max(file.stat().st_size for file in checkpoints.iterdir())
    with Process(*command) as process:
        resumed = _seconds_to_new_checkpoint(process, checkpoints)
    return {
        "From the command to its first step and checkpoint, s": first,
        "The same when resuming, s": resumed,
        "One more step and checkpoint, s": second - first,
        "A checkpoint's size, MB": size / 1e6,
        "Peak memory, MB": stopped.peak_megabytes,
    }


def _seconds_to_new_checkpoint(process: Process, checkpoints: Path) -> float:
    known = set(checkpoints.glob("epoch-*.json"))  # a manifest is written last
    while set(checkpoints.glob("epoch-*.json")) <= known:
        if process.has_ended:
            raise SystemExit(f"{process.wait().output}\nThe run ended before its next checkpoint.")
        time.sleep(0.01)
    return process.seconds


def object_store(bench: Bench) -> Table:
    from tests.s3 import BUCKET, s3_server

    def read_whole_shards(dataset: Dataset) -> None:
        for shard in range(len(dataset.manifest.shards)):
            read_file(dataset.shard_path(shard))

    try:
        with bench.scratch() as folder, s3_server(folder) as server:
            remote = locate(f"s3://{BUCKET}/benchmark")
            for file in generated.packed(bench, bench.size(reading.IMAGES, 200)).iterdir():
                write_file(remote / file.name, file.read_bytes())
            dataset = Dataset(remote)
            server.relay.delay = _REQUEST_DELAY
            # The reader would keep so small a set in memory, which it cannot do with a large one.
            with mock.patch("winnow.data_pipelines.loading.reader._MAX_KEPT_BYTES", 0):
                speeds = reading.images_a_second(dataset, reading.read_shuffled, read_whole_shards)
            note = (
                f"{reading.describe_images(dataset)}; {1000 * _REQUEST_DELAY:.0f} ms added to each request."
            )
    except pytest.skip.Exception as missing:
        raise Unavailable(missing.msg) from None
    names = ("A shuffled epoch, by Winnow's reader", "Whole shards, one after another")
    rows = [[name, median_and_range(found, ",.0f")] for name, found in zip(names, speeds, strict=True)]
    return Table(["Reading", "Images/s"], rows, note)


def step(bench: Bench) -> Table:
    counts, setting = _step_counts(bench)
    first, *_, last = counts["steps"]
    rows: list[list[object]] = [
        ["Operations outside compiled code", sum(last["operations"].values())],
        ["Compiled graphs, not counting the backward pass", first["graphs"]],
        ["Graph breaks", counts["graph_breaks"]],
        ["Graphs compiled after the first step", sum(later["graphs"] for later in counts["steps"][1:])],
        ["Obstacles to CUDA graphs", len(counts["unfit"])],
        ["All-reduces", last["operations"]["allreduce_"]],
        ["All-reduced, MB", f"{last['bytes']['allreduce'] / 1e6:.1f}"],
        ["All-gathered, kB a rank", f"{last['bytes']['allgather'] / 1e3:.0f}"],
    ]
    return Table(["A step", "Count"], rows, f"{setting}, on two ranks, from warm-up to the epochs after it.")


def collectives(bench: Bench) -> Table:
    counts, setting = _step_counts(bench)
    sent, batch_size = counts["steps"][-1]["bytes"], _shipped_batch_size()
    rows = []
    for gpus, bandwidth in _ASSUMED_GIGABYTES_A_SECOND.items():
        # By a rank, in a ring. What is gathered depends on the whole batch, however it is shared.
        moved = (gpus - 1) / gpus * (2 * sent["allreduce"] + _GPUS_A_NODE * sent["allgather"])
        added, images = moved / (bandwidth * 1e9), batch_size // gpus
        efficiencies = [f"{images / (images + speed * added):.0%}" for speed in _ASSUMED_IMAGES_A_SECOND]
        rows.append([gpus, images, f"{bandwidth} GB/s", f"{1000 * added:.1f} ms", *efficiencies])
    header = ["GPUs", "Images a GPU", "Assumed bandwidth", "Estimated time added to a step"]
    header += [f"Estimated efficiency if a GPU does {speed:,} images/s" for speed in _ASSUMED_IMAGES_A_SECOND]
    return Table(header, rows, f"`{_SHIPPED}` has a batch of {batch_size:,}. Bytes are for {setting}.")


def _shipped_batch_size() -> int:
    return resolved(load_recipe(_SHIPPED).batch_size)


def _step_counts(bench: Bench) -> tuple[dict[str, Any], str]:
    """Two ranks of a node that runs the shipped recipe, for three epochs of one step."""
    images = _shipped_batch_size() // _GPUS_A_NODE
    run = {"batch_size": 2 * images, "runtime.device_batch_size": images, "runtime.precision": "bf16"}
    # A head that learns faster, as on pretrained weights, is one more group for the optimizer.
    settings = bench.training_settings(_LARGE_RECIPE | run | {"optimizer.head_lr_factor": 2})
    settings |= {"epochs": 3, "warmup_epochs": 1}
    counts = bench.measured(_count_steps, generated.packed(bench, 2 * images), settings)
    return counts, f"`{settings['model.name']}` with `{settings['method']}` and {images} images a rank"


def _count_steps(dataset: Path, settings: Settings) -> dict[str, Any]:
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    on_cpus = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as out:
        rank = ("-m", "benchmarks.step_counts", "--data", dataset, "--out", out, *set_flags(settings))
        return json.loads(printed(run_python(*torchrun, *rank, environment=on_cpus), "step counts"))


TABLES = {"million": million, "object-store": object_store, "step": step, "collectives": collectives}
