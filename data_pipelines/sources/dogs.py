"""Stanford Dogs: class folders, split by two MATLAB lists."""

from collections.abc import Iterator
from pathlib import Path

from winnow.data_pipelines.sources.base import Entry, Source, find_folder, image_entries
from winnow.data_pipelines.sources.matlab import read_variable


def read(source: Path) -> Source | None:
    if (lists := find_folder(source, "train_list.mat", "lists")) is None:
        return None
    names = {
        split: read_variable(lists / f"{split}_list.mat", "annotation_list") for split in ("train", "test")
    }
    labels = read_variable(lists / "train_list.mat", "labels")
    class_numbers = {
        name.partition("/")[0]: label for name, label in zip(names["train"], labels, strict=False)
    }

    def entries() -> Iterator[Entry]:
        entry = image_entries(source, source / "Images")
        for split in ("train", "test"):
            yield from (entry(f"{name}.jpg", name.partition("/")[0], split) for name in names[split])

    return Source(str(source), lambda _: entries(), sorted(class_numbers, key=class_numbers.__getitem__))
