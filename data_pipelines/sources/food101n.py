"""Food-101N: web images with noisy labels, some of them verified, tested on Food-101."""

import logging
from collections.abc import Iterator
from pathlib import Path

from winnow.data_pipelines.index import TRUTH_OTHER, TRUTH_UNKNOWN, Split
from winnow.data_pipelines.sources.base import (
    Entry,
    Source,
    find_folder,
    image_entries,
    read_lines,
    read_pairs,
)

log = logging.getLogger("winnow")


def read(source: Path) -> Source | None:
    root = find_folder(source, "meta/imagelist.tsv", "Food-101N_release")
    test_root = find_folder(source, "meta/test.txt", "food-101")
    if root is None and test_root is None:
        return None
    if root is not None and test_root is None:
        test_root = find_folder(root.parent, "meta/test.txt", "food-101")
        if test_root is None:
            log.warning(
                "Food-101N's test set is Food-101's. To use it, unpack it as %s", root.parent / "food-101"
            )

    def entries() -> Iterator[Entry]:
        if root is not None:
            yield from _noisy_entries(source, root)
        if test_root is not None:
            entry = image_entries(source, test_root / "images")
            # Food-101's own training images are clean, and must not mix with the noisy ones.
            splits: list[Split] = ["test"] if root else ["train", "test"]
            for split in splits:
                for name in read_lines(test_root / f"meta/{split}.txt"):
                    yield entry(f"{name}.jpg", name.partition("/")[0], split)

    return Source(str(source), lambda _: entries(), read_lines(root / "meta/classes.txt")[1:] if root else ())


def _noisy_entries(source: Path, root: Path) -> Iterator[Entry]:
    verified: dict[str, str] = {}
    for file in (root / "meta/verified_train.tsv", root / "meta/verified_val.tsv"):
        verified |= read_pairs(file, header=True) if file.exists() else {}
    entry = image_entries(source, root / "images")
    for name in dict.fromkeys(read_lines(root / "meta/imagelist.tsv")[1:]):
        label = name.partition("/")[0]
        truths: dict[str | None, str | int] = {"1": label, "0": TRUTH_OTHER}
        yield entry(name, label, "train")._replace(truth=truths.get(verified.get(name), TRUTH_UNKNOWN))
