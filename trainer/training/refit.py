"""Judging a finished run's labels again from its kept features, with a reviewer's decisions as the truth."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.audit.evidence import NONE
from winnow.trainer.audit.label_audit import NOT_JUDGED, TRAINING, Samples, audit_features
from winnow.trainer.audit.verdicts import judge, verdict_columns
from winnow.trainer.runs.folder import RunFolder, reading
from winnow.trainer.runs.label_table import LabelTable
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.groups import joined_groups, sample_groups
from winnow.trainer.training.kept_features import (
    ImageFeatures,
    features_of_run,
)


def refit(run: RunFolder, decided: Mapping[str, str | None]) -> pa.Table:
    """labels.parquet, judged anew. `decided` has a class for some keys, or None for an image of none."""
    labels, ranks = LabelTable(run), Ranks.alone()
    found, classes = _kept_features(labels), labels.info.classes
    numbers = {name: number for number, name in enumerate(classes)}
    rows = labels.rows_of(list(decided))
    known, sets = np.full(len(labels), -1), np.where(found.present, TRAINING, NOT_JUDGED)
    known[rows] = [-1 if name is None else numbers[name] for name in decided.values()]
    # These teach nothing: an image may be dropped for its blur, and still look like its class.
    dropped = rows[known[rows] < 0]
    sets[dropped] = NOT_JUDGED
    # A reviewer's class for an unlabelled image is its label from now on.
    given = np.where(labels.unlabelled, known, labels.given)
    columns = [given, sets, copies := _copy_groups(labels), known]
    if (group_column := labels.info.group_column) and labels.dataset:
        columns.append(joined_groups(copies, sample_groups(labels.dataset, group_column)[labels.sample_id]))
    samples = Samples(*(torch.tensor(column, device=ranks.device).long() for column in columns))
    audit = audit_features(found.features, samples, len(classes), ranks)
    if not audit.can_judge:
        raise WinnowError("Even with your decisions, the features predict the labels no better than chance.")
    audit.posterior.probabilities[dropped] = 0
    audit.posterior.probabilities[dropped, NONE] = 1
    verdicts = judge(audit.posterior, given)
    table = labels.table
    for name, column in verdict_columns(verdicts, table["given_label"], pa.array(classes)).items():
        table = table.set_column(table.column_names.index(name), name, [column])
    return table


def _kept_features(labels: LabelTable) -> ImageFeatures:
    run = labels.run
    if not (dataset := labels.dataset):
        raise WinnowError(f"A refit needs the run's data set. Put it back at {labels.info.dataset}.")
    found = features_of_run(run, dataset.samples().digest[labels.sample_id])
    # Only the images that were damaged in the run lack features, and those have no loss either.
    if (~found.present & np.isfinite(labels.loss)).any() or not found.present.any():
        raise WinnowError(
            f"A refit needs the features in {run.kept_features}, which are missing or damaged. "
            "Export the labels, then judge them with `winnow audit --labels` and a new --out."
        )
    return found


def _copy_groups(labels: LabelTable) -> np.ndarray:
    with reading(labels.run.duplicates):
        copies = read_parquet(labels.run.duplicates)
    rows, groups = labels.rows_of(copies["key"].to_pylist()), np.arange(len(labels))
    groups[rows[rows >= 0]] = len(labels) + copies["group"].to_numpy()[rows >= 0]
    return groups
