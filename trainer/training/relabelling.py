"""One run's changes to the labels: a table of new ones, a class that means none, injected noise."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import (
    TRUTH_NO_CLASS,
    TRUTH_OTHER,
    TRUTH_UNKNOWN,
    UNLABELLED,
    Dataset,
    Manifest,
    Samples,
    Split,
)
from winnow.data_pipelines.loading.noise import confusion_map, corrupt
from winnow.data_pipelines.packing.classes import meaning, spelt_as
from winnow.data_pipelines.randomness import keyed_rng
from winnow.data_pipelines.sources.base import class_name
from winnow.data_pipelines.sources.table import read_labels
from winnow.trainer.config import NoiseSettings
from winnow.trainer.runtime.ranks import Ranks

log = logging.getLogger("winnow")

_DROPPED = -2


def relabel(train: Samples, dataset: Dataset, table: str) -> Samples:
    all_keys = cache(lambda: set(dataset.keys.to_pylist()))  # only oddly spelled cells need it
    labels = read_labels(table, is_key=lambda cell: cell in all_keys())
    if not labels:
        raise WinnowError(f"{table} has no rows. Add a key and a label for each image to change.")
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(dataset.manifest.classes)}
    numbers |= {dataset.manifest.unlabelled: UNLABELLED, None: _DROPPED}
    keys = pa.array(labels.keys(), pa.large_string())
    if strangers := keys.filter(pc.invert(pc.is_in(keys, dataset.keys))).to_pylist():
        raise WinnowError(
            f"{table} has {len(strangers)} keys that the data set lacks, such as {strangers[0]!r}. "
            f"Its keys look like {dataset.keys[0].as_py()!r}."
        )
    for key, name in labels.items():
        if name not in numbers:
            raise WinnowError(f"{table} labels {key!r} as {name!r}, which is not a class of the data set.")
    listed = pc.index_in(dataset.keys.take(train.id), keys).fill_null(-1).to_numpy()
    new_labels = np.array([numbers[name] for name in labels.values()], dtype=np.int32)
    label = np.where(listed >= 0, new_labels[listed], train.label)
    if Ranks.current().is_leader:
        changed, dropped = ((label != train.label) & (label != _DROPPED)).sum(), (label == _DROPPED).sum()
        log.info("%s changes %d training labels and drops %d images.", table, changed, dropped)
        if ignored := len(labels) - (listed >= 0).sum():
            log.warning(
                "Ignored %d of its rows: --labels leaves val, test and trusted images alone.", ignored
            )
    # "Wrong" was said of the old label.
    truth = np.where((train.truth == TRUTH_OTHER) & (label != train.label), TRUTH_UNKNOWN, train.truth)
    return replace(train, label=label, truth=truth)[label != _DROPPED]


def without_class(
    asked: str, manifest: Manifest, splits: dict[Split, Samples]
) -> tuple[str, list[str], dict[Split, Samples]]:
    """Makes one class's images unlabelled. Returns that class as it is spelt, and the others."""
    classes, already = manifest.classes, manifest.unlabelled
    if already is not None:
        if meaning(already) != meaning(class_name(asked)):
            raise WinnowError(
                f"--unlabelled is {asked!r}, but the data set's unlabelled images "
                f"are those labelled {already!r}. Give both the same label."
            )
        return already, classes, splits
    number = classes.index(spelt_as(asked, classes))

    def renumbered(labels: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.where(labels == number, UNLABELLED, labels - (labels > number))

    splits = {
        split: replace(samples, label=renumbered(samples.label), truth=renumbered(samples.truth))
        for split, samples in splits.items()
    }
    return classes[number], [name for name in classes if name != classes[number]], splits


def inject_noise(
    classes: list[str], splits: dict[Split, Samples], noise: NoiseSettings, seed: int
) -> tuple[list[str], dict[Split, Samples]]:
    held_out = noise.held_out_classes or (max(1, len(classes) // 5) if noise.kind == "open-set" else 0)
    kept = len(classes) - held_out
    if kept < 2:
        raise WinnowError(f"Holding out {held_out} of {len(classes)} classes leaves fewer than two.")
    train, rng = splits["train"], keyed_rng("noise", seed)
    inside = train.label < kept
    label = rng.integers(kept, size=len(train), dtype=np.int32)
    confusions = confusion_map(classes[:kept], noise.pairs)
    label[inside] = corrupt(train.label[inside], noise.kind, noise.rate, confusions, rng)
    truth = np.where(train.truth == TRUTH_UNKNOWN, train.label, train.truth)
    noisy = replace(train, label=label, truth=np.where(truth >= kept, TRUTH_NO_CLASS, truth))
    return classes[:kept], {split: samples[samples.label < kept] for split, samples in splits.items()} | {
        "train": noisy
    }
