"""A folder of class folders, with or without train/, val/, test/ and trusted/ above them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix, looks_like_image
from winnow.data_pipelines.index import INDEX_FILE, MANIFEST_FILE, PROGRESS_FOLDER, Split
from winnow.data_pipelines.sources.base import SPLIT_NAMES, Entry, Source, class_name, printable
from winnow.data_pipelines.storage import Location, is_local, locate

_JUNK = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
# A data set, a pack under way or a run may have been written inside the source.
# It takes two names to mark a run, so that a user's own run.json hides no images.
_OUR_FOLDERS = (
    {MANIFEST_FILE, INDEX_FILE},
    {PROGRESS_FOLDER},
    {"run.json", "config.json"},
    {"run.json", ".lock"},
    {"dataset", ".lock"},  # a run that is still packing
)
_MAX_WAYS_TO_A_FOLDER = 16


def read(source: Path, splits: dict[str, Split] = SPLIT_NAMES) -> Source:
    def entries() -> Iterator[Entry]:
        files, folders = children(source)
        if not _has_split_folders(folders):
            yield from _class_entries(source, "", None)
            return
        yield from _left_out(_keyed(files, ""), "not in a class folder")
        for folder in folders:
            if split := splits.get(folder.name.lower()):
                yield from _class_entries(folder, f"{folder.name}/", split)
            else:
                yield from _left_out(
                    walk(folder, f"{folder.name}/"), "not in train/, val/, test/ or trusted/"
                )

    return Source(str(source), lambda _: entries())


def class_folders(source: Path) -> list[Path]:
    """The folders that `read` takes for the training classes."""
    folders = children(source)[1]
    if _has_split_folders(folders):
        named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
        trained = [folder for folder in named if SPLIT_NAMES[folder.name.lower()] == "train"]
        folders = children((trained or named)[0])[1]
    return list(filter(holds_images_at_any_depth, folders))


def is_split(source: Path) -> bool:
    return _has_split_folders(children(source)[1])


def list_images(location: Location) -> Iterable[tuple[str, Path]]:
    """The key and path of one file, or of each file under a folder. Names cannot tell which are images."""
    path = local_path(location)
    found = walk(path) if path.is_dir() else _keyed([str(path)], "")
    return ((key, Path(file)) for key, file in found)


def local_path(location: Location) -> Path:
    path = locate(location)
    if not is_local(path):
        raise WinnowError(f"{location}: only shards are read from a URL. Copy the images to a disk first.")
    if not path.exists():
        raise WinnowError(f"{location} does not exist.")
    return Path(str(path))


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def children(folder: Path) -> tuple[list[str], list[Path]]:
    """A folder's files and subfolders in name order, without junk and without Winnow's own output."""
    with os.scandir(folder) as scan:
        found = {child.name: child for child in scan}
    files: list[str] = []
    folders: list[Path] = []
    if not any(marks <= found.keys() for marks in _OUR_FOLDERS):
        for name in sorted(filterfalse(is_junk, found)):
            child = found[name]
            if child.is_file(follow_symlinks=False):
                files.append(child.path)
            elif Path(child).is_dir():
                folders.append(Path(child))
            elif child.is_symlink():  # a broken link is reported; a pipe would hang
                files.append(child.path)
    return files, folders


def walk_folders(top: Path, prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each folder's place under `top`, and its files. Links are followed, unless they lead back up."""
    visits: Counter[Path] = Counter()
    pending = [(top, prefix, frozenset[Path]())]
    while pending:
        folder, place, above = pending.pop()
        real = folder.resolve()
        if real in above or real in folder.parents:
            continue
        visits[real] += 1
        if visits[real] > _MAX_WAYS_TO_A_FOLDER:  # nested links multiply
            raise WinnowError(
                f"Symbolic links under {top} lead to {real} in more than {_MAX_WAYS_TO_A_FOLDER} ways. "
                "Remove the links that repeat it."
            )
        files, folders = children(folder)
        yield place, files
        pending += ((each, f"{place}{each.name}/", above | {real}) for each in reversed(folders))


def walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The key and path of every file under a folder."""
    for place, files in walk_folders(folder, prefix):
        yield from _keyed(files, place)


def _keyed(files: list[str], prefix: str) -> Iterator[tuple[str, str]]:
    return ((printable(prefix + file.rpartition("/")[2]), file) for file in files)


def _left_out(files: Iterable[tuple[str, str]], reason: str) -> Iterator[Entry]:
    return (Entry(key, problem=reason) for key, _ in files)


def holds_images_at_any_depth(folder: Path) -> bool:
    return any(looks_like_image(file) for _, file in walk(folder))


def holds_images(folder: Path) -> bool:
    return any(map(looks_like_image, children(folder)[0]))


def _has_split_folders(folders: list[Path]) -> bool:
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    others = [folder for folder in folders if folder not in named]
    # Beside bus/ and car/, a train/ full of images is a class.
    return any(
        children(folder)[1] and not (holds_images(folder) and any(map(holds_images, others)))
        for folder in named
    )


def _class_entries(parent: Path, prefix: str, split: Split | None) -> Iterator[Entry]:
    files, folders = children(parent)
    yield from _left_out(_keyed(files, prefix), "not in a class folder")
    for folder in folders:
        inside = list(walk(folder, f"{prefix}{folder.name}/"))
        label = class_name(printable(folder.name))
        if any(looks_like_image(file) for _, file in inside):
            yield from (Entry(key, label, split, file) for key, file in inside)
            continue
        for key, _ in inside:  # with their label if they were meant as images, so that the loss is counted
            lost = label if has_image_suffix(key) else ""
            yield Entry(
                key, lost, split, problem="not an image, in a folder that holds none that can be read"
            )
