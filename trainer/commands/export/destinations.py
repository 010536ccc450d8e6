"""Putting exported files in place without destroying anything."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from upath import UPath
from xxhash import xxh3_128_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import INDEX_FILE, MANIFEST_FILE
from winnow.data_pipelines.storage import exists, locate, read_file, write_file
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.review_table import refit_path

_WRITTEN = ".written"  # in RUN/export: a digest of each file that was exported there


def refuse_protected(paths: Iterable[UPath], run: RunFolder, decisions: UPath | None) -> None:
    """Refuse the files of any run or packed data set, and this run's inputs, even when asked to overwrite."""
    data = run.read_config().get("data", {})
    inputs = [locate(data[setting]) for setting in ("path", "labels") if data.get(setting)]
    for path in paths:
        neighbour = RunFolder(path.parent)
        if path in (*vars(neighbour).values(), refit_path(neighbour)) and exists(neighbour.info):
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


def publish(files: Mapping[UPath, Path], own_folder: UPath, overwrite: bool) -> None:
    """Copy each staged file to its place, once it is clear that all of them may go there."""
    record = own_folder / _WRITTEN
    written = set(read_file(record).decode(errors="replace").split()) if exists(record) else set()
    digests = {path: xxh3_128_hexdigest(staged.read_bytes()) for path, staged in files.items()}
    for path, digest in digests.items():
        if overwrite or not exists(path) or (present := xxh3_128_hexdigest(read_file(path))) == digest:
            continue
        if not path.is_relative_to(own_folder):  # it may be another run's input
            raise WinnowError(f"{path} already exists. Export to another place, or add --overwrite.")
        if present not in written:
            raise WinnowError(
                f"{path} may have been edited since it was exported. "
                "Export to another place with --out, or add --overwrite."
            )
    # Recorded first, so that an interrupted export does not pass for an edit.
    if own := {digest for path, digest in digests.items() if path.is_relative_to(own_folder)}:
        write_file(record, "\n".join(sorted(written | own)).encode())
    for path, staged in files.items():
        write_file(path, staged.read_bytes())
