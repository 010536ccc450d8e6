"""The file of a reviewer's decisions: `report/assets/review.js` writes it and `winnow export` applies it."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import exists, read_file
from winnow.trainer.runs.label_table import LabelTable

FORMAT_VERSION = 1


class Decision(BaseModel):
    key: str
    decision: Literal["accept", "reject"]


class Decisions(BaseModel):
    format_version: int
    run: str  # the fingerprint of the label table that was reviewed
    decisions: list[Decision]


def read_rejections(path: UPath, labels: LabelTable) -> NDArray[np.bool_]:
    """For each row of the label table, whether the reviewer rejected its suggestion."""
    remedy = 'Use the file from "Download decisions" in this run\'s report.html.'
    if not exists(path):
        raise WinnowError(f"{path} does not exist. {remedy}")
    try:
        review = Decisions.model_validate_json(read_file(path))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the file"
        raise WinnowError(f"{path} holds no valid decisions ({where}: {problem['msg']}). {remedy}") from error
    if review.format_version > FORMAT_VERSION:
        raise WinnowError(f"{path} was written by a newer Winnow. Upgrade Winnow to open it.")
    if review.run != labels.fingerprint:
        raise WinnowError(
            f"{path} holds decisions for another run, or an earlier result of this one. {remedy}"
        )

    keys = pa.array([entry.key for entry in review.decisions], pa.large_string())
    if unknown := keys.filter(pc.invert(pc.is_in(keys, labels.keys.combine_chunks()))).to_pylist():
        raise WinnowError(
            f"{path} names {len(unknown):,} image(s) that the run lacks, such as {unknown[0]!r}. {remedy}"
        )
    rejected = pa.array([entry.key for entry in review.decisions if entry.decision == "reject"], keys.type)
    return pc.is_in(labels.keys, rejected).to_numpy()
