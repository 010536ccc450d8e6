"""`winnow predict`."""

import logging

from torch import nn

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.base import Hints
from winnow.data_pipelines.sources.detect import Data, images_folder
from winnow.data_pipelines.storage import Location, exists, locate, read_file
from winnow.data_pipelines.tables import write_csv
from winnow.trainer.commands.predict.classifier import Classifier
from winnow.trainer.commands.predict.inputs import nothing_usable, scratch_spool
from winnow.trainer.commands.predict.unlabelled import open_images
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.own_files import refuse_changed, replacing

log = logging.getLogger("winnow")

HEADER = ("key", "label", "probability")


def predict(
    run: Location,
    images: Data,
    out: Location | None = None,
    *,
    top_k: int = 1,
    image_folder: Location | None = None,
    model: nn.Module | None = None,
) -> list[tuple[str, str, float]]:
    """(key, label, probability) for each image's `top_k` likeliest classes, the likeliest first.

    `images` is one image, a folder, a list of those, or any source, with or without labels.
    `image_folder` says where a table's images are. Unusable files are named and left out.
    `model` is the module, if the run trained one of the user's own.
    """
    if top_k < 1:
        raise WinnowError("--top-k must be at least 1.")
    target = locate(out) if out else None
    if target:
        if exists(target) and not read_file(target).startswith(",".join(HEADER).encode()):
            raise WinnowError(f"{target} holds something other than predictions. Choose another --out.")
        if target.suffix.lower() != ".csv":
            raise WinnowError(f"{target}: the name must end in .csv.")
        refuse_changed(target)
    with scratch_spool() as spool:
        inputs = open_images(images, Hints(images=images_folder(image_folder)), spool)
        classifier = Classifier(RunFolder(run), model)
        classifier.match_export()
        ranking = classifier.rank(inputs, top_k)
    if not ranking.entries:
        raise nothing_usable(inputs.name, "image", ranking.left_out)
    for key, reason in ranking.left_out:
        log.warning("Left out %s: %s", key, reason)
    names = classifier.info.classes
    predictions = [
        (entry.key, names[number], round(probability, 6))
        for entry, numbers, probabilities in zip(
            ranking.entries, ranking.classes, ranking.probabilities, strict=True
        )
        for number, probability in zip(numbers.tolist(), probabilities.tolist(), strict=True)
    ]
    if target:
        with replacing(target):
            write_csv(target, HEADER, predictions)
        log.info("Wrote predictions for %s images to %s", f"{len(ranking.entries):,}", target)
    return predictions
