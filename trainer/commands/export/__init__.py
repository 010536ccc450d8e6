"""A finished run's corrected labels and model, in forms that other tools read."""

import logging
from functools import partial
from typing import get_args

from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import Location, exists, locate
from winnow.trainer.commands.export.corrections import Apply, Corrections, account, correct
from winnow.trainer.commands.export.destinations import publish, refuse_protected
from winnow.trainer.commands.export.labels import evaluation_labels, training_labels, write_labels
from winnow.trainer.commands.export.staging import Writer, staged
from winnow.trainer.config import OWN_MODEL
from winnow.trainer.runs.decision_files import new_decisions, read_decisions
from winnow.trainer.runs.decisions import UNDECIDED, Decisions
from winnow.trainer.runs.folder import WRITE_AGAIN, RunFolder
from winnow.trainer.runs.label_table import LabelTable
from winnow.trainer.runs.review_table import ReviewTable

log = logging.getLogger("winnow")


def export(
    run: Location | RunFolder,
    *,
    labels: Location | None = None,
    decisions: Location | None = None,
    apply: Apply | None = None,
    timm: Location | None = None,
    onnx: Location | None = None,
    out: Location | None = None,
    overwrite: bool = False,
) -> list[UPath]:
    """Write the named targets, and return their paths.

    With `out`, or with no target named, both label tables and the timm folder go under `out` (RUN/export).
    `decisions` are added to those that the run keeps. `apply` says which suggestions join them: by default
    none, or the sure ones while there are no decisions. Only an unedited file in RUN/export is replaced
    without `overwrite`.
    """
    if apply not in (None, *get_args(Apply)):
        raise WinnowError(f"apply is {apply!r}. Choose one of: {', '.join(get_args(Apply))}.")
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
        is_timm = has_model and not folder.read_info().model_name.startswith(OWN_MODEL)
        timm_folders += [parent / "timm"] if is_timm else []
    if (decisions or apply) and not tables:
        raise WinnowError("--decisions and --apply change only the label table. Add --labels FILE.csv.")
    decisions_file = locate(decisions) if decisions else None

    writers: dict[UPath, Writer] = {}
    if tables:
        reviewed = ReviewTable(LabelTable(folder), summary)
        corrections = _corrections(reviewed, decisions_file, apply)
        writers |= _table_writers(reviewed, corrections, tables)
    if timm_folders or onnx_files:
        from winnow.trainer.commands.export.model import write_onnx, write_timm  # loads torch

        writers |= dict.fromkeys(timm_folders, partial(write_timm, folder))
        writers |= dict.fromkeys(onnx_files, partial(write_onnx, folder))
    with staged(writers) as files:
        refuse_protected(files, folder, decisions_file)
        publish(files, own_folder, overwrite)
    if tables:
        log.info(account(reviewed, corrections))
    for target in writers:
        log.info("Wrote %s", target)
    return list(writers)


def _corrections(labels: ReviewTable, decisions_file: UPath | None, apply: Apply | None) -> Corrections:
    decisions = Decisions(labels)
    if decisions_file:
        _add_file(decisions, decisions_file, labels)
    if unused := len(decisions.by_key) - (decisions.decided != UNDECIDED).sum():
        log.warning(f"Left out {unused:,} decision(s) on images or classes that the run no longer has.")
    apply = apply or ("reviewed" if decisions.by_key or decisions_file else "confident")
    return correct(labels, decisions.decided, apply)


def _table_writers(
    labels: ReviewTable, corrections: Corrections, targets: list[UPath]
) -> dict[UPath, Writer]:
    writers: dict[UPath, Writer] = dict.fromkeys(
        targets, partial(write_labels, training_labels(labels, corrections))
    )
    beside = [target.with_name(f"{target.stem}-evaluation{target.suffix}") for target in targets]
    is_decided = corrections.by_reviewer[~labels.is_training]
    # An earlier export's table would go on showing decisions that have been taken back.
    if is_decided.any() or (len(is_decided) and any(map(exists, beside))):
        writers |= dict.fromkeys(beside, partial(write_labels, evaluation_labels(labels, corrections)))
    return writers


def _add_file(decisions: Decisions, file: UPath, labels: ReviewTable) -> None:
    change = new_decisions(read_decisions(file, labels), decisions, file.name)
    try:
        decisions.decide(change, file.name)
    except WinnowError as error:  # someone else's run may be read-only
        log.warning("%s The decisions hold for this export only, so keep %s.", error, file)
        decisions.suppose(change)


def _with_suffix(location: Location, *suffixes: str) -> UPath:
    path = locate(location)
    if path.suffix.lower() not in suffixes:
        raise WinnowError(f"{location}: the name must end in {' or '.join(suffixes)}.")
    return path
