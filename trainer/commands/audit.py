"""`winnow audit`."""

from collections.abc import Mapping
from typing import Any

from winnow.data_pipelines.sources.base import LabelsFrom
from winnow.data_pipelines.sources.detect import Data
from winnow.data_pipelines.storage import Location
from winnow.trainer.commands.train import train
from winnow.trainer.runs.folder import Summary


def audit(
    data: Data,
    out: Location,
    *,
    labels: Location | None = None,
    unlabelled: str | None = None,
    images: Location | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    labels_from: LabelsFrom | None = None,
    allow_losses: bool | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Summary | None:
    """Audit the labels with a frozen backbone, and train nothing. The arguments are those of `train`."""
    return train(
        data,
        out,
        labels=labels,
        unlabelled=unlabelled,
        images=images,
        label_column=label_column,
        split_column=split_column,
        group_column=group_column,
        labels_from=labels_from,
        allow_losses=allow_losses,
        settings={**(settings or {}), "audit_only": True},
    )
