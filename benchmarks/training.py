"""Whole epochs of `winnow train` beside stock PyTorch and timm's loader, on generated JPEGs.

python -m benchmarks.training [--model resnet50] [--methods ce ce+snscl auto] [--out results.json]

The programs alternate. Each one's first epoch, which warms caches and compiles, is left out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.methods import EVERY_METHOD
from benchmarks.output import Measurement, publish, summarise
from benchmarks.photographs import PACKED_SIZES, generate_photographs, link_class_folders
from winnow.data_pipelines.cores import usable_cores
from winnow.data_pipelines.packing.pack import pack
from winnow.trainer.runs.folder import RunFolder

BASELINES = ("torchvision", "timm")
_TRUSTED_IMAGES = 50  # only the meta-learners read them


def time_baseline(loader: str, source: Path, arguments: argparse.Namespace) -> list[Measurement]:
    shared = ("model", "image_size", "batch_size", "epochs")
    flags = [f"--{name.replace('_', '-')}={getattr(arguments, name)}" for name in shared]
    command = [sys.executable, "-m", "benchmarks.stock", str(source), "--loader", loader, *flags]
    seconds = json.loads(subprocess.check_output(command))
    return [{"images_per_second": arguments.images / epoch} for epoch in seconds[1:]]


def time_winnow(
    method: str, dataset: Path, run: RunFolder, arguments: argparse.Namespace
) -> list[Measurement]:
    settings = {
        "model.name": arguments.model,
        "model.pretrained": "false",
        "data.image_size": arguments.image_size,
        "batch_size": arguments.batch_size,
        "epochs": arguments.epochs,
        "warmup_epochs": 0,
        "optimizer.lr": 0.001,
        "runtime.compile": arguments.compile,
    }
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    command = ["train", "--data", str(dataset), "--out", str(run.path), "--method", method, *flags]
    subprocess.run([sys.executable, "-m", "winnow", *command], check=True, stdout=sys.stderr)
    return [
        {"images_per_second": epoch.images_per_second, "data_wait_share": epoch.data_wait_share}
        for epoch in run.read_metrics()[1:]
    ]


def compare(arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    images = generate_photographs(scratch / "generated", PACKED_SIZES)
    source = link_class_folders(images, scratch / "source", arguments.images)
    pack(source, scratch / "packed", trusted=link_class_folders(images, scratch / "trusted", _TRUSTED_IMAGES))
    epochs: dict[str, list[Measurement]] = {name: [] for name in (*arguments.baselines, *arguments.methods)}
    for repeat in range(arguments.repeats):
        for name, found in epochs.items():
            run = RunFolder(scratch / f"{name}-{repeat}")
            if name in BASELINES:
                found += time_baseline(name, source, arguments)
            else:
                found += time_winnow(name, scratch / "packed", run, arguments)
    results = {name: summarise(found) for name, found in epochs.items()}
    speed = {name: result["images_per_second"]["median"] for name, result in results.items()}
    fastest_baseline = max((speed[name] for name in arguments.baselines), default=torch.nan)
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "cores": usable_cores(),
        "decoder": run.read_summary().decoder,
        "settings": {name: value for name, value in vars(arguments).items() if name != "out"},
        "results": results,
        "epoch_time_over_first_method": {
            name: speed[arguments.methods[0]] / speed[name] for name in arguments.methods
        },
        "speed_over_fastest_baseline": {name: speed[name] / fastest_baseline for name in arguments.methods},
    }


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--methods", nargs="+", default=["ce", "ce+snscl"])
    parser.add_argument("--every-method", dest="methods", action="store_const", const=EVERY_METHOD)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=256 if on_gpu else 32)
    parser.add_argument("--images", type=int, default=25_600 if on_gpu else 128, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1 if on_gpu else 2)
    parser.add_argument("--compile", default="off", help="Winnow's runtime.compile")
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        publish(compare(arguments, Path(scratch)), arguments.out)


if __name__ == "__main__":
    main()
