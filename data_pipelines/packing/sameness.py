"""Whether a finished data set was packed from these sources, and if not, what differs."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import looks_like_image
from winnow.data_pipelines.index import Dataset, fingerprint_rows
from winnow.data_pipelines.packing.fingerprints import SourceStamp, stamp_sources
from winnow.data_pipelines.packing.folder import PackFolder
from winnow.data_pipelines.packing.listing import Sources, chosen_entries, list_sources
from winnow.data_pipelines.packing.shard_writer import in_threads, input_digest
from winnow.data_pipelines.sources.base import NO_SPOOL, WHOLE_FILE, Source, Spool

log = logging.getLogger("winnow")


class SourceChanged(WinnowError):
    def __init__(self, folder: PackFolder, source: str, difference: str) -> None:
        self.cause = (
            f"{folder.path} was packed from another source or with other options, or {source} has changed "
            f"since{difference}. Nothing was overwritten."
        )
        super().__init__(f"{self.cause} Choose another --out, or delete {folder.path} first.")


def require_made_from(
    folder: PackFolder, sources: Sources, stamp: SourceStamp, options: object, workers: int
) -> Dataset:
    dataset = Dataset(folder.path)
    if _was_made_from(dataset, sources, stamp, workers):
        return dataset
    packed = set(dataset.keys.to_pylist())
    known = packed | folder.rejected_keys()
    sources = {role: _without_strays(each, known) for role, each in sources.items()}
    trimmed = stamp_sources(sources, options)
    if trimmed != stamp and _was_made_from(dataset, sources, trimmed, workers):
        return dataset
    raise SourceChanged(folder, sources["train"].name, _a_difference(sources, packed, known))


def _without_strays(source: Source, known: set[str]) -> Source:
    """A new file that is no image would only be rejected, so it changes nothing."""
    if source.archives:
        return source
    return replace(
        source,
        entries=lambda spool: (
            entry
            for entry in source.entries(spool)
            if entry.key in known or entry.offset != WHOLE_FILE or looks_like_image(entry.file)
        ),
    )


def _a_difference(sources: Sources, packed: set[str], known: set[str]) -> str:
    if any(source.archives for source in sources.values()):
        return ""
    keys = {entry.key for role in sources for entry in chosen_entries(sources, role, NO_SPOOL)}
    for changed, how in ((keys - known, "new"), (packed - keys, "gone"), (known - keys, "gone")):
        if changed:
            return f" ({min(changed)} is {how})"
    return ""


def _was_made_from(dataset: Dataset, sources: Sources, stamp: SourceStamp, workers: int) -> bool:
    recorded = dataset.manifest.source_fingerprint.split("-")
    if recorded[0] != stamp.listing:
        return False
    if recorded[1] == stamp.times:
        return True
    log.info("The source's files have new dates. Checking that their content is the same.")
    with tempfile.TemporaryDirectory() as scratch:
        spool, unlabelled = Spool(Path(scratch, "spool")), dataset.manifest.unlabelled or ""
        listing = list_sources(sources, spool, unlabelled, allow_losses=True)
        digests = np.fromiter(in_threads(input_digest, listing.rows, workers), np.uint64)
    return recorded[2] == fingerprint_rows(listing.classes, listing.rows, digests)
