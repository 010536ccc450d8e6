"""WebVision: images from Google and Flickr, tested on its published validation set."""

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

_ORIGINS = ("google", "flickr")


def read(source: Path) -> Source | None:
    markers = (f"info/train_filelist_{origin}.txt" for origin in _ORIGINS)
    root = next(
        filter(None, (find_folder(source, marker, "webvision", "WebVision") for marker in markers)), None
    )
    if root is None or not any((root / origin).is_dir() for origin in _ORIGINS):
        return None
    val_folder = root / ("val_images" if (root / "val_images").is_dir() else "val_images_256")
    # Each list with the folder that it needs, and the one that its paths start from.
    parts: list[tuple[str, Path, Path, Split]] = [
        *((f"train_filelist_{origin}.txt", root / origin, root, "train") for origin in _ORIGINS),
        ("val_filelist.txt", val_folder, val_folder, "test"),
    ]
    parts = [part for part in parts if (root / "info" / part[0]).exists()]
    names_file = root / "info/synsets.txt"
    names = read_lines(names_file) if names_file.exists() else []
    by_number = numbered(names, first=0)

    def entries() -> Iterator[Entry]:
        for name, needed, start, split in parts:
            if needed.is_dir():  # each is a download of its own, and the papers use Google's alone
                entry = image_entries(source, start)
                for path, number in read_pairs(root / "info" / name).items():
                    yield entry(path, look_up(by_number, number, names_file) if names else number, split)

    absent = {
        f"Not read: info/{name}, as there is no {needed}" for name, needed, *_ in parts if not needed.is_dir()
    }
    return Source(str(source), lambda _: entries(), guesses=absent, order=names)
