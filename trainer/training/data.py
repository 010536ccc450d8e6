"""The samples of a run: packed if need be, then relabelled and made noisy as the recipe asks."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import (
    SPLITS,
    TRUTH_NO_CLASS,
    TRUTH_OTHER,
    TRUTH_UNKNOWN,
    Dataset,
    Samples,
    Split,
    is_packed,
)
from winnow.data_pipelines.loading.noise import confusion_map, corrupt
from winnow.data_pipelines.loading.reader import ShardReader
from winnow.data_pipelines.loading.views import short_side_for
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.randomness import keyed_rng
from winnow.data_pipelines.sources.base import Columns
from winnow.data_pipelines.sources.detect import open_source
from winnow.data_pipelines.sources.folders import holds_images_at_any_depth
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.storage import exists, is_local, locate
from winnow.trainer.config import DataSettings, NoiseSettings, Recipe
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.ranks import Ranks

log = logging.getLogger("winnow")


@dataclass(frozen=True)
class RunData:
    dataset: Dataset
    classes: list[str]
    splits: dict[Split, Samples]  # their `truth` is blank, so that training cannot use it
    truth: NDArray[np.int32]  # of the training samples, for scoring the audit

    @property
    def train(self) -> Samples:
        return self.splits["train"]

    @property
    def fingerprint(self) -> str:
        digest = xxh3_128(self.dataset.manifest.fingerprint.encode())
        digest.update(self.train.id.tobytes())
        digest.update(self.train.label.tobytes())
        return digest.hexdigest()


def require_data(settings: DataSettings) -> None:
    if settings.path is None:
        raise WinnowError("Name the training images with --data, for example: --data photos/")
    if settings.layout and not exists(locate(settings.path)):
        raise WinnowError(
            f"There is no data at {locate(settings.path)}. Put this there, or name its place with --data:\n"
            f"{settings.layout}"
        )


def check_inputs(settings: DataSettings, run: RunFolder) -> None:
    """What can be said of the data and the labels without packing anything."""
    source = str(settings.path)
    _refuse_run_among_images(source, run)
    if not is_packed(source):
        open_source(source, Columns())
    if settings.labels:
        read_labels(settings.labels)


def _refuse_run_among_images(source: str, run: RunFolder) -> None:
    """Sources are read without Winnow's own folders, so a run would hide the images beside it."""
    data, out = locate(source), run.path
    is_inside = is_local(out) and out.is_relative_to(data) and out.is_dir()
    if out == data or (is_inside and holds_images_at_any_depth(Path(str(out)))):
        raise WinnowError(f"{out} holds the data. Give --out a folder of its own, such as {out / 'run'}")


def damage_limit(samples: int, settings: DataSettings) -> float:
    return max(1, settings.max_damaged_share * samples)


def check_damage(damaged: int, samples: int, settings: DataSettings) -> None:
    if damaged > damage_limit(samples, settings):
        raise WinnowError(
            f"{damaged} images are damaged, more than data.max_damaged_share allows. "
            "Restore the shards named above, then run the same command again."
        )


def load_data(dataset: Dataset, recipe: Recipe) -> RunData:
    splits = {split: dataset.samples(split) for split in SPLITS}
    reader = ShardReader(dataset)
    for samples in splits.values():
        reader.check_shards(samples)
    classes = dataset.manifest.classes
    if recipe.data.labels:
        splits["train"] = _relabel(splits["train"], dataset, recipe.data.labels)
    if recipe.noise.kind != "none":
        classes, splits = _inject_noise(classes, splits, recipe.noise, recipe.seed)
    if len(classes) < 2 or len(splits["train"]) < 2:
        raise WinnowError(
            f"Training needs at least two classes and two images; {recipe.data.path} has fewer."
        )
    blind = {
        split: replace(samples, truth=np.broadcast_to(np.int32(TRUTH_UNKNOWN), len(samples)))
        for split, samples in splits.items()
    }
    return RunData(dataset, classes, blind, splits["train"].truth)


def open_or_pack(settings: DataSettings, run: RunFolder) -> Dataset:
    source = str(settings.path)
    _refuse_run_among_images(source, run)
    if is_packed(source):
        dataset = Dataset(source)
    else:
        short_side = short_side_for(settings.image_size or 0, settings.crop_share)
        dataset = pack(source, run.packed_data, short_side=short_side)
    stored = dataset.manifest.short_side
    if stored and settings.image_size and settings.image_size > stored:
        raise WinnowError(
            f"data.image_size is {settings.image_size}, but {source} was packed at {stored} px. "
            f"Pack it again with --short-side {math.ceil(settings.image_size / settings.crop_share)}."
        )
    return dataset


def _relabel(train: Samples, dataset: Dataset, table: str) -> Samples:
    all_keys = cache(lambda: set(dataset.keys.to_pylist()))  # only oddly spelled cells need it
    labels = read_labels(table, is_key=lambda cell: cell in all_keys())
    if not labels:
        raise WinnowError(f"{table} has no rows. Add a key and a label for each image to change.")
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(dataset.manifest.classes)}
    numbers[None] = -1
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
        changed, dropped = ((label != train.label) & (label >= 0)).sum(), (label < 0).sum()
        log.info("%s changes %d training labels and drops %d images.", table, changed, dropped)
        if ignored := len(labels) - (listed >= 0).sum():
            log.warning(
                "Ignored %d of its rows: --labels leaves val, test and trusted images alone.", ignored
            )
    # "Wrong" was said of the old label.
    truth = np.where((train.truth == TRUTH_OTHER) & (label != train.label), TRUTH_UNKNOWN, train.truth)
    return replace(train, label=label, truth=truth)[label >= 0]


def _inject_noise(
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
