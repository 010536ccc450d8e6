"""A finished run's corrected labels and model, in forms that other tools read."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import Location, exists, locate
from winnow.trainer.commands.export.destinations import publish, refuse_protected
from winnow.trainer.commands.export.labels import corrected_labels, write_labels
from winnow.trainer.commands.export.model import write_onnx, write_timm
from winnow.trainer.runs.folder import WRITE_AGAIN, RunFolder
from winnow.trainer.runs.label_table import LabelTable

log = logging.getLogger("winnow")


def export(
    run: Location | RunFolder,
    *,
    labels: Location | None = None,
    decisions: Location | None = None,
    timm: Location | None = None,
    onnx: Location | None = None,
    out: Location | None = None,
    overwrite: bool = False,
) -> list[UPath]:
    """Write the named targets, and return their paths.

    With `out`, or with no target named, both label tables and the timm folder go under `out` (RUN/export).
    Outside RUN/export, an existing file with other content is replaced only with `overwrite`.
    """
    folder = run if isinstance(run, RunFolder) else RunFolder(run)
    summary = folder.read_summary()  # refuses a run that has not finished
    has_model = exists(folder.model)
    if not has_model and summary.method != "audit":
        missing = f"{folder.model} is missing. {WRITE_AGAIN}"
        if timm or onnx:
            raise WinnowError(missing)
        log.warning(missing)
    if (timm or onnx) and not has_model:
        raise WinnowError(f"{folder.path} has no model: an audit trains none. Make one with `winnow train`.")
    own_folder = folder.path / "export"
    tables = [_with_suffix(labels, ".csv", ".parquet")] if labels else []
    timm_folders = [locate(timm)] if timm else []
    onnx_files = [_with_suffix(onnx, ".onnx")] if onnx else []
    if out or not (labels or timm or onnx):
        parent = locate(out or own_folder)
        tables += [parent / "labels.csv", parent / "labels.parquet"]
        timm_folders += [parent / "timm"] if has_model else []
    if decisions and not tables:
        raise WinnowError("Decisions change only the label table. Add --labels FILE.csv.")
    decisions_file = locate(decisions) if decisions else None

    writers: dict[UPath, Callable[[Path], None]] = {}
    if tables:
        corrected = corrected_labels(LabelTable(folder), decisions_file)
        writers |= dict.fromkeys(tables, partial(write_labels, corrected))
    writers |= dict.fromkeys(timm_folders, partial(write_timm, folder))
    writers |= dict.fromkeys(onnx_files, partial(write_onnx, folder))

    # Everything is made aside first, so that a refusal or a failed conversion leaves nothing half written.
    with TemporaryDirectory(prefix="winnow-export-") as scratch:
        files: dict[UPath, Path] = {}
        for number, (target, write) in enumerate(writers.items()):
            stage = Path(scratch, str(number))
            stage.mkdir()
            write(stage / target.name)
            made = (file for file in stage.rglob("*") if file.is_file())
            files |= {target.parent / str(file.relative_to(stage)): file for file in made}
        refuse_protected(files, folder, decisions_file)
        publish(files, may_replace=lambda path: overwrite or path.is_relative_to(own_folder))
    for target in writers:
        log.info("Wrote %s", target)
    return list(writers)


def _with_suffix(location: Location, *suffixes: str) -> UPath:
    path = locate(location)
    if path.suffix.lower() not in suffixes:
        raise WinnowError(f"{location}: the name must end in {' or '.join(suffixes)}.")
    return path
