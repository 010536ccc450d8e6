"""The page of `winnow evaluate`."""

import base64
import io
from collections.abc import Sequence

from PIL import Image

from winnow.trainer.report.pictures import THUMBNAIL_SIDE, encode_within
from winnow.trainer.report.rendering import render
from winnow.trainer.runs.evaluation import Evaluation
from winnow.trainer.runs.folder import RunInfo

PICTURE_BYTES = 12_000


def render_evaluation(
    name: str, info: RunInfo, evaluation: Evaluation, pictures: Sequence[bytes | None]
) -> bytes:
    """`pictures` has the encoded image of each of the evaluation's mistakes."""
    urls = [_data_url(picture) if picture else None for picture in pictures]
    return render("evaluation.html", name=name, info=info, evaluation=evaluation, pictures=urls)


def _data_url(encoded: bytes) -> str:
    image = Image.open(io.BytesIO(encoded)).convert("RGB")
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return f"data:image/jpeg;base64,{base64.b64encode(encode_within(image, PICTURE_BYTES)).decode()}"
