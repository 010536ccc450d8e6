"""Wrote version-1.tar.xz. It runs only on commit 4c0c4f6, from the root of that checkout:

PYTHONPATH=. python write_version_1.py /tmp/version-1
"""

import contextlib
import json
import shutil
import sys
import tarfile
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import torch
from trainer.audit.report.label_table import LabelTable
from trainer.engine import Engine
from trainer.run_folder import RunFolder
from xxhash import xxh3_64_hexdigest

from tests.method_runs import CASES, train_case
from tests.tiny import newest_checkpoint, write_shapes
from trainer import api

SMALL = {
    "model.name": "one_layer_cnn",
    "model.weights": "finished/model.safetensors",
    "data.image_size": 16,
    "data.decoder": "torchvision",
    "noise.kind": "symmetric",
    "noise.rate": 0.25,
    "runtime.precision": "fp32",
    "metrics.port": None,
}
# Six steps of auto, and two of the recipe, make an epoch.
STOPPED = {"auto": ({}, 15), "recipe": ({"config": "fine_grained_snscl.json"}, 9)}


class Killed(Exception):
    pass


def train_until(steps, out, **options):
    step, calls = Engine.step, []

    def counted(*arguments):
        if len(calls) == steps:
            raise Killed
        calls.append(1)
        return step(*arguments)

    with patch.object(Engine, "step", counted):
        try:
            api.train("packed", out, settings=SMALL | {"checkpoint.every_steps": steps}, **options)
        except Killed:
            for older in sorted(Path(out, "checkpoints").iterdir())[:-2]:
                older.unlink()


def write_decisions():
    rows = [row for row in pq.read_table("finished/labels.parquet").to_pylist() if row["verdict"] != "clean"]
    decisions = [{"key": row["key"], "decision": ("reject", "accept")[n % 2]} for n, row in enumerate(rows)]
    review = {"format_version": 1, "run": LabelTable(RunFolder("finished")).fingerprint}
    Path("decisions.json").write_text(json.dumps(review | {"decisions": decisions}))


def write_tensor_names():
    """Every method's checkpoint, without its values."""
    api.pack("photos", "scratch/packed", trusted=write_shapes(Path("scratch/trusted"), 12, 0) / "train")
    paper = {"snscl.momentum_backbone": True, "optimizer.name": "adam"}
    names = {}
    for case, settings in [*((case, {}) for case in (*CASES, "auto")), ("gce+snscl", paper)]:
        out = Path("scratch", xxh3_64_hexdigest(repr((case, settings)).encode()))
        train_case("scratch/packed", out, case, settings | {"epochs": 1})
        names[json.dumps([case, settings])] = sorted(newest_checkpoint(out))
    Path("tensor_names.json").write_text(json.dumps(names))
    shutil.rmtree("scratch")


def write_everything():
    api.pack(write_shapes(Path("photos"), train=96, test=8), "packed")
    untrained = {"model.weights": None, "model.pretrained": False, "epochs": 8, "optimizer.lr": 0.05}
    api.train("packed", "finished", method="ce+snscl", settings=SMALL | untrained)
    api.predict("finished", "photos/test", "predictions.csv")
    api.audit("packed", "audit", settings=SMALL)
    write_decisions()
    api.export("finished", labels="exported.csv", decisions="decisions.json")
    for name, (options, steps) in STOPPED.items():
        train_until(steps, f"stopped-{name}", **options)
        api.train("packed", "unbroken", settings=SMALL, **options)
        shutil.move("unbroken/model.safetensors", f"unbroken-{name}.safetensors")
        shutil.rmtree("unbroken")
    write_tensor_names()


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.set_num_threads(1)
    with contextlib.chdir(folder):
        write_everything()
    with tarfile.open(f"{folder}.tar.xz", "w:xz") as archive:
        archive.add(folder, ".", filter=without_owner)
