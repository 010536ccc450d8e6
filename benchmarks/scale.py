"""Per-sample work and memory at millions of samples, and the time to the first step.

python -m benchmarks.scale [--out results.json]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.output import Measurement, publish, summarise
from benchmarks.photographs import PACKED_SIZES, generate_photographs, link_class_folders
from data_pipelines.index import INDEX_FILE, MANIFEST_FILE
from data_pipelines.order import BLOCK, shuffled_plan
from data_pipelines.pack import pack
from data_pipelines.randomness import keyed_rng
from data_pipelines.tables import read_parquet, write_parquet
from trainer.hardware import keep_freed_memory
from trainer.methods.auto import PosteriorCorrection
from trainer.methods.snscl.correction import MixtureCorrection
from trainer.ranks import Ranks
from trainer.recipe_files import load_recipe
from trainer.run_folder import write_json
from trainer.table import SampleTable

SIZES = [(1_000_000, 14), (1_000_000, 5000), (10_000_000, 14)]
# Runs `winnow train`, and leaves as soon as its first step is done.
FIRST_STEP = """
import os, sys
from trainer import cli, engine
step = engine.Engine.step
engine.Engine.step = lambda *arguments: (step(*arguments), os._exit(0))
sys.exit(cli.main() or 1)
"""


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def add_news(table: SampleTable) -> None:
    """An epoch's scores with 40% wrong labels. Each label's scores are worked out once, and repeated."""
    classes, examples = table.class_count, 20_000
    labels = torch.arange(examples) % classes
    truth = torch.where(torch.rand(examples) < 0.4, torch.randint(classes, (examples,)), labels)
    logits = torch.randn(examples, classes).scatter_add_(1, truth[:, None], torch.full((examples, 1), 8.0))
    small = SampleTable(labels, classes)
    small.record(torch.arange(examples), torch.ones(examples, dtype=torch.bool), logits)
    copies = torch.randint(examples, (len(table) + 1,))
    table.labels.copy_(labels[copies[:-1]])
    for name, news in table.news.state_dict().items():
        news.copy_(small.news.get_buffer(name)[copies])


def end_of_epoch(samples: int, classes: int, repeats: int) -> dict[str, Measurement]:
    ranks, table = Ranks.from_environment(), SampleTable(torch.zeros(samples), classes)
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


def million_image_set(scratch: Path) -> Path:
    """A packed set whose million rows point at a thousand stored images."""
    images = generate_photographs(scratch / "generated", PACKED_SIZES)
    dataset = pack(link_class_folders(images, scratch / "source", 1000), scratch / "packed")
    rows = np.arange(1_000_000)
    index = read_parquet(dataset.folder / INDEX_FILE).take(rows % 1000)
    keys = pa.array([f"images/{row % 10}/{row}.jpg" for row in rows])
    write_parquet(dataset.folder / INDEX_FILE, index.set_column(0, "key", keys))
    write_json(
        dataset.folder / MANIFEST_FILE, dataset.manifest.model_copy(update={"samples": {"train": len(rows)}})
    )
    return scratch / "packed"


def start_up(scratch: Path, repeats: int) -> dict[str, Measurement]:
    def python(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)

    train = ["-c", FIRST_STEP, "train", "--data", million_image_set(scratch), "--method", "ce+snscl", "--out"]
    return summarise(
        [
            {
                "help_seconds": seconds(partial(python, "-m", "trainer", "--help")),
                "first_step_seconds": seconds(partial(python, *train, scratch / f"run{repeat}")),
            }
            for repeat in range(repeats)
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()
    keep_freed_memory()  # as a run on a CPU does
    results = {
        f"{n} samples, {classes} classes": end_of_epoch(n, classes, arguments.repeats) for n, classes in SIZES
    }
    with tempfile.TemporaryDirectory() as scratch:
        publish(results | {"start-up": start_up(Path(scratch), arguments.repeats)}, arguments.out)


if __name__ == "__main__":
    main()
