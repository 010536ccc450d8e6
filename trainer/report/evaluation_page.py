"""The page of `winnow evaluate`, and the same measures for a run's report."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from winnow.data_pipelines.storage import exists, read_file
from winnow.trainer.report.pictures import THUMBNAIL_SIDE, Pictures, encode_within
from winnow.trainer.report.rendering import render
from winnow.trainer.runs.evaluation import Evaluation
from winnow.trainer.runs.folder import RunInfo, reading
from winnow.trainer.runs.label_table import LabelTable

_PICTURE_BYTES = 12_000


def render_evaluation(
    name: str, info: RunInfo, evaluation: Evaluation, pictures: Sequence[bytes | None]
) -> bytes:
    """`pictures` has the encoded image of each of the evaluation's mistakes."""
    urls = [_data_url(picture) if picture else None for picture in pictures]
    return render("evaluation.html", name=name, info=info, evaluation=evaluation, pictures=urls)


def measures_on_test_split(labels: LabelTable) -> dict[str, Any] | None:
    """None for an audit, a run with no test split, and a run of 0.1.0."""
    if not exists(file := labels.run.test_evaluation):
        return None
    with reading(file):
        evaluation = Evaluation.model_validate_json(read_file(file))
    urls: dict[str, str] = {}
    if dataset := labels.dataset:
        ids = dataset.samples("test").id
        id_of = dict(zip(dataset.keys.take(ids).to_pylist(), ids.tolist(), strict=True))
        key_of = {id_of[mistake.key]: mistake.key for mistake in evaluation.mistakes if mistake.key in id_of}
        pictures = Pictures(dataset).data_urls(list(key_of), _PICTURE_BYTES)
        urls = {key_of[sample_id]: url for sample_id, url in pictures.items()}
    return {"evaluation": evaluation, "pictures": [urls.get(mistake.key) for mistake in evaluation.mistakes]}


def _data_url(encoded: bytes) -> str:
    image = Image.open(io.BytesIO(encoded)).convert("RGB")
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return f"data:image/jpeg;base64,{base64.b64encode(encode_within(image, _PICTURE_BYTES)).decode()}"
