"""Clothing-1M: noisy training labels, and clean trusted, validation and test splits."""

from collections.abc import Iterator
from pathlib import Path

from winnow.data_pipelines.index import Split
from winnow.data_pipelines.sources.base import (
    Entry,
    Source,
    find_folder,
    image_entries,
    look_up,
    numbered,
    read_lines,
    read_pairs,
)

# The noisy label file also covers clean images, so only the key lists may decide the splits.
_KEY_LISTS: dict[str, dict[Split, str]] = {
    "noisy_label_kv.txt": {"train": "noisy_train_key_list.txt"},
    "clean_label_kv.txt": {
        "trusted": "clean_train_key_list.txt",
        "val": "clean_val_key_list.txt",
        "test": "clean_test_key_list.txt",
    },
}


def read(source: Path) -> Source | None:
    names = ("clothing1m", "clothing1M", "Clothing1M")
    root = find_folder(source, "noisy_label_kv.txt", *names) or find_folder(
        source, "clean_label_kv.txt", *names
    )
    if root is None:
        return None
    classes_file = root / "category_names_eng.txt"
    classes = read_lines(classes_file)
    by_number = numbered(classes, first=0)
    is_flat = not (root / "images").exists() and any((root / str(digit)).is_dir() for digit in range(10))
    entry = image_entries(source, root if is_flat else root / "images")

    def entries() -> Iterator[Entry]:
        for labels_name, key_lists in _KEY_LISTS.items():
            labels_file = root / labels_name
            labels = read_pairs(labels_file)
            for split, key_list in key_lists.items():
                if split == "trusted" and not (root / key_list).exists():
                    continue  # the papers do not train on it, so copies often lack it
                for key in dict.fromkeys(read_lines(root / key_list)):
                    label = look_up(by_number, look_up(labels, key, labels_file), classes_file)
                    yield entry(key.removeprefix("images/"), label, split)

    return Source(str(source), lambda _: entries(), classes)
