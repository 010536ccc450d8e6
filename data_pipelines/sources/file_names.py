"""Labels in the images' names, as in Animal-10N's training/3_img_17.jpg, or in train/cat.17.jpg."""

import re
from collections.abc import Iterator
from pathlib import Path

from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.sources.base import SPLIT_NAMES, Entry, Source, class_name, find_folder
from winnow.data_pipelines.sources.folders import children, walk

_NUMBER_FIRST = re.compile(r"(\d+)_.*")
_NAME_FIRST = re.compile(r"(\D.*?)[ ._-]*\(?\d+\)?\.\w+")
_ANIMAL_10N = re.compile(r"\d_img_?\d+\.\w+")


def read(source: Path) -> Source:
    def entries() -> Iterator[Entry]:
        for key, file in walk(source):
            *folders, name = key.split("/")
            split = next(
                (SPLIT_NAMES[folder] for folder in map(str.lower, folders) if folder in SPLIT_NAMES), None
            )
            if has_image_suffix(name) and (
                found := _NUMBER_FIRST.fullmatch(name) or _NAME_FIRST.fullmatch(name)
            ):
                yield Entry(key, class_name(found[1]), split, file)
            else:
                yield Entry(key, problem="not an image with a label in its name")

    return Source(str(source), lambda _: entries())


def read_animal10n(source: Path) -> Source | None:
    subfolders = children(source)[1]
    top = [subfolders[0].name] if len(subfolders) == 1 else []
    root = find_folder(source, "training", "raw_image", "raw_image_ver/raw_image", *top)
    if root is None or not (root / "training").is_dir():
        return None
    names = [file.rpartition("/")[2] for file in children(root / "training")[0] if has_image_suffix(file)]
    return read(source) if names and all(map(_ANIMAL_10N.fullmatch, names)) else None
