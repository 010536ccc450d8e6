"""`winnow.find_label_issues`: the audit, for features that the caller brings."""

import logging
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import ArrayLike

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.audit.copies import copy_groups
from winnow.trainer.audit.features import Features
from winnow.trainer.audit.label_audit import NOT_JUDGED, TRAINING, Samples, audit_features
from winnow.trainer.audit.verdicts import judge, verdict_columns
from winnow.trainer.models.feature_file import CHUNK_ROWS
from winnow.trainer.runtime.ranks import Ranks

log = logging.getLogger("winnow")

_NARROW = 16  # features


def find_label_issues(features: ArrayLike, labels: ArrayLike, *, unlabelled: object = None) -> pa.Table:
    """A table like labels.parquet, with a row for each row of `features`, whose number is its `key`.

    `labels` are names or numbers. A row whose label is None, NaN or `unlabelled` only gets a suggestion.
    By default -1 beside two other classes is unlabelled too. Rows that share a `copy_group` are near copies.
    """
    matrix, given = _matrix(features), _labels(labels)
    if len(given) != len(matrix):
        raise WinnowError(f"There are {len(matrix):,} rows of features, but {len(given):,} labels.")
    names = sorted(given.unique().drop_null().to_pylist())
    if unlabelled is not None and unlabelled not in names:
        raise WinnowError(f"unlabelled is {unlabelled!r}, but no row has that label.")
    if unlabelled is None and len(names) > 2 and names[0] == -1 and names[1] >= 0:
        unlabelled = -1
    classes = pa.array([name for name in names if name != unlabelled], given.type)
    if len(classes) < 2:
        raise WinnowError(f"The labels must hold at least two classes, not {len(classes)}.")
    numbers, ranks = pc.index_in(given, classes).fill_null(-1).to_numpy(), Ranks.alone()

    is_narrow = matrix.shape[1] < _NARROW
    matrix = _on_a_sphere(matrix) if is_narrow else matrix
    # A row of zeros has no direction, and is what a failed extraction usually leaves.
    usable = torch.from_numpy(np.any(matrix, axis=1)).to(ranks.device)
    # In a few dimensions, different images lie as near to each other as copies do.
    groups = copy_groups(matrix, usable.nonzero()[: 0 if is_narrow else None, 0], ranks)
    samples = Samples(
        torch.tensor(numbers, device=ranks.device).long(), torch.where(usable, TRAINING, NOT_JUDGED), groups
    )
    audit = audit_features(matrix, samples, len(classes), ranks)
    if not audit.can_judge:
        log.warning("Cannot tell which labels are wrong: the features predict them no better than chance.")
    for alike in audit.same_classes:
        log.warning("%s look like one class.", " and ".join(map(repr, classes.take(alike).to_pylist())))
    return pa.table(
        {
            "key": np.arange(len(given)),
            **verdict_columns(judge(audit.posterior, numbers), given, classes),
            "loss": audit.posterior.loss.cpu().numpy(),
            "copy_group": groups.cpu().numpy(),
        }
    )


def _as_array(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return values


def _matrix(features: ArrayLike) -> Features:
    expected = "features must be numbers of the shape [images, width]"
    try:
        matrix = np.asarray(_as_array(features))
    except ValueError as error:
        raise WinnowError(f"{expected}, but its rows differ in length.") from error
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "biuf":
        raise WinnowError(f"{expected}, not {matrix.dtype} of the shape {list(matrix.shape)}.")
    for start in range(0, len(matrix), CHUNK_ROWS):
        if not (finite := np.isfinite(matrix[start : start + CHUNK_ROWS]).all(axis=1)).all():
            raise WinnowError(f"Row {start + finite.argmin()} of the features holds NaN or an infinity.")
    return matrix


def _on_a_sphere(matrix: Features) -> Features:
    """The audit compares directions. With a constant beside them, those also show each point's distance."""
    centred = matrix - matrix.mean(axis=0, dtype=np.float32)
    radius = np.sqrt(np.square(centred).sum(axis=1).mean())
    return np.column_stack([centred, np.full(len(matrix), radius)])


def _labels(labels: ArrayLike) -> pa.Array:
    try:
        given = pa.array(_as_array(labels), from_pandas=True)
    except (pa.ArrowException, TypeError) as error:
        raise WinnowError(f"labels must be one name or one number for each image ({error}).") from error
    if isinstance(given, pa.ChunkedArray):
        given = given.combine_chunks()
    if pa.types.is_nested(given.type):
        raise WinnowError("labels must be one name or one number for each image, not a list.")
    return given.dictionary_decode() if pa.types.is_dictionary(given.type) else given
