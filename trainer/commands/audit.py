"""`winnow audit`."""

from collections.abc import Mapping
from typing import Any

from winnow.data_pipelines.storage import Location
from winnow.trainer.commands.train import train
from winnow.trainer.runs.folder import Summary


def audit(
    data: Location,
    out: Location,
    *,
    labels: Location | None = None,
    unlabelled: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Summary | None:
    """Audit the labels with a frozen backbone, and train nothing."""
    return train(
        data, out, labels=labels, unlabelled=unlabelled, settings={**(settings or {}), "audit_only": True}
    )
