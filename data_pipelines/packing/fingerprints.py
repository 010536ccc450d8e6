"""Telling whether a source is still the one that was packed, at the least cost."""

from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from winnow.data_pipelines.packing.listing import Sources, chosen_entries, regular_file_status
from winnow.data_pipelines.sources.base import NO_SPOOL, WHOLE_FILE
from winnow.data_pipelines.storage import locate, with_retries


class SourceStamp(NamedTuple):
    """What can be learnt of a source without reading its images."""

    listing: str  # options, keys, labels and file sizes
    times: str  # these change in a mere copy too, so a difference calls for a look at the content


def stamp_sources(sources: Sources, options: object) -> SourceStamp:
    listing = times = 0

    def add(description: object, modified: object) -> None:
        nonlocal listing, times
        # Sums do not depend on the order of a table's rows, and neither does the data set.
        text = repr(description).encode()
        listing += xxh3_64_intdigest(text)
        times += xxh3_64_intdigest(text + repr(modified).encode())

    for role, source in sources.items():
        add((role, options, list(source.classes)), None)
        for archive in map(locate, source.archives):
            status = with_retries(archive, archive.stat)
            add((role, str(archive), status.st_size), status.st_mtime)
        for entry in () if source.archives else chosen_entries(sources, role, NO_SPOOL):
            if entry.problem:
                continue
            described = entry.key, entry.split, entry.label, entry.truth
            if entry.offset != WHOLE_FILE:  # an image in memory, whose offset is its digest here
                add((*described, entry.offset), None)
            elif not isinstance(found := regular_file_status(entry.file), str):
                add((*described, found.st_size), found.st_mtime_ns)
    return SourceStamp(f"{listing:x}", f"{times:x}")
