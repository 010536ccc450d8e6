"""CIFAR-10 and CIFAR-100, from the Python version's batches."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from winnow.data_pipelines.index import Split
from winnow.data_pipelines.sources.base import Entry, Source, Spool, damaged, find_folder, require

_SIDE = 32
_PPM_HEADER = b"P6 %d %d 255\n" % (_SIDE, _SIDE)


class _Layout(NamedTuple):
    folder: str
    meta: str
    batches: dict[str, Split]
    prefix: str  # of the fields `labels` and `label_names`


_LAYOUTS = (
    _Layout(
        "cifar-10-batches-py",
        "batches.meta",
        {**{f"data_batch_{number}": "train" for number in range(1, 6)}, "test_batch": "test"},
        "",
    ),
    _Layout("cifar-100-python", "meta", {"train": "train", "test": "test"}, "fine_"),
)


class _Inert:
    """Stands in for NumPy's classes, and only records the state that the file gives it."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataOnlyUnpickler(pickle.Unpickler):
    """The batches are pickles, which could name any function to run. This one imports and runs none."""

    def find_class(self, module: str, name: str) -> type[_Inert]:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def read(source: Path) -> Source | None:
    for layout in _LAYOUTS:
        root = find_folder(source, layout.meta, layout.folder)
        if root and all((root / name).is_file() for name in (layout.meta, next(iter(layout.batches)))):
            return _read(source, root, layout)
    return None


def _read(source: Path, root: Path, layout: _Layout) -> Source:
    (classes,) = _load(root / layout.meta, f"{layout.prefix}label_names")

    def entries(spool: Spool) -> Iterator[Entry]:
        for name, split in layout.batches.items():
            labels, array = _load(root / name, f"{layout.prefix}labels", "data")
            try:
                raw = array.state[-1]  # Python 2 wrote bytes as text
                pixels = np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, np.uint8)
                images = pixels.reshape(len(labels), 3, _SIDE, _SIDE).transpose(0, 2, 3, 1)
                names = [classes[label] for label in labels]
            except (AttributeError, IndexError, TypeError, ValueError) as error:
                raise damaged(root / name, "its images and labels do not match") from error
            for number, (image, label) in enumerate(zip(images, names, strict=True)):
                yield Entry(f"{name}/{number:05d}", label, split, *spool.keep(_PPM_HEADER + image.tobytes()))

    return Source(str(source), entries, classes, [str(require(root / name)) for name in layout.batches])


def _load(path: Path, *fields: str) -> list[Any]:
    with path.open("rb") as file:
        try:
            content = _DataOnlyUnpickler(file, encoding="latin1").load()
            return [content[field] for field in fields]
        except Exception as error:  # a damaged pickle raises almost any type
            raise damaged(path, str(error)) from error
