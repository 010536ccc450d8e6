"""The audit's time and memory on 1,000,000 samples of 1,000 classes.

python -m benchmarks.million [--out results.json]

Gaussian clusters with 30% wrong labels stand in for features.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
from sklearn.metrics import f1_score

from benchmarks.audit import RANKS, run_audit
from benchmarks.output import Measurement, publish
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.runtime.device import keep_freed_memory

SAMPLES, CLASSES, WIDTH = 1_000_000, 1000, 384


def million(work: Path) -> Measurement:
    """Measured once, in a process of its own so that the peak is the audit's."""
    saved = work / "million.json"
    if not saved.exists():
        subprocess.run([sys.executable, "-m", __name__, "--out", saved], check=True, stdout=sys.stderr)
    return json.loads(saved.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    out = parser.parse_args().out
    keep_freed_memory(RANKS.device)  # as a run does
    torch.manual_seed(0)
    truth, centres = torch.randint(CLASSES, (SAMPLES,)), torch.randn(CLASSES, WIDTH)
    labels = torch.where(torch.rand(SAMPLES) < 0.3, torch.randint(CLASSES, (SAMPLES,)), truth)
    with FeatureFile(WIDTH, RANKS.device) as file:
        for rows in torch.arange(SAMPLES).split(10_000):
            file.append(rows.to(RANKS.device), centres[truth[rows]] + 2 * torch.randn(len(rows), WIDTH))
        started = time.perf_counter()
        flagged = run_audit(file, labels, CLASSES).verdict > 0
    results = {
        "seconds": time.perf_counter() - started,
        "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "f1": f1_score((labels != truth).numpy(), flagged),
    }
    publish(results, out)


if __name__ == "__main__":
    main()
