"""`winnow evaluate`."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
from torch import nn

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset, Split, is_packed
from winnow.data_pipelines.loading.views import short_side_for
from winnow.data_pipelines.packing.classes import meaning
from winnow.data_pipelines.pixel_scale import PixelScale
from winnow.data_pipelines.sources.base import (
    Entry,
    Hints,
    LabelsFrom,
    Spool,
    class_name,
    named_split,
    some_of,
)
from winnow.data_pipelines.sources.detect import Data, images_folder, is_location, open_source
from winnow.data_pipelines.storage import Location, locate, write_file
from winnow.trainer.commands.predict.classifier import Classifier
from winnow.trainer.commands.predict.inputs import Inputs, PackedInputs, nothing_usable, scratch_spool
from winnow.trainer.commands.predict.unlabelled import is_table
from winnow.trainer.report.evaluation_page import render_evaluation
from winnow.trainer.runs.evaluation import TOP_K, Evaluation, measure
from winnow.trainer.runs.folder import RunFolder, RunInfo, write_json
from winnow.trainer.runs.learnt import StoredImages, was_learnt
from winnow.trainer.runs.own_files import refuse_changed, replacing

log = logging.getLogger("winnow")

_BY_PREFERENCE: tuple[Split, ...] = ("test", "val", "trusted", "train")


def evaluate(
    run: Location,
    source: Data,
    out: Location | None = None,
    *,
    split: Split | Literal["all"] | None = None,
    images: Location | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    labels_from: LabelsFrom | None = None,
    unlabelled: str | None = None,
    model: nn.Module | None = None,
) -> Evaluation:
    """Measure a run's model, and write evaluation.json and evaluation.html into the folder `out`.

    Of a source with splits, `split` is measured: by default the first of test, val, trusted and train.
    `model` is as for `predict`. The other options are those of `pack`.
    """
    if labels_from not in (None, *get_args(LabelsFrom)):
        raise WinnowError(f"--labels-from is one of {', '.join(get_args(LabelsFrom))}.")
    if out and locate(out).is_file():
        raise WinnowError(f"{out} is a file, and --out takes a folder.")
    files = [locate(out) / f"evaluation.{kind}" for kind in ("json", "html")] if out else []
    refuse_changed(*files)
    folder = RunFolder(run)
    info = folder.read_info()
    with scratch_spool() as spool:
        inputs = _open(
            source, Hints(label_column, None, split_column, images_folder(images), labels_from), spool
        )
        measured, inputs.entries = _one_split(inputs.name, _in_our_spelling(inputs, info, unlabelled), split)
        _require_shared_class(inputs, info)
        ranking = Classifier(folder, model).rank(inputs, TOP_K)
        if not ranking.entries:
            raise nothing_usable(inputs.name, "labelled image", ranking.left_out)
        keys, labels = [entry.key for entry in ranking.entries], [entry.label for entry in ranking.entries]
        result = measure(info.classes, keys, labels, ranking.classes, ranking.probabilities[:, 0])
        shown = inputs.read([ranking.entries[mistake.row] for mistake in result.mistakes], info)
    result.source = str(source) if is_location(source) else inputs.name
    result.split, result.left_out = measured, dict(ranking.left_out)
    digests = np.array(ranking.digests, np.uint64)
    stored = StoredImages(pa.chunked_array([keys], pa.large_string()), digests, *_packing(source, info))
    result.trained_on = None if (learnt := was_learnt(folder, stored)) is None else int(learnt.sum())
    _describe(result)
    if files:
        pictures = [None if isinstance(image, str) else image.content for image in shown]
        page = render_evaluation(folder.path.name, info, result, pictures)
        with replacing(files[0]), replacing(files[1]):
            write_json(files[0], result)
            write_file(files[1], page)
        log.info("See %s and %s", *reversed(files))
    return result


def _open(source: Data, hints: Hints, spool: Spool) -> Inputs:
    if is_location(source) and is_packed(source):
        if hints != Hints():
            raise WinnowError(f"{source} is packed already. Leave out the options for reading a source.")
        return PackedInputs(Dataset(source))
    opened = open_source(source, hints)  # only as a training source is it refused for lacking a named column
    if is_table(source) and (role := named_split(locate(source).name)):
        opened = open_source(source, replace(hints, role=role))  # an id may fit images in train/ and in test/
    entries = list(opened.entries(spool))
    for guess in sorted(opened.guesses):
        log.info(guess)
    return Inputs(opened.name, entries)


def _in_our_spelling(inputs: Inputs, info: RunInfo, unlabelled: str | None) -> list[Entry]:
    """Labels as the model spells them. An image that has none gets that as its problem."""
    blanks = ("", "-1", info.unlabelled or "")
    names = dict.fromkeys(map(meaning, blanks), "") | {meaning(name): name for name in info.classes}
    labels = dict.fromkeys(entry.label for entry in inputs.entries)
    if unlabelled:
        if (marker := meaning(class_name(str(unlabelled)))) not in map(meaning, labels):
            raise WinnowError(f"--unlabelled is '{unlabelled}', but no image has that label.")
        names[marker] = ""
    spelled = {label: names.get(meaning(label), label) for label in labels}
    return [
        entry._replace(
            label=spelled[entry.label], problem=entry.problem or ("" if spelled[entry.label] else "no label")
        )
        for entry in inputs.entries
    ]


def _one_split(name: str, entries: list[Entry], asked: str | None) -> tuple[str | None, list[Entry]]:
    """The split to measure and its entries. None, if the source has no splits."""
    found = {entry.split for entry in entries if entry.label}
    splits = [split for split in _BY_PREFERENCE if split in found]
    if asked not in (None, "all", *splits):
        has = f"only {', '.join(splits)}" if splits else "no splits"
        raise WinnowError(f"--split is {asked}, but {name} has {has}.")
    if not splits or asked == "all":
        return asked if splits else None, entries
    chosen = asked or splits[0]
    return chosen, [
        entry for entry in entries if (entry.split or "train") == chosen or not (entry.split or entry.label)
    ]


def _require_shared_class(inputs: Inputs, info: RunInfo) -> None:
    labels = {entry.label for entry in inputs.entries if not entry.problem}
    if labels and labels.isdisjoint(info.classes):
        raise WinnowError(
            f"{inputs.name} has the classes {some_of(sorted(labels))}, and the model has none of them: "
            f"it knows {some_of(info.classes)}. Name the classes as in training."
        )


def _packing(source: Data, info: RunInfo) -> tuple[int | None, PixelScale | None]:
    """The short side and pixel scale at which the source's images were read."""
    if is_location(source) and is_packed(source):
        manifest = Dataset(source).manifest
        return manifest.short_side, manifest.pixel_scale
    return info.short_side or short_side_for(info.image_size, info.crop_share), info.pixel_scale


def _describe(result: Evaluation) -> None:
    place = (
        f"the {result.split} split of {result.source}" if result.split in _BY_PREFERENCE else result.source
    )
    log.info(
        f"Accuracy {result.accuracy:.1%} (95% interval {result.accuracy_interval[0]:.1%} to "
        f"{result.accuracy_interval[1]:.1%}), balanced {result.balanced_accuracy:.1%}, "
        f"top-5 {result.top5_accuracy:.1%}, on {result.images:,} images of {place}."
    )
    if unknown := [score for score in result.classes if not score.is_known]:
        log.warning(
            f"{sum(score.images for score in unknown):,} images count as mistakes because the model lacks "
            f"their classes ({some_of([score.label for score in unknown])}). "
            f"On the others its accuracy is {result.known_class_accuracy:.1%}."
        )
    if result.trained_on:
        log.warning(f"{result.trained_on:,} of the images are in the training set, which flatters the model.")
    if reasons := Counter(reason.partition(":")[0] for reason in result.left_out.values()):
        commonest = "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common(3))
        log.warning(
            f"Left out {reasons.total():,} inputs ({commonest}), such as {next(iter(result.left_out))}."
        )
