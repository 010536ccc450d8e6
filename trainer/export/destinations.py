"""Putting exported files in place without destroying anything."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from upath import UPath

from data_pipelines.errors import WinnowError
from data_pipelines.index import INDEX_FILE, MANIFEST_FILE
from data_pipelines.storage import exists, read_file, write_file
from trainer.run_folder import RunFolder


def refuse_protected(paths: Iterable[UPath], decisions: UPath | None) -> None:
    """Refuse the files of any run or packed data set, and the decisions, even when asked to overwrite."""
    for path in paths:
        run = RunFolder(path.parent)
        if path in vars(run).values() and exists(run.info):
            owner = f"belongs to the run in {run.path}"
        elif path.name == INDEX_FILE and exists(path.parent / MANIFEST_FILE):
            owner = "is the index of a packed data set"
        elif path == decisions:
            owner = "holds the decisions"
        else:
            continue
        raise WinnowError(f"{path} {owner}. Export to another place.")


def publish(files: Mapping[UPath, Path], may_replace: Callable[[UPath], bool]) -> None:
    """Copy each staged file to its place, once it is clear that all of them may go there."""
    for path, staged in files.items():
        # It may be the table that the run was trained from, or an export that someone has edited since.
        if not may_replace(path) and exists(path) and read_file(path) != staged.read_bytes():
            raise WinnowError(f"{path} already exists. Export to another place, or add --overwrite.")
    for path, staged in files.items():
        write_file(path, staged.read_bytes())
