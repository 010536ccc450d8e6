"""Where a benchmark's figures go."""

import json
from collections.abc import Mapping
from pathlib import Path


def publish(results: Mapping[str, object], out: Path | None) -> None:
    text = json.dumps(results, indent=2)
    print(text)
    if out:
        out.write_text(text + "\n")
