"""Turn users' files into a packed data set: shuffled WebDataset shards and their index."""

import logging
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm
from xxhash import xxh3_64_hexdigest

from winnow.data_pipelines.cores import usable_cores
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import (
    COLUMNS_FILE,
    FORMAT_VERSION,
    INDEX_FILE,
    INDEX_SCHEMA,
    MANIFEST_FILE,
    SPLITS,
    TRUTH_NO_CLASS,
    UNLABELLED,
    Dataset,
    Manifest,
    Shard,
    Split,
    fingerprint_rows,
)
from winnow.data_pipelines.packing.classes import renumbered
from winnow.data_pipelines.packing.fingerprints import SourceStamp, stamp_sources
from winnow.data_pipelines.packing.folder import REJECTED_FILE, PackFolder, shard_name
from winnow.data_pipelines.packing.listing import (
    Listing,
    Sources,
    list_sources,
    no_images_error,
)
from winnow.data_pipelines.packing.losses import Loss, refuse_copied_folder, refuse_heavy_losses
from winnow.data_pipelines.packing.sameness import require_made_from
from winnow.data_pipelines.packing.scaling import MeasuredScale
from winnow.data_pipelines.packing.shard_writer import (
    Examined,
    build_shard,
    examine,
    in_threads,
    relabelled,
)
from winnow.data_pipelines.sources.base import Hints, LabelsFrom, Source, Spool, some_of
from winnow.data_pipelines.sources.detect import Data, images_folder, is_location, open_source
from winnow.data_pipelines.sources.groups import group_numbers
from winnow.data_pipelines.storage import Location, locate, read_file, with_retries, write_file
from winnow.data_pipelines.tables import write_csv, write_parquet

SHARD_BYTES = 64 * 1024 * 1024
SHARD_SAMPLES = 4096
# More threads than this only queue for the interpreter lock.
_MAX_DEFAULT_WORKERS = 16

log = logging.getLogger("winnow")


class _Part(NamedTuple):
    """The rows of the listing that go into one shard."""

    shard: str
    start: int
    length: int


class _Options(NamedTuple):
    unlabelled: str | None
    group_column: str | None
    allow_losses: bool
    short_side: int
    workers: int


def pack(
    source: Data,
    out: Location,
    *,
    test: Data | None = None,
    val: Data | None = None,
    trusted: Data | None = None,
    images: Location | None = None,
    label_column: str | None = None,
    truth_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    labels_from: LabelsFrom | None = None,
    unlabelled: str | None = None,
    allow_losses: bool = False,
    short_side: int = 256,
    workers: int | None = None,
) -> Dataset:
    """Pack `source` into `out`, or finish doing so, or check that it was done. Any number of processes may.

    Images whose shorter side exceeds `short_side` are stored at that size; 0 keeps every size.
    Images with the label `unlabelled` are kept without one. By default that is -1, beside two other classes.
    Runs keep the images that share a value of `group_column` on one side of every hold-out.
    """
    if short_side < 0:
        raise WinnowError("--short-side is a number of pixels, or 0 to keep every image's size.")
    if workers is None:
        workers = min(usable_cores(), _MAX_DEFAULT_WORKERS)
    if workers < 1:
        raise WinnowError("--workers must be at least 1.")
    if labels_from not in (None, *get_args(LabelsFrom)):
        raise WinnowError(f"--labels-from is one of {', '.join(get_args(LabelsFrom))}.")
    unlabelled = None if unlabelled is None else str(unlabelled)
    given: dict[Split, Data] = {"train": source, "val": val, "test": test, "trusted": trusted}
    hints = Hints(label_column, truth_column, split_column, images_folder(images), labels_from, group_column)
    # The other options show in the listing. Stamps of 0.1.0 have the first three only.
    stamped: tuple[object, ...] = (
        short_side,
        label_column,
        truth_column,
        *([] if unlabelled is None else [unlabelled]),
    )
    stamped += (f"groups: {group_column}",) if group_column else ()
    options = _Options(unlabelled, group_column or None, allow_losses, short_side, workers)

    def opened(hints: Hints) -> tuple[Sources, SourceStamp]:
        sources = {
            role: open_source(data, replace(hints, role=role))
            for role, data in given.items()
            if data is not None or role == "train"
        }
        return sources, stamp_sources(sources, stamped)

    folder = PackFolder(out)
    try:
        sources, stamp = opened(hints)
        folder.refuse_other_files()
        if not folder.is_finished():
            with folder.locked():
                if not folder.is_finished():
                    _pack(sources, stamp, folder, options)
        return require_made_from(folder, sources, stamp, stamped, workers)
    except WinnowError as error:
        is_directed = (images, split_column, labels_from) != (None, None, None)
        if is_directed or not is_location(source) or not folder.is_finished():
            raise
        # A data set stays valid when a later Winnow, or a new file, casts doubt on its source.
        try:
            dataset = require_made_from(folder, *opened(replace(hints, as_released=True)), stamped, workers)
        except WinnowError:
            raise error from error.__cause__
        log.warning(
            "%s is used as it was packed. Packed anew, %s would be read differently or refused: "
            "try `winnow pack` with a new --out.",
            *(out, source),
        )
        return dataset


