"""Checkpoints, resuming, the results, `report` and `export`, for ResNet-50 on a small set and a large one.

python -m benchmarks.run_folder [--out results.json]

The baselines are `torch.save` and `torch.load` of the same tensors, and a fresh start of the same run.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.large_inputs import add_news, packed_set
from benchmarks.output import Measurement, publish, summarise
from benchmarks.timing import first_step_seconds, seconds, winnow_seconds
from winnow.trainer.training.results import Findings, mapped_rows
from winnow.trainer.training.job import Job, run_job
from winnow.trainer.training.loop import Trainer
from winnow.trainer.methods import build_method
from winnow.trainer.models.network import save_delivered_model
from winnow.trainer.recipes.loading import load_recipe

SIZES = (1000, 1_000_000)
# Small images, so that the first step is not most of the time to it.
SETTINGS = {"method": "ce+snscl", "model.name": "resnet50.tv_in1k", "data.image_size": 64, "batch_size": 16}


def time_checkpoints(trainer: Trainer, file: Path) -> Measurement:
    def save_with_torch() -> None:
        with file.open("wb") as stream:
            torch.save(trainer.engine.state() | trainer.table.state_dict(), stream)
            os.fsync(stream.fileno())  # as a checkpoint must

    trainer.progress.step = trainer.progress.total_steps = 1
    return {
        "checkpoint": seconds(trainer.checkpoint),
        "torch_save": seconds(save_with_torch),
        "load_checkpoint": seconds(trainer.checkpoints.load),
        "torch_load": seconds(lambda: torch.load(file)),
    }


def measure(dataset: Path, scratch: Path) -> Measurement:
    run, settings = scratch / "run", SETTINGS | {"data.path": str(dataset)}
    times: Measurement = {}

    def stand_in_for_training(job: Job) -> Findings:
        table, method = job.setup.table, build_method(job.setup)
        trainer = Trainer(method, job.run, job.started)
        add_news(table)
        table.settle(job.setup.ranks)
        times.update(time_checkpoints(trainer, scratch / "saved.pt"))
        save_delivered_model(job.run, method.delivered)
        ids = torch.tensor(job.data.train.id[mapped_rows(len(table))])
        features = {"sample_id": ids, "features": torch.randn(len(ids), method.network.feature_size).half()}
        times["results"] = -time.perf_counter()
        return Findings("ce+snscl", table, features, job.started, 1.0, job.setup.passes.loader.decoder.name)

    run_job(load_recipe(settings=settings | {"out": str(run)}), stand_in_for_training)
    times["results"] += time.perf_counter()
    times |= {command: winnow_seconds(command, run) for command in ("report", "export")}
    (run / "summary.json").unlink()
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    return times | {
        "first_step_resumed": first_step_seconds("--out", run, *flags),
        "first_step_fresh": first_step_seconds("--out", scratch / "fresh", *flags),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    results = {}
    for samples in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            dataset = packed_set(Path(scratch), samples)
            runs = [measure(dataset, Path(scratch, str(repeat))) for repeat in range(arguments.repeats)]
        results[f"seconds at {samples} samples"] = summarise(runs)
    publish(results, arguments.out)


if __name__ == "__main__":
    main()
