"""`winnow predict`."""

import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.images import PreparedImage, UnusableImage, prepare_image
from winnow.data_pipelines.index import is_packed
from winnow.data_pipelines.loading.decoders import make_decoder
from winnow.data_pipelines.loading.views import CENTRAL, Framing, short_side_for
from winnow.data_pipelines.prefetch import map_ahead
from winnow.data_pipelines.sources import table
from winnow.data_pipelines.sources.folders import list_images
from winnow.data_pipelines.storage import Location, exists, locate, read_file
from winnow.data_pipelines.tables import write_csv
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.models.network import Network
from winnow.trainer.models.weights import load_delivered_model
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.device import autocast, inference_batch_size, use_bf16
from winnow.trainer.runtime.ranks import Ranks

log = logging.getLogger("winnow")

_HEADER = ("key", "label", "probability")


def predict(run: Location, images: Location, out: Location | None = None) -> list[tuple[str, str, float]]:
    """(key, label, probability) for each image. Unusable files are named and left out."""
    target = locate(out) if out else None
    if target and exists(target) and not read_file(target).startswith(",".join(_HEADER).encode()):
        raise WinnowError(f"{target} holds something other than predictions. Choose another --out.")
    if target and target.suffix.lower() != ".csv":
        raise WinnowError(f"{target}: the name must end in .csv.")
    source = locate(images)
    is_table = source.suffix.lower() in table.SUFFIXES and not source.is_dir()
    if is_table or is_packed(source):
        kind = "a table" if is_table else "a packed data set"
        raise WinnowError(f"{images} is {kind}. `winnow predict` takes an image, or a folder of images.")
    folder, ranks = RunFolder(run), Ranks.current()
    info, device = folder.read_info(), ranks.device
    network = Network(load_delivered_model(folder)).to(device).eval()
    network.to(memory_format=torch.channels_last)
    decoder = make_decoder(None, device, ranks.cores)
    framing = Framing(info.image_size, info.crop_share)
    short_side = info.short_side or short_side_for(info.image_size, info.crop_share)
    bf16 = use_bf16(RuntimeSettings(), device)
    files = list(list_images(images))
    size = inference_batch_size(info.image_size, device)
    batches = [dict(files[first : first + size]) for first in range(0, len(files), size)]

    def prepare(path: Path) -> PreparedImage | None:
        try:
            return prepare_image(path.read_bytes(), short_side)  # just as `pack` would
        except (UnusableImage, OSError) as error:
            log.warning("Left out %s: %s", path, error)
            return None

    predictions: list[tuple[str, str, float]] = []
    with ThreadPoolExecutor(ranks.cores) as pool:
        prepared = map_ahead(lambda batch: list(pool.map(prepare, batch.values())), batches, depth=1)
        for keys, batch in zip(
            batches, tqdm(prepared, "predicting", len(batches), leave=False, disable=None), strict=True
        ):
            usable = {key: image for key, image in zip(keys, batch, strict=True) if image}
            if not usable:
                continue
            padded = list(islice(cycle(usable.values()), len(keys)))  # DALI starts anew for each length
            width, height = np.array([(image.width, image.height) for image in padded]).T
            encoded = [memoryview(image.content) for image in padded]
            pixels = decoder(encoded, framing.boxes(width, height, CENTRAL), info.image_size)[
                0, : len(usable)
            ]
            with torch.inference_mode(), autocast(device, bf16):
                probabilities, classes = network(pixels.permute(0, 3, 1, 2))[1].softmax(dim=1).max(dim=1)
            labels = [info.classes[number] for number in classes.tolist()]
            predictions += zip(
                usable, labels, (round(value, 6) for value in probabilities.tolist()), strict=True
            )
    if not predictions:
        raise WinnowError(f"There is no usable image in {images}.")
    if target:
        write_csv(target, _HEADER, predictions)
        log.info("Wrote %s predictions to %s", f"{len(predictions):,}", target)
    return predictions
