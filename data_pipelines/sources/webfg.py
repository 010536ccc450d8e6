"""WebFG-496's three sets: class folders whose val/ is the published test set."""

from pathlib import Path

from winnow.data_pipelines.sources import folders
from winnow.data_pipelines.sources.base import Source


def read(source: Path) -> Source | None:
    if source.name.lower() not in ("web-bird", "web-car", "web-aircraft") or (source / "test").exists():
        return None
    return folders.read(source, {"train": "train", "val": "test", "trusted": "trusted"})