def _pack(sources: Sources, stamp: SourceStamp, folder: PackFolder, options: _Options) -> None:
    main = sources["train"]
    log.info("Packing %s into %s", main.name, folder.path)
    with tempfile.TemporaryDirectory() as elsewhere:
        scratch = folder.begin() or Path(elsewhere)
        listing = list_sources(sources, Spool(scratch / "spool"), options.unlabelled, options.allow_losses)
        if options.group_column:  # refused now, before the slow part
            group_numbers(
                _other_columns(listing, listing.rows["record"].to_numpy()), options.group_column, main.name
            )
        for source in sources.values():
            for guess in sorted(source.guesses):
                log.info(guess)
        parts = list(_plan_shards(listing.rows, options.short_side))
        attempt = xxh3_64_hexdigest(repr((FORMAT_VERSION, stamp, parts)).encode())
        measured = MeasuredScale(listing.rows)
        outcomes = _write_shards(listing.rows, parts, attempt, folder, options, measured)
        scale = measured() if pc.any(outcomes["is_deep"]).as_py() else None

    failed = listing.rows.append_column("problem", outcomes["problem"]).filter(outcomes["problem"].is_valid())
    undecodable = list(zip(failed["key"].to_pylist(), failed["problem"].to_pylist(), strict=True))
    rejected = sorted(listing.rejected + undecodable)
    write_csv(folder.path / REJECTED_FILE, ("key", "reason"), rejected)

    index, shard_names = _build_index(listing, parts, outcomes)
    counts = {count["values"]: count["counts"] for count in index["split"].value_counts().to_pylist()}
    for split, source in sources.items():
        if split not in counts:
            raise no_images_error(source, split, undecodable)
    _check_classes(listing, index, failed, main, options)
    first_labels = index["label"].to_numpy()
    classes, index = _without_empty_classes(listing.classes, index, main, folder)
    _relabel_shards(index, first_labels, shard_names, folder)
    content = fingerprint_rows(listing.classes, listing.rows, outcomes["source_digest"].to_numpy())
    columns = _other_columns(listing, index["record"].to_numpy())
    unlabelled = int(np.count_nonzero(first_labels == UNLABELLED))
    manifest = Manifest(
        format_version=FORMAT_VERSION if unlabelled or scale else 1,
        classes=classes,
        shards=[_describe_shard(folder, name) for name in shard_names],
        samples=counts,
        short_side=options.short_side if pc.any(outcomes["shrunk"]).as_py() else None,
        fingerprint=fingerprint_rows(classes, index, index["digest"].to_numpy()),
        root=listing.root,
        source_fingerprint="-".join((*stamp, content)),
        unlabelled=listing.unlabelled,
        pixel_scale=scale,
        columns=columns.column_names,
        group_column=options.group_column,
    )
    folder.remove_shards_except(set(shard_names))
    write_parquet(folder.path / INDEX_FILE, index.select(INDEX_SCHEMA.names).cast(INDEX_SCHEMA))
    if manifest.columns:
        write_parquet(folder.path / COLUMNS_FILE, columns)
    write_file(folder.path / MANIFEST_FILE, manifest.model_dump_json(indent=2).encode())
    folder.end()
    _report(manifest, unlabelled, rejected, folder)


