"""Data and settings that train in a second."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from winnow.data_pipelines.loading.views import Framing
from winnow.trainer.runtime.ranks import Ranks

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
CPU = torch.device("cpu")
ONE_RANK = Ranks(0, 1, 0, 1, CPU)
COLOURS = {"blue": (40, 60, 220), "green": (40, 200, 60), "red": (220, 40, 40), "yellow": (230, 220, 50)}

TINY = {
    "model.name": "test_resnet",
    "model.pretrained": False,
    "data.image_size": 32,
    "data.workers": 1,
    "epochs": 3,
    "warmup_epochs": 1,
    "batch_size": 16,
    "noise.kind": "symmetric",
    "noise.rate": 0.3,
    "metrics.port": None,
}
# No BatchNorm and no bf16, so that results agree however a batch is split.
SPLIT_INVARIANT = {
    "model.name": "test_vit",
    "runtime.precision": "fp32",
    "optimizer.name": "sgd",
    "optimizer.lr": 0.01,
}


def write_shapes(folder, train=100, test=22):
    rng = np.random.default_rng(0)
    names = list(COLOURS)
    for split, count in (("train", train), ("test", test)):
        for number in range(count):
            name = names[number % len(names)]
            pixels = rng.normal(COLOURS[name], 30, (*rng.integers(36, 48, 2), 3)).clip(0, 255)
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{number}.jpg")
    return folder


def with_weights(name, folder):
    """Settings under which a model has weights to start from, so that there is a probe. They are random."""
    file = Path(folder, f"{name}.safetensors")
    if not file.exists():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            partial = file.with_suffix(f".{os.getpid()}")
            safetensors.torch.save_file(timm.create_model(name).state_dict(), partial)
        partial.rename(file)  # other ranks may be reading it
    return {"model.name": name, "model.weights": str(file)}


def flags(settings):
    def text(value):
        return "null" if value is None else str(value)

    return [part for key, value in settings.items() for part in ("--set", f"{key}={text(value)}")]


def launcher(ranks):
    return [sys.executable, *([ROOT / "tests" / "loopback.py", str(ranks)] if ranks > 1 else [])]


def train_command(data, out, method="ce+snscl", settings=None, ranks=1):
    arguments = ["--data", data, "--out", out, "--method", method, *flags(TINY | (settings or {}))]
    return [str(part) for part in (*launcher(ranks), ROOT / "launch" / "train.py", *arguments)]


def run(command, **options):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, **options)


def weights(run_folder):
    return safetensors.torch.load_file(Path(run_folder) / "model.safetensors")


def newest_checkpoint(run_folder):
    return safetensors.torch.load_file(max(Path(run_folder).glob("checkpoints/*.safetensors")))


def smooth_photographs():
    """Encoded images of several sizes, and two random crop boxes for each."""
    rng = np.random.default_rng(0)
    sizes = np.array([(120, 90), (90, 200), (64, 64), (333, 257)])
    images = []
    for size in sizes.tolist():
        encoded = io.BytesIO()
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size).save(
            encoded, "JPEG", quality=95
        )
        images.append(memoryview(encoded.getvalue()))
    return images, Framing(0, 0.8, 0.2, True).boxes(*sizes.T, rng.random((2, len(sizes), 4)))


def crops_by_pillow(images, boxes, size, bicubic=False):
    resampling = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR

    def crop(image, top, left, side, flipped):
        square = Image.open(io.BytesIO(image)).crop((left, top, left + side, top + side))
        return np.asarray(square.resize((size, size), resampling))[:, :: -1 if flipped else 1]

    return torch.tensor(
        np.array([[crop(i, *box) for i, box in zip(images, view, strict=True)] for view in boxes.tolist()])
    )
