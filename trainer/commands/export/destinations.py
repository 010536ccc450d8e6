"""Putting exported files in place without destroying anything."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import INDEX_FILE, MANIFEST_FILE
from winnow.data_pipelines.storage import exists, locate, read_file, write_file
from winnow.trainer.runs.folder import RunFolder


def refuse_protected(paths: Iterable[UPath], run: RunFolder, decisions: UPath | None) -> None:
    """Refuse the files of any run or packed data set, and this run's inputs, even when asked to overwrite."""
    data = run.read_config().get("data", {})
    inputs = [locate(data[setting]) for setting in ("path", "labels") if data.get(setting)]
    for path in paths:
        neighbour = RunFolder(path.parent)
        if path in vars(neighbour).values() and exists(neighbour.info):
            owner = f"belongs to the run in {neighbour.path}"
        elif path.is_relative_to(run.checkpoints) or path.is_relative_to(run.packed_data):
            owner = f"is in a folder that belongs to the run in {run.path}"
        elif path in inputs:
            owner = "is the table that the run was trained from"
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
        # It may be another run's input, or an export that someone has edited since.
        if not may_replace(path) and exists(path) and read_file(path) != staged.read_bytes():
            raise WinnowError(f"{path} already exists. Export to another place, or add --overwrite.")
    for path, staged in files.items():
        write_file(path, staged.read_bytes())
