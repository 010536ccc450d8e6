"""Signs that a folder's subfolders are not its classes."""

import re
from pathlib import Path

from winnow.data_pipelines.sources.base import SPLIT_NAMES, named_split, some_of
from winnow.data_pipelines.sources.folders import children, holds_images

_SHARD = re.compile(
    r"(.*[\W_])?(part|shard|batch|chunk|fold|folder|split|set|vol|images?|imgs?|data)[\W_]*\d+|0\d{2,}"
)
_CONTAINERS = (
    "images",
    "imgs",
    "jpegimages",
    "masks",
    "annotations",
    "thumbnails",
    "data",
    "unlabeled",
    "unlabelled",
)
_ALSO_THINGS = ("train", "training", "valid", "trusted")  # as in bus, car, train, or valid and invalid


def doubt_about(classes: list[Path]) -> str | None:
    """What speaks against these folders being classes, and what to do about it."""
    names = [folder.name for folder in classes]
    listed = some_of([f"{name}/" for name in names])
    as_splits = "Rename them train/ and test/, or run `winnow pack TRAIN_FOLDER --test TEST_FOLDER`."
    as_table = (
        "Give a table of the labels as the source. If they are in the images' names, use --labels-from names."
    )
    if len(classes) < 2:
        return None
    subfolders = [{subfolder.name for subfolder in children(folder)[1]} for folder in classes]
    for name, inside in zip(names, subfolders, strict=True):
        if len(copies := sorted(inside & (set(names) - {name}))) >= max(2, len(names) // 2):
            return f"{name}/ holds a copy of its siblings ({some_of(copies)}). Move {name}/ away."
    most = max(subfolders, key=len)
    if all(len(inside) > 1 and inside <= most for inside in subfolders) and not any(
        map(holds_images, classes)
    ):
        return (
            f"{listed} hold only subfolders of the same names ({some_of(sorted(most), 3)}), "
            f"so they look like splits. {as_splits}"
        )
    general = [name for name in names if named_split(name) or name.lower() in _CONTAINERS]
    exact = [name for name in names if name.lower() in SPLIT_NAMES]
    if len(general) >= max(2, len(names) / 2) or len(exact) > 1 or {*map(str.lower, exact)} - {*_ALSO_THINGS}:
        remedy = as_splits if all(subfolders) else as_table
        return f"{some_of([f'{name}/' for name in general])} look like splits or parts, not classes. {remedy}"
    if sum(bool(_SHARD.fullmatch(name.lower())) for name in names) >= max(2, len(names) / 2):
        return f"{listed} look like numbered shards, not classes. {as_table}"
    return None
