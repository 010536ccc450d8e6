"""FGVC-Aircraft by variant, trained on `trainval` as the papers do."""

from collections.abc import Iterator
from pathlib import Path

from winnow.data_pipelines.index import Split
from winnow.data_pipelines.sources.base import (
    Entry,
    Source,
    find_folder,
    image_entries,
    read_lines,
    read_pairs,
)

_LISTS: dict[Split, str] = {"train": "images_variant_trainval.txt", "test": "images_variant_test.txt"}


def read(source: Path) -> Source | None:
    if (root := find_folder(source, _LISTS["train"], "data", "fgvc-aircraft-2013b/data")) is None:
        return None

    def entries() -> Iterator[Entry]:
        entry = image_entries(source, root / "images")
        for split, name in _LISTS.items():
            yield from (
                entry(f"{image}.jpg", label, split) for image, label in read_pairs(root / name).items()
            )

    return Source(str(source), lambda _: entries(), read_lines(root / "variants.txt"))
