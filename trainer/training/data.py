"""The samples of a run: packed if need be, then relabelled and made noisy as the recipe asks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128

from winnow.data_pipelines.errors import StorageError, WinnowError
from winnow.data_pipelines.index import (
    SPLITS,
    TRUTH_UNKNOWN,
    UNLABELLED,
    Dataset,
    Samples,
    Split,
    is_packed,
)
from winnow.data_pipelines.loading.reader import ShardReader
from winnow.data_pipelines.loading.views import short_side_for
from winnow.data_pipelines.packing.copying import copy_dataset
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.packing.sameness import SourceChanged
from winnow.data_pipelines.sources.detect import Data, open_source
from winnow.data_pipelines.sources.folders import holds_images_at_any_depth
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.storage import exists, is_local, locate
from winnow.trainer.config import SOURCE_OPTIONS, USUAL_CROP_SHARE, DataSettings, Recipe
from winnow.trainer.methods import trusted_per_class
from winnow.trainer.recipes.inherited import source_hints
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training.earlier_review import settled_ids
from winnow.trainer.training.groups import sample_groups
from winnow.trainer.training.hold_outs import lent_by_review, lent_by_val, with_val_from_train
from winnow.trainer.training.relabelling import inject_noise, relabel, without_class


@dataclass(frozen=True)
class RunData:
    dataset: Dataset
    classes: list[str]
    splits: dict[Split, Samples]  # their `truth` is blank, so that training cannot use it
    truth: NDArray[np.int32]  # of the training samples, for scoring the audit
    unlabelled: Samples  # training images without a label; not in `splits`
    unlabelled_name: str | None
    lent: NDArray[np.bool_]  # the images of `val` that stand in for a trusted split
    reviewed: Samples  # training images that do so too, because a reviewer settled their labels
    group_column: str | None
    groups_by_id: NDArray[np.int64]

    @property
    def train(self) -> Samples:
        return self.splits["train"]

    @property
    def trusted(self) -> Samples:
        return Samples.joined([self.splits["trusted"], self.splits["val"][self.lent], self.reviewed])

    @property
    def validation(self) -> Samples:
        """What chooses the best epoch: the images of `val` that no method learns from."""
        return self.splits["val"][~self.lent]

    @cached_property
    def everything(self) -> Samples:
        """The training samples, the unlabelled ones, and then the other splits."""
        return Samples.joined([self.train, self.unlabelled, *(self.splits[split] for split in SPLITS[1:])])

    @cached_property
    def split_numbers(self) -> NDArray[np.int64]:
        """For `everything`: positions in SPLITS."""
        sizes = [len(self.train) + len(self.unlabelled), *(len(self.splits[split]) for split in SPLITS[1:])]
        return np.repeat(np.arange(len(SPLITS)), sizes)

    @property
    def groups(self) -> NDArray[np.int64]:
        """For `everything`: a number that the images of one group share. Any other image has its own."""
        return self.groups_by_id[self.everything.id]

    def shares_a_group(self, split: Split) -> NDArray[np.bool_]:
        """For each image of the split, whether one of its group is trained on."""
        return np.isin(self.groups_by_id[self.splits[split].id], self.groups_by_id[self.train.id])

    def named(self, labels: NDArray[np.integer]) -> pa.Array:
        return pa.array([self.unlabelled_name, *self.classes], pa.string()).take(labels + 1)

    @property
    def fingerprint(self) -> str:
        digest = xxh3_128(self.dataset.manifest.fingerprint.encode())
        digest.update(self.train.id.tobytes())
        digest.update(self.train.label.tobytes())
        if self.group_column:
            digest.update(self.groups_by_id.tobytes())
        return digest.hexdigest()


def require_data(settings: DataSettings) -> None:
    if settings.path is None:
        raise WinnowError("Name the training images with --data, for example: --data photos/")
    if settings.layout and not exists(locate(settings.path)):
        raise WinnowError(
            f"There is no data at {locate(settings.path)}. Put this there, or name its place with --data:\n"
            f"{settings.layout}"
        )


def check_inputs(recipe: Recipe, run: RunFolder) -> None:
    """What can be said of the data and the labels without packing anything."""
    settings, source = recipe.data, str(recipe.data.path)
    _refuse_run_among_images(source, run)
    if _is_in_earlier_run(recipe) and is_packed(run.packed_data):
        source = str(run.packed_data)
    if not is_packed(source):
        open_source(source, source_hints(settings))
    elif settings.group_column:
        sample_groups(Dataset(source), settings.group_column)
    if settings.labels:
        read_labels(settings.labels)


def _is_in_earlier_run(recipe: Recipe) -> bool:
    """Such data is copied, so that the run can resume without the one that it started from."""
    earlier = recipe.model.start_from
    return earlier is not None and locate(str(recipe.data.path)) == RunFolder(earlier).packed_data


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
    classes, unlabelled_name = dataset.manifest.classes, dataset.manifest.unlabelled
    if recipe.data.labels:
        splits["train"] = relabel(splits["train"], dataset, recipe.data.labels)
    if recipe.data.unlabelled == "" and unlabelled_name:
        raise WinnowError(
            f"{dataset.folder} was packed with {unlabelled_name!r} as no label. "
            "To make that a class, give its source as --data, with a new --out."
        )
    if recipe.data.unlabelled:
        unlabelled_name, classes, splits = without_class(recipe.data.unlabelled, dataset.manifest, splits)
    unlabelled = splits["train"][splits["train"].label == UNLABELLED]
    splits = {split: samples[samples.label != UNLABELLED] for split, samples in splits.items()}
    chosen = recipe.data.group_column
    group_column = dataset.manifest.group_column if chosen is None else chosen or None
    groups = sample_groups(dataset, group_column)
    if recipe.data.val_share:
        splits = with_val_from_train(splits, groups, recipe.data.val_share, recipe.seed)
    if recipe.noise.kind != "none":
        classes, splits = inject_noise(classes, splits, recipe.noise, recipe.seed)
    if len(classes) < 2 or len(splits["train"]) < 2:
        raise WinnowError(
            f"Training needs at least two classes and two images; {recipe.data.path} has fewer."
        )
    blind = {
        split: replace(samples, truth=np.broadcast_to(np.int32(TRUTH_UNKNOWN), len(samples)))
        for split, samples in splits.items()
    }
    to_lend = 0 if len(splits["trusted"]) else trusted_per_class(recipe)
    lent, truth = lent_by_val(splits["val"], groups, to_lend, recipe.seed), splits["train"].truth
    settled = blind["train"][np.isin(blind["train"].id, settled_ids(recipe, dataset) if to_lend else [])]
    reviewed = lent_by_review(settled, len(classes), to_lend, recipe.seed)
    return RunData(
        dataset, classes, blind, truth, unlabelled, unlabelled_name, lent, reviewed, group_column, groups
    )


def open_or_pack(
    recipe: Recipe, run: RunFolder, held_data: Data = None, asked: Callable[[str], bool] = lambda key: True
) -> Dataset:
    """Only an image size that was `asked` for is refused, not one that an earlier run derived."""
    settings, source = recipe.data, str(recipe.data.path)
    _refuse_run_among_images(source, run)
    if held_data is not None:
        dataset = _pack_into_run(held_data, recipe, run)
    elif _is_in_earlier_run(recipe):
        dataset = copy_dataset(source, run.packed_data)
    else:
        dataset = Dataset(source) if is_packed(source) else _pack_into_run(source, recipe, run)
    stored = dataset.manifest.short_side
    for key, size in (("data", settings.image_size), ("audit", recipe.audit.image_size)):
        if stored and size and size > stored and asked(f"{key}.image_size"):
            needed = math.ceil(size / (settings.crop_share or USUAL_CROP_SHARE))
            raise WinnowError(
                f"{key}.image_size is {size}, but {source} was packed at {stored} px. "
                f"Pack it again with --short-side {needed}."
            )
    return dataset


def packing_side(recipe: Recipe) -> int:
    data = recipe.data
    return max(
        short_side_for(data.image_size or 0, data.crop_share or USUAL_CROP_SHARE),
        recipe.audit.image_size or 0,
    )


def _pack_options(recipe: Recipe, run: RunFolder) -> dict[str, Any]:
    """A run that has begun reads its source as it did then, unless the command says otherwise."""
    saved, side = {}, None
    if run.has_results():
        saved, side = run.read_config().get("data", {}), run.read_info().packing_side
    options = {"short_side": side or packing_side(recipe)}
    for name in (*SOURCE_OPTIONS, "unlabelled", "group_column"):
        value = getattr(recipe.data, name)
        options[name] = saved.get(name, value) if value in (None, False) else value
    return options


def _pack_into_run(source: Data, recipe: Recipe, run: RunFolder) -> Dataset:
    packed, options = run.packed_data, _pack_options(recipe, run)
    try:
        return pack(source, packed, **options)
    except StorageError:
        raise
    except WinnowError as error:
        if not (run.has_results() and is_packed(packed)):
            raise
        # The run's checkpoints fit only this copy, so it must not be deleted.
        Dataset(packed)
        raise WinnowError(
            f"{error.cause if isinstance(error, SourceChanged) else error}\n"
            f"To go on with the images that the run began with, use --data {packed}. "
            "To start anew, choose another --out."
        ) from error
