"""Count a step's collectives and their bytes on two real ranks, and estimate scaling from the counts.

python -m benchmarks.collectives [--model resnet50] [--step-ms 46] [--out results.json]

The estimate takes a ring all-reduce that overlaps nothing, at bandwidths and a step time that you assume.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.output import publish
from benchmarks.photographs import PACKED_SIZES, generate_photographs, link_class_folders
from winnow.data_pipelines.packing.pack import pack
from winnow.trainer.training.engine import Engine
from winnow.trainer.commands.train import train

IMAGES_A_RANK = 256
GPUS_A_NODE = 8


class CollectiveCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation.namespace == "c10d":
            name = operation.__name__.partition("_.")[0]
            self.calls[name] += 1
            self.bytes[name] += [part for part in tree_leaves(arguments) if isinstance(part, torch.Tensor)][
                -1
            ].nbytes
        return operation(*arguments, **(options or {}))


def estimate(counter: CollectiveCounter, gpus: int, arguments: argparse.Namespace) -> dict[str, float]:
    gigabytes_a_second = arguments.node_gbs if gpus <= GPUS_A_NODE else arguments.network_gbs
    moved = (gpus - 1) / gpus * (2 * counter.bytes["allreduce"] + gpus * counter.bytes["allgather"])
    milliseconds = moved / gigabytes_a_second / 1e6
    return {"added_ms": milliseconds, "efficiency": arguments.step_ms / (arguments.step_ms + milliseconds)}


def count_one_step(arguments: argparse.Namespace) -> None:
    counter, step = CollectiveCounter(), Engine.step

    def counted(*step_arguments: Any) -> Any:
        with counter:
            return step(*step_arguments)

    Engine.step = counted  # type: ignore[method-assign, assignment]
    # What is sent does not depend on the image size.
    settings = {"model.name": arguments.model, "model.pretrained": False, "data.image_size": 32, "epochs": 1}
    settings |= {"batch_size": 2 * IMAGES_A_RANK, "runtime.device_batch_size": IMAGES_A_RANK}
    if train(
        arguments.scratch / "packed", arguments.scratch / "run", method=arguments.method, settings=settings
    ):
        assumed = {name: getattr(arguments, name) for name in ("step_ms", "node_gbs", "network_gbs")}
        estimates = {f"{gpus} GPUs": estimate(counter, gpus, arguments) for gpus in (8, 64)}
        results = {
            "calls": counter.calls,
            "bytes_a_rank": counter.bytes,
            "assumed": assumed,
            "estimate": estimates,
        }
        publish(results, arguments.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--method", default="ce+snscl")
    parser.add_argument("--step-ms", type=float, default=46, help="one GPU's step of 256 images")
    parser.add_argument("--node-gbs", type=float, default=200, help="bus bandwidth inside a node, GB/s")
    parser.add_argument("--network-gbs", type=float, default=25, help="bus bandwidth between nodes, GB/s")
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scratch:
        count_one_step(arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        images = generate_photographs(Path(folder, "generated"), PACKED_SIZES)
        pack(link_class_folders(images, Path(folder, "source"), 2 * IMAGES_A_RANK), Path(folder, "packed"))
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        command = [
            sys.executable,
            *torchrun,
            "-m",
            "benchmarks.collectives",
            *sys.argv[1:],
            "--scratch",
            folder,
        ]
        subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


if __name__ == "__main__":
    main()
