"""A benchmark's figures: medians with their spread, as JSON."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path

Measurement = dict[str, float]


def summarise(runs: list[Measurement]) -> dict[str, Measurement]:
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    return {
        name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for name, values in columns.items()
    }


def publish(results: Mapping[str, object], out: Path | None) -> None:
    text = json.dumps(results, indent=2)
    print(text)
    if out:
        out.write_text(text + "\n")
