"""Signs that a folder's subfolders are not its classes."""

import re
import shlex
from pathlib import Path

from winnow.data_pipelines.index import SPLITS
from winnow.data_pipelines.sources.base import FOLDER_FILLER, named_split, plain_split, some_of
from winnow.data_pipelines.sources.folders import children, holds_images

_SHARD = re.compile(
    r"(.*[\W_])?(part|shard|batch|chunk|fold|folder|split|set|vol|images?|imgs?|data)[\W_]*\d+|q?0\d{2,}"
)
_OTHER_SPLIT = re.compile(
    r"(dev|eval|evaluation|hold.?out|public|private|query|gallery|pred|predict|inference|submission)"
    + FOLDER_FILLER
)
_CONTAINERS = (
    *("image", "images", "img", "imgs", "jpegimages", "thumbnails", "data", "unlabeled", "unlabelled"),
    *("mask", "masks", "label", "labels", "annotations"),
)
_ALSO_THINGS = ("train", "training", "valid", "trusted")  # as in bus, car, train, or valid and invalid


def doubt_about(classes: list[Path]) -> str | None:
    """What speaks against these folders being classes, and what to do about it."""
    names = [folder.name for folder in classes]
    listed = some_of([f"{name}/" for name in names])
    as_table = (
        "Give a table of the labels as the source. If they are in the images' names, use --labels-from names."
    )
    if len(classes) < 2:
        return None
    subfolders = [{subfolder.name for subfolder in children(folder)[1]} for folder in classes]
    for folder, name, inside in zip(classes, names, subfolders, strict=True):
        if len(copies := sorted(inside & (set(names) - {name}))) >= max(2, len(names) // 2):
            return f"{name}/ holds a copy of its siblings ({some_of(copies)}). Move {name}/ away."
        is_divided = len(set(map(plain_split, inside)) - {None}) > 1
        if is_divided and any(holds_images(each) for each in children(folder)[1] if plain_split(each.name)):
            return (
                f"{name}/ holds splits ({some_of(sorted(inside))}), which would all be trained on. "
                f"Move the splits above the classes, as in train/{name}/, or give a table of labels."
            )
    most = max(subfolders, key=len)
    if all(len(inside) > 1 and inside <= most for inside in subfolders) and not any(
        map(holds_images, classes)
    ):
        return (
            f"{listed} hold only subfolders of the same names ({some_of(sorted(most), 3)}), "
            f"so they look like splits or versions. {_as_splits(classes)}"
        )
    if parts := _named_like_parts(names):
        has_classes = any(
            inside for name, inside in zip(names, subfolders, strict=True) if named_split(name) == "train"
        )
        remedy = _as_splits(classes) if has_classes else as_table
        return f"{some_of([f'{name}/' for name in parts])} look like splits or parts, not classes. {remedy}"
    if _are_shards(names):
        return f"{listed} look like numbered shards, not classes. {as_table}"
    return None


def _named_like_parts(names: list[str]) -> list[str]:
    """One name such as test/ or val_images/ is enough. Vaguer ones must make up half of the folders."""
    lower = [name.lower() for name in names]
    plain = [name for name in lower if plain_split(name)]
    vague = [
        name
        for name in names
        if named_split(name)
        or name.lower() in _CONTAINERS
        or (plain and _OTHER_SPLIT.fullmatch(name.lower()))
    ]
    is_sure = len(plain) > 1 or not set(plain) <= set(_ALSO_THINGS)
    return vague if is_sure or len(vague) >= max(2, len(names) / 2) else []


def _are_shards(names: list[str]) -> bool:
    """Like part_1/ or 0001/; or two digits of a number or a hash, as in 00/ and 3f/."""
    if all(re.fullmatch("[0-9a-f]{2}", name) for name in names):
        return any(name == "00" or re.fullmatch(r"\d[a-f]", name) for name in names)
    return sum(bool(_SHARD.fullmatch(name.lower())) for name in names) >= max(2, len(names) / 2)


def _as_splits(folders: list[Path]) -> str:
    found = {named_split(folder.name): shlex.quote(str(folder)) for folder in reversed(folders)}
    if "train" not in found:
        return f"Give one of them as the source, such as {folders[0]}."
    others = "".join(f" --{split} {found[split]}" for split in SPLITS[1:] if split in found)
    return f"If so, run `winnow pack {found['train']}{others} --out DATASET`."
