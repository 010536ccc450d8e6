"""The real data sets under `--data`, packed. `--quick` keeps a few images of each."""

import csv
import random
from collections.abc import Iterable, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import TINY_MODEL, Bench, Result, Settings, Unavailable
from benchmarks.processes import set_flags

CIFAR_IMAGES = 10_000
TRUSTED_A_CLASS = 2
# The audit was developed on rows 20,000 to 24,999, and on the noise of other seeds.
AUDITED_ROWS, AUDIT_SEED = range(30_000, 35_000), 7
# For each class: the share of its images that is kept, and the two classes that it is mistaken for most.
_LOOK_ALIKES = {
    "airplane": (0.5, "ship", "bird"),
    "automobile": (1.0, "truck", "ship"),
    "bird": (0.35, "airplane", "frog"),
    "cat": (0.9, "dog", "frog"),
    "deer": (0.8, "horse", "bird"),
    "dog": (0.6, "cat", "horse"),
    "frog": (0.25, "cat", "bird"),
    "horse": (0.45, "deer", "dog"),
    "ship": (0.7, "airplane", "truck"),
    "truck": (0.3, "automobile", "ship"),
}
_QUICK_CLASSES, _QUICK_A_CLASS, _QUICK_ROWS = 10, 10, 100


def noise(kind: str, rate: float) -> dict[str, Any]:
    return {"noise.kind": kind, "noise.rate": rate}


def source(bench: Bench, name: str) -> Path:
    if not bench.data or not (bench.data / name).is_dir():
        raise Unavailable(f"it needs --data, a folder that holds {name}/. See docs/performance.md.")
    return bench.data / name


def class_folders(bench: Bench, name: str) -> Path:
    """grocery81 or food10, with its own labels."""
    return bench.winnow("pack", _photographs(bench, name)).path


def grocery_with_trusted_split(bench: Bench, short_side: int) -> Path:
    """Some training images of each class are set aside for the methods that need trusted labels."""
    folder = _photographs(bench, "grocery81")
    rows = [
        (image, images.name, "trusted" if split == "train" and number < TRUSTED_A_CLASS else split)
        for split in ("train", "test")
        for images in sorted((folder / split).iterdir())
        for number, image in enumerate(sorted(images.iterdir()))
    ]
    table = write_table(bench, "grocery81-trusted", ("path", "label", "split"), rows)
    return bench.winnow("pack", table, f"--short-side={short_side}", reads=[folder]).path


def cifar10n(bench: Bench, column: str, images: int = CIFAR_IMAGES, test_step: int = 1) -> Path:
    """The first training images with one column of human labels, and the true class to score against."""
    return _pack_cifar(bench, column, _cifar_table(bench, "train")[:images], test_step)


def look_alikes(bench: Bench, images: int, test_step: int) -> Path:
    """A stand-in for Clothing-1M: uneven classes, and 38% of labels wrong, four in five as a look-alike."""
    rng, rows = random.Random(0), []
    for row in _cifar_table(bench, "train"):
        kept, first, second = _LOOK_ALIKES[row["clean"]]
        any_other = rng.choice([name for name in _LOOK_ALIKES if name != row["clean"]])
        wrong = rng.choices([first, second, any_other], [0.5, 0.3, 0.2])[0]
        if rng.random() < kept:
            rows.append(row | {"look-alikes": wrong if rng.random() < 0.38 else row["clean"]})
    return _pack_cifar(bench, "look-alikes", rows[:images], test_step)


def _cifar_table(bench: Bench, split: str) -> list[dict[str, str]]:
    return list(csv.DictReader((source(bench, "cifar10n") / f"{split}.csv").read_text().splitlines()))


