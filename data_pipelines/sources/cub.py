"""CUB-200-2011: four text files, joined on image id."""

from collections.abc import Iterator
from pathlib import Path

from winnow.data_pipelines.sources.base import Entry, Source, find_folder, image_entries, look_up, read_pairs


def read(source: Path) -> Source | None:
    if (root := find_folder(source, "image_class_labels.txt", "CUB_200_2011")) is None:
        return None
    classes_file, labels_file = root / "classes.txt", root / "image_class_labels.txt"
    splits_file = root / "train_test_split.txt"
    classes = read_pairs(classes_file)

    def entries() -> Iterator[Entry]:
        entry = image_entries(source, root / "images")
        labels, is_train = read_pairs(labels_file), read_pairs(splits_file)
        for image, name in read_pairs(root / "images.txt").items():
            label = look_up(classes, look_up(labels, image, labels_file), classes_file)
            yield entry(name, label, "train" if look_up(is_train, image, splits_file) == "1" else "test")

    return Source(str(source), lambda _: entries(), list(classes.values()))
