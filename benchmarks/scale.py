"""Per-sample work and memory at millions of samples, and the time to the first step.

python -m benchmarks.scale [--out results.json]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.large_inputs import add_news, packed_set
from benchmarks.output import Measurement, publish, summarise
from benchmarks.timing import first_step_seconds, seconds, winnow_seconds
from winnow.data_pipelines.loading.order import BLOCK, shuffled_plan
from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.runtime.device import keep_freed_memory
from winnow.trainer.methods.auto import PosteriorCorrection
from winnow.trainer.methods.snscl.correction import MixtureCorrection
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.samples.table import SampleTable

SIZES = [(1_000_000, 14), (1_000_000, 5000), (10_000_000, 14)]


def end_of_epoch(samples: int, classes: int, repeats: int) -> dict[str, Measurement]:
    ranks, table = Ranks.current(), SampleTable(torch.randint(classes, (samples,)), classes)
    setup: Any = SimpleNamespace(recipe=load_recipe(), table=table, class_count=classes, ranks=ranks)
    snscl, auto = MixtureCorrection(setup), PosteriorCorrection(setup)
    state = sum(buffer.nbytes for part in (table, snscl) for buffer in part.buffers())
    runs = []
    for _ in range(repeats):
        add_news(table)
        settling = seconds(partial(table.settle, ranks))
        runs.append(
            {
                "snscl_seconds": settling + seconds(snscl.update),
                "auto_seconds": settling + seconds(auto.update),
                "order_seconds": seconds(partial(shuffled_plan, samples, 512, BLOCK, keyed_rng(0))),
                "state_bytes_a_sample": state / samples,
            }
        )
    return summarise(runs)


def start_up(scratch: Path, repeats: int) -> dict[str, Measurement]:
    flags = ["--data", packed_set(scratch, 1_000_000), "--method", "ce+snscl", "--out"]
    return summarise(
        [
            {
                "help_seconds": winnow_seconds("--help"),
                "first_step_seconds": first_step_seconds(*flags, scratch / f"run{repeat}"),
            }
            for repeat in range(repeats)
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    keep_freed_memory(torch.device("cpu"))  # as a run does
    results = {
        f"{n} samples, {classes} classes": end_of_epoch(n, classes, arguments.repeats) for n, classes in SIZES
    }
    with tempfile.TemporaryDirectory() as scratch:
        publish(results | {"start-up": start_up(Path(scratch), arguments.repeats)}, arguments.out)


if __name__ == "__main__":
    main()
