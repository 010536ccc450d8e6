"""Data sets with the faults that real ones have, made from clean rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from benchmarks.datasets import AUDIT_SEED, Labelled

NO_CLASS = "no class"


def _rng(*key: int) -> np.random.Generator:
    return np.random.default_rng([AUDIT_SEED, *key])


def _by_class(rows: Sequence[Labelled]) -> dict[str, list[Labelled]]:
    classes = defaultdict(list)
    for row in rows:
        classes[row.truth].append(row)
    return classes


def thinned(rows: Sequence[Labelled], rate: float) -> list[Labelled]:
    """With only enough of its wrong labels left for this noise rate."""
    wrong = [number for number, row in enumerate(rows) if row.label != row.truth]
    kept = set(_rng().permutation(wrong)[: round(rate * len(rows))].tolist())
    return [row if number in kept else row._replace(label=row.truth) for number, row in enumerate(rows)]


def with_rare_classes(rows: Sequence[Labelled], every: int, size: int) -> tuple[list[Labelled], list[str]]:
    classes = _by_class(rows)
    rare = sorted(classes)[1::every]
    return [
        row for name, members in classes.items() for row in members[: size if name in rare else None]
    ], rare


def with_strays(rows: Sequence[Labelled], others: Sequence[Labelled], share: float) -> list[Labelled]:
    rng, classes = _rng(), sorted(_by_class(rows))
    strays = rng.permutation(len(others))[: max(1, round(share * len(rows)))]
    return [*rows, *(Labelled(others[row].path, str(rng.choice(classes)), NO_CLASS) for row in strays)]


def with_misfiled_batch(rows: Sequence[Labelled], class_count: int, batch: int) -> list[Labelled]:
    """Some classes, of which one has lost `batch` images to another, and kept more than that if it can."""
    rng, classes = _rng(class_count, batch), _by_class(rows)
    names = sorted(
        rng.permutation(sorted(classes)).tolist(), key=lambda name: len(classes[name]) < 1.6 * batch
    )
    (source, *others), members = names[:class_count], classes[names[0]]
    moved = {members[row] for row in rng.permutation(len(members))[: min(batch, len(members) - 1)]}
    return [
        row._replace(label=others[0]) if row in moved else row
        for row in rows
        if row.truth in (source, *others)
    ]


def with_mistaken_classes(
    rows: Sequence[Labelled], taken_for: Mapping[str, str], share: float
) -> list[Labelled]:
    """That share of each class in `taken_for` has the other class's label."""
    return [
        row._replace(label=taken_for.get(row.truth, row.label)) if chance < share else row
        for row, chance in zip(rows, _rng().random(len(rows)), strict=True)
    ]


def with_slips(rows: Sequence[Labelled], rate: float) -> list[Labelled]:
    rng, classes = _rng(), sorted(_by_class(rows))
    return [
        row._replace(label=str(rng.choice([name for name in classes if name != row.truth])))
        if rng.random() < rate
        else row
        for row in rows
    ]


def write_copies(folder: Path, originals: Sequence[Path]) -> None:
    """One to five near copies of each, as NUMBER/COPY.jpg."""
    rng = _rng()
    for number, path in enumerate(originals):
        (folder / str(number)).mkdir()
        with Image.open(path) as photo:
            for copy in range(rng.integers(1, 6)):
                altered = _ALTERATIONS[rng.integers(len(_ALTERATIONS))](photo.convert("RGB"), rng)
                altered.save(folder / str(number) / f"{copy}.jpg", quality=int(rng.integers(40, 95)))


def _resized(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    scale = rng.uniform(0.4, 0.9)
    return photo.resize((round(photo.width * scale), round(photo.height * scale)))


def _recoloured(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Color):
        photo = enhancer(photo).enhance(rng.uniform(0.8, 1.2))
    return photo


def _cropped(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    left, top, right, bottom = (rng.uniform(0, 0.05, 4) * (photo.size * 2)).round().tolist()
    return photo.crop((left, top, photo.width - right, photo.height - bottom))


_ALTERATIONS = (_resized, _recoloured, _cropped, lambda photo, _: photo)
