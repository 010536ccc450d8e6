"""`make demo`: plain training, SNSCL and the default, on scikit-learn's digits with 40% wrong labels."""

import logging
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from winnow import WinnowError, pack, train
from winnow.trainer.cli.process import tune_process
from winnow.trainer.config import resolved

NOISE = {"noise.kind": "symmetric", "noise.rate": 0.4}
FROM_SCRATCH = {
    "model.name": "resnet10t",
    "model.pretrained": False,
    "data.image_size": 32,
    "data.flip": False,
    "data.crop_share": 0.95,
    "data.zoom": 0.05,
    "epochs": 20,
    "warmup_epochs": 3,
    "batch_size": 64,
    "optimizer.lr": 0.02,
}


def write_digits(folder: Path) -> Path:
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if number % 4 else "test") / str(label) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).resize((32, 32)).save(path)
    return folder


def main(folder: Path) -> None:
    dataset = pack(write_digits(folder / "digits"), folder / "packed").folder
    runs = {
        method: resolved(train(dataset, folder / method, method=method, settings=NOISE | FROM_SCRATCH))
        for method in ("ce", "ce+snscl")
    }
    try:
        runs["auto"] = resolved(train(dataset, folder / "auto", settings=NOISE))
    except WinnowError as error:
        print(f"\nThe default method, which downloads pretrained weights, is left out. {error}")
    print()
    for method, summary in runs.items():
        print(f"Test accuracy with {method + ':':9} {summary.test_accuracy:.1%}")
    found = resolved(summary.detection)
    print(
        f"Wrong labels found: {found.found} of {found.wrong}, with {found.flagged - found.found} false alarms"
    )
    print(f"Report: {folder / method / 'report.html'}")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("winnow").setLevel(logging.INFO)
    tune_process()
    main(Path("runs/demo"))
