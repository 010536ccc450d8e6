"""`winnow predict`, evaluation and `winnow audit`, beside stock scripts, on a few photographs and on many.

python -m benchmarks.inference FOLDER [--out results.json]

FOLDER holds photographs. Commands are timed whole, so an audit includes packing and its report.
"""

import argparse
import tempfile
import threading
from pathlib import Path

import torch

from benchmarks.output import Measurement, publish, summarise
from benchmarks.photographs import find_photographs, link_class_folders
from benchmarks.timing import python_seconds, seconds, winnow_seconds
from winnow import train
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.training.data import load_data
from winnow.trainer.runtime.device import use_bf16
from winnow.trainer.training.job import build_setup
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.telemetry.status import LiveStatus

MODEL, IMAGE_SIZE = "resnet18.tv_in1k", 128
SETTINGS = {"model.name": MODEL, "data.image_size": IMAGE_SIZE}
RANKS = Ranks.current()


def evaluation_seconds(audit: RunFolder) -> float:
    """Of the images that the audit packed. It has no command of its own."""
    recipe = load_recipe(audit.config)
    data = load_data(recipe, audit)
    setup = build_setup(recipe, data, RANKS, threading.Event(), LiveStatus())
    network = setup.new_network().to(RANKS.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return seconds(lambda: setup.passes.accuracy(network, data.train))


def measure(source: Path, trained: Path, out: Path) -> Measurement:
    out.mkdir()
    stock = ["-m", "benchmarks.stock_inference", source, out / "stock.csv", "--model", MODEL]
    stock += ["--image-size", IMAGE_SIZE, *(["--bf16"] if use_bf16(RuntimeSettings(), RANKS.device) else [])]
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    return {
        "stock_predict": python_seconds(*stock),
        "predict": winnow_seconds("predict", trained, source, "--out", out / "predictions.csv"),
        "stock_audit": python_seconds(*stock, "--audit"),
        "audit": winnow_seconds("audit", "--data", source, "--out", out / "audit", *flags),
        "evaluation": evaluation_seconds(RunFolder(out / "audit")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 4000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    images, results = find_photographs(arguments.images), {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        few = link_class_folders(images, scratch / "few", 20)
        train(few, scratch / "trained", method="ce", settings=SETTINGS | {"epochs": 1})
        for count in arguments.counts:
            source = link_class_folders(images, scratch / f"source-{count}", count)
            outs = [scratch / f"out-{count}-{repeat}" for repeat in range(arguments.repeats)]
            results[f"seconds for {count} images"] = summarise(
                [measure(source, scratch / "trained", out) for out in outs]
            )
    publish(results, arguments.out)


if __name__ == "__main__":
    main()