def _check_classes(
    listing: Listing, index: pa.Table, failed: pa.Table, main: Source, options: _Options
) -> None:
    classes = listing.classes
    trained = index.filter((pc.field("split") == "train") & (pc.field("label") != UNLABELLED))
    labels = trained["label"].to_numpy()
    if not options.allow_losses:
        lost = failed.filter((pc.field("split") == 0) & (pc.field("label") != UNLABELLED)).to_pylist()
        losses = [loss for loss in listing.losses if loss.label != listing.unlabelled]
        losses += (Loss(classes[row["label"]], row["key"], row["problem"]) for row in lost)
        kept = np.bincount(labels, minlength=len(classes)).tolist()
        refuse_heavy_losses(main.name, losses, dict(zip(classes, kept, strict=True)))
    if main.is_inferred:
        refuse_copied_folder(main.name, classes, labels, trained["digest"].to_numpy())


def _other_columns(listing: Listing, records: np.ndarray) -> pa.Table:
    if listing.columns is None:
        return pa.table({})
    return listing.columns.take(pa.array(records, mask=records < 0))


def _plan_shards(rows: pa.Table, short_side: int) -> Iterator[_Part]:
    splits, sizes = rows["split"].to_numpy(), rows["size"].to_numpy()
    if short_side:
        # A shrunk photograph takes about half a byte for each pixel of the square on its short side.
        sizes = np.where(rows["in_place"].to_numpy(), sizes, np.minimum(sizes, short_side**2 // 2))
    ends = np.cumsum(sizes)
    for position, split in enumerate(SPLITS):
        start, split_end = np.searchsorted(splits, [position, position + 1]).tolist()
        number = 0
        while start < split_end:
            full_at = int(np.searchsorted(ends, ends[start] + SHARD_BYTES))
            stop = min(full_at, start + SHARD_SAMPLES, split_end)
            yield _Part(shard_name(split, number), start, stop - start)
            start, number = stop, number + 1


def _write_shards(
    rows: pa.Table,
    parts: list[_Part],
    attempt: str,
    folder: PackFolder,
    options: _Options,
    scale: MeasuredScale,
) -> pa.Table:
    """Write the shards that an earlier try did not finish. Returns the outcome of every row."""
    folder.forget_other_attempts(attempt)
    done = {part: found for part in parts if (found := folder.recall(attempt, part.shard)) is not None}
    missing = [part for part in parts if part not in done]
    left = pa.concat_tables([rows.slice(0, 0), *(rows.slice(part.start, part.length) for part in missing)])
    examined = in_threads(lambda row: examine(row, options.short_side, scale), left, options.workers)
    progress = tqdm(
        desc="Packing",
        unit=" images",
        total=len(rows),
        initial=len(rows) - len(left),
        mininterval=0.1 if sys.stderr.isatty() else 10,
    )

    def next_images(count: int) -> Iterator[Examined]:
        for image in islice(examined, count):
            progress.update()
            yield image

    with closing(examined), progress:
        for part in missing:
            tar, done[part] = build_shard(next_images(part.length), part.start)
            if tar:
                write_file(folder.path / part.shard, tar)
            folder.remember(attempt, part.shard, done[part], len(tar))
            del tar  # or two shards would be in memory while the next is built
    return pa.concat_tables(done[part] for part in parts)


def _build_index(listing: Listing, parts: list[_Part], outcomes: pa.Table) -> tuple[pa.Table, list[str]]:
    """The index, and the names of the shards that it numbers."""
    rows = listing.rows
    part_of_row = np.repeat(np.arange(len(parts)), [part.length for part in parts])
    ours = pa.array([part.shard for part in parts], pa.large_binary()).take(part_of_row)
    used = outcomes["problem"].is_null()
    shards = (
        pc.if_else(outcomes["copied"], ours, rows["file"]).filter(used).combine_chunks().dictionary_encode()
    )
    columns = {name: outcomes[name] for name in outcomes.column_names} | {
        name: rows[name] for name in ("key", "split", "label", "truth", "record")
    }
    index = pa.table(columns).filter(used).append_column("shard", shards.indices)
    index = index.sort_by([("split", "ascending"), ("shard", "ascending"), ("offset", "ascending")])
    named = index.drop_columns("split").append_column("split", pa.array(SPLITS).take(index["split"]))
    names = [os.fsdecode(name) for name in shards.dictionary.to_pylist()]
    return named.select([*INDEX_SCHEMA.names, "record"]), names


def _without_empty_classes(
    classes: list[str], index: pa.Table, main: Source, folder: PackFolder
) -> tuple[list[str], pa.Table]:
    """Only decoding shows that none of a label's files is an image. A published list of classes stays."""
    labels = index["label"].to_numpy()
    labelled = labels != UNLABELLED
    trained = np.unique(labels[labelled & pc.equal(index["split"], "train").to_numpy()])
    if main.classes or len(trained) == len(classes):
        return classes, index
    numbers = np.full(len(classes), TRUTH_NO_CLASS, np.int32)
    numbers[trained] = np.arange(len(trained))
    needed = labels[labelled & (numbers[labels] < 0)]
    if len(needed) or len(trained) < 2:
        name = classes[needed[0] if len(needed) else numbers.argmin()]
        raise WinnowError(
            f"No training image of the class '{name}' can be read. See {folder.path / REJECTED_FILE}"
        )
    return [classes[number] for number in trained], renumbered(index, numbers)


def _relabel_shards(index: pa.Table, old_labels: np.ndarray, names: list[str], folder: PackFolder) -> None:
    """Other readers take labels from the shards, so those follow the index when a class is dropped."""
    shards = index["shard"].to_numpy()
    changed = index["label"].to_numpy() != old_labels
    for shard in np.unique(shards[changed]):
        if "/" not in names[shard]:  # a shard that was indexed in place is not ours to change
            path, rows = folder.path / names[shard], changed & (shards == shard)
            write_file(path, relabelled(read_file(path), index.filter(rows).to_pylist(), old_labels[rows]))


def _describe_shard(folder: PackFolder, name: str) -> Shard:
    path = locate(name) if "/" in name else folder.path / name
    return Shard(name=name, size=with_retries(path, path.stat).st_size)


def _report(
    manifest: Manifest, unlabelled: int, rejected: Iterable[tuple[str, str]], folder: PackFolder
) -> None:
    sizes = ", ".join(f"{count:,} {split}" for split, count in manifest.samples.items())
    log.info("Packed %s images of %d classes: %s", sizes, len(manifest.classes), some_of(manifest.classes))
    if unlabelled:
        log.info(
            "The %s images labelled '%s' count as unlabelled. If that is a class, add --unlabelled ''.",
            *(f"{unlabelled:,}", manifest.unlabelled),
        )
    if manifest.pixel_scale:
        log.info(
            "Images of more than 8 bits are stored with %g as black and %g as white.", *manifest.pixel_scale
        )
    reasons = Counter(reason.partition(":")[0] for _, reason in rejected)
    if not reasons:
        log.info("Rejected inputs: 0")
        return
    commonest = "; ".join(f"{reason}: {count}" for reason, count in reasons.most_common(3))
    log.warning("Rejected inputs: %d (%s). See %s", reasons.total(), commonest, folder.path / REJECTED_FILE)