def _pack_cifar(bench: Bench, column: str, train: Sequence[dict[str, str]], test_step: int) -> Path:
    folder, test = source(bench, "cifar10n"), _cifar_table(bench, "test")
    if bench.quick:
        train, test_step = train[:_QUICK_ROWS], len(test) // _QUICK_ROWS
    rows = [(folder / row["path"], row[column], row["clean"], "train") for row in train]
    # test.csv is sorted by class.
    rows += [(folder / row["path"], row["label"], row["label"], "test") for row in test[::test_step]]
    table = write_table(bench, f"cifar10n-{column}", ("path", "label", "truth", "split"), rows)
    return bench.winnow("pack", table, "--truth-column=truth", reads=[folder]).path


class Labelled(NamedTuple):
    path: Path
    label: str
    truth: str  # a name that is no class stands for an image of no class


def cifar10n_rows(bench: Bench, column: str) -> list[Labelled]:
    folder, rows = source(bench, "cifar10n"), _cifar_table(bench, "train")
    chosen = [rows[row] for row in AUDITED_ROWS[: bench.size(None, _QUICK_ROWS)]]
    return [Labelled(folder / row["path"], row[column], row["clean"]) for row in chosen]


def photograph_rows(bench: Bench, name: str, split: str = "train") -> list[Labelled]:
    """Of grocery81 or food10."""
    images = sorted((_photographs(bench, name) / split).glob("*/*"))
    return [Labelled(image, image.parent.name, image.parent.name) for image in images]


def audit(
    bench: Bench,
    name: str,
    rows: Sequence[Labelled],
    like: Result | None = None,
    settings: Settings | None = None,
) -> Result:
    """`winnow pack`, then `winnow audit`. It reuses the features of the images that it shares with `like`."""
    table = write_table(bench, name, Labelled._fields, rows)
    images = sorted({row.path.parent for row in rows})
    # A path under test/ would otherwise put its image in that split.
    no_splits = ["--split-column="] if any(folder.parent.name == "test" for folder in images) else []
    data = bench.winnow("pack", table, "--truth-column=truth", *no_splits, reads=images).path
    settings = {**(settings or {}), **bench.size({}, TINY_MODEL), "metrics.port": None, **bench.settings}
    reused = ["--set", f"audit.features_from={like.path}"] if like else []
    return bench.winnow("audit", "--data", data, *set_flags(settings), *reused)


def cifar10n_audit(bench: Bench, column: str = "clean") -> Result:
    like = None if column == "clean" else cifar10n_audit(bench)
    return audit(bench, f"audit-cifar10n-{column}", cifar10n_rows(bench, column), like)


def grocery_audit(bench: Bench, kind: str = "none", rate: float = 0.0) -> Result:
    rows = photograph_rows(bench, "grocery81")
    if kind == "none":
        return audit(bench, "audit-grocery81", rows)
    return audit(
        bench, "audit-grocery81", rows, grocery_audit(bench), noise(kind, rate) | {"seed": AUDIT_SEED}
    )


def _photographs(bench: Bench, name: str) -> Path:
    return bench.made(_link_a_few, source(bench, name)) if bench.quick else source(bench, name)


def _link_a_few(out: Path, folder: Path) -> None:
    for split in ("train", "test"):
        link_first_images(out / split, folder / split, _QUICK_A_CLASS, _QUICK_CLASSES)


def link_first_images(
    out: Path, folder: Path, images_a_class: int | None, classes: int | None = None
) -> None:
    for images in sorted(folder.iterdir())[:classes]:
        (out / images.name).mkdir(parents=True)
        for image in sorted(images.iterdir())[:images_a_class]:
            (out / images.name / image.name).symlink_to(image)


def link_splits_together(out: Path, folder: Path, count: int, classes: int) -> None:
    """Class folders of `count` images from `train` and `test`, which the classes supply in turn."""
    names = sorted(path.name for path in (folder / "train").iterdir())[:classes]
    turns = zip_longest(*(sorted(folder.glob(f"*/{name}/*")) for name in names))
    for number, image in enumerate(islice(filter(None, chain.from_iterable(turns)), count)):
        (out / image.parent.name).mkdir(exist_ok=True)
        (out / image.parent.name / f"{number}{image.suffix}").symlink_to(image)


def write_table(bench: Bench, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    table = bench.work / "tables" / f"{name}.csv"
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return table
