"""Other people's WebDataset shards. Plain tars are indexed in place; compressed ones are repacked."""

import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa
from braceexpand import braceexpand
from PIL import Image
from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import FILE_TOO_LARGE, HEAD_BYTES, MAX_FILE_BYTES, begins_like_image
from winnow.data_pipelines.index import TRUTH_UNKNOWN, Split
from winnow.data_pipelines.sources.base import (
    SPLIT_NAMES,
    Entry,
    Hints,
    Source,
    Spool,
    class_name,
    printable,
)
from winnow.data_pipelines.sources.folders import is_junk
from winnow.data_pipelines.sources.sheet import LABEL_NAMES, plain_name
from winnow.data_pipelines.storage import Location, exists, locate, with_retries

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LABEL_EXTENSIONS = ("cls", "json")
_PIECE = 16 * 1024 * 1024
_SMALL_MEMBER = 64 * 1024
_MAX_LABEL_BYTES = 16 * 1024 * 1024


class _Image(NamedTuple):
    name: str
    file: str
    offset: int
    size: int
    in_place: bool
    problem: str = ""


def find(location: Location) -> list[UPath]:
    """The shards that a name or a pattern stands for. Empty if it does not name shards."""
    if not str(location).lower().rstrip("}").endswith(SUFFIXES):
        return []
    try:
        names = list(braceexpand(str(location)))
    except ValueError as error:
        raise WinnowError(f"{location}: the braces do not match. Write shards/{{000..099}}.tar") from error
    shards = []
    for path in map(locate, names):
        found = sorted(path.parent.glob(path.name), key=str) if "*" in path.name else [path]
        if not found or not exists(found[0]):
            raise WinnowError(f"The shard {path} does not exist.")
        shards += found
    return list(dict.fromkeys(shards))


def find_in(folder: UPath) -> list[UPath]:
    """The shards in a folder and in its train/, val/ and test/."""
    shards = []
    for child in sorted(with_retries(folder, lambda: list(folder.iterdir())), key=str):
        if child.name.lower() in SPLIT_NAMES and child.is_dir():
            shards += find_in(child)
        elif child.name.lower().endswith(SUFFIXES) and not is_junk(child.name):
            shards.append(child)
    return shards


def read(name: str, shards: list[UPath], hints: Hints) -> Source:
    splits = [_named_split(shard) for shard in shards]
    if len(set(splits)) == 1:
        splits = [None] * len(shards)  # they are whatever the user gave them as

    def entries(spool: Spool) -> Iterator[Entry]:
        keys: set[str] = set()
        for shard, split in zip(shards, splits, strict=True):
            for entry in _shard_entries(shard, hints, spool):
                # Some writers number the samples of each shard from zero.
                key = f"{shard.parent.name}/{shard.name}/{entry.key}" if entry.key in keys else entry.key
                keys.add(key)
                yield entry._replace(key=key, split=split or ("train" if any(splits) else None))

    return Source(name, entries, archives=[str(shard) for shard in shards])


def _named_split(shard: UPath) -> Split | None:
    words = [shard.parent.name.lower(), *re.findall("[a-z]+", shard.name.lower())]
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def _shard_entries(shard: UPath, hints: Hints, spool: Spool) -> Iterator[Entry]:
    def scan() -> tuple[list[_Image], dict[str, dict[str, bytes]]]:
        with shard.open("rb") as stream:
            return _scan(shard, stream, spool)

    images, annotations = with_retries(shard, scan)
    by_sample: dict[str, list[_Image]] = defaultdict(list)
    for image in images:
        # WebDataset's rule is the first dot, but shards made with `tar` hold names such as a.1.jpg.
        stem = _stem(image.name)
        folder, slash, base = image.name.rpartition("/")
        first_dot = folder + slash + base.partition(".")[0]
        by_sample[first_dot if stem not in annotations and first_dot in annotations else stem].append(image)

    for sample in sorted(annotations.keys() - by_sample.keys()):
        yield Entry(sample, problem=f"no image beside the label: {shard}")
    expected = f"the JSON field '{hints.label}'" if hints.label else "a .cls or .json member"
    entries, groups = [], []
    for sample, members in by_sample.items():
        image = min(members, key=lambda member: _unlikeliness(member.name, sample))
        fields = _json_fields(beside := annotations.get(sample, {}))
        label, truth = _label_and_truth(f"{shard}, {sample}", beside, fields, hints)
        problem = image.problem if label else f"no label in {expected}: {shard}"
        entries.append(
            Entry(image.name, label, None, *image[1:5], truth=truth or TRUTH_UNKNOWN, problem=problem)
        )
        groups.append(_text(fields.get(plain_name(hints.group))) if hints.group else "")
    if any(groups):
        first = spool.keep_columns(pa.table({hints.group: groups}))
        entries = [entry._replace(record=record) for record, entry in enumerate(entries, first)]
    yield from entries


def _unlikeliness(name: str, sample: str) -> tuple[bool, bool]:
    """Orders a sample's members so that its image comes before captions and masks."""
    extension = name.removeprefix(_stem(name)).lower()
    return extension not in Image.registered_extensions(), _stem(name) != sample


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122 (a member's name is not a path on this machine)


def _scan(shard: UPath, stream: IO[bytes], spool: Spool) -> tuple[list[_Image], dict[str, dict[str, bytes]]]:
    """Where each possible image is, and each sample's label members. Nothing is extracted by its name."""
    images: list[_Image] = []
    annotations: dict[str, dict[str, bytes]] = defaultdict(dict)
    try:
        with tarfile.open(fileobj=stream) as tar:
            is_plain = tar.fileobj is stream

            def content(member: tarfile.TarInfo) -> bytes:
                return file.read() if (file := tar.extractfile(member)) else b""

            for member in tar:
                name = printable(member.name).removeprefix("./")
                if member.isdir() or any(is_junk(part) for part in name.split("/") if part != ".."):
                    continue
                if (extension := name.rpartition(".")[2].lower()) in _LABEL_EXTENSIONS:
                    annotations[_stem(name)][extension] = (
                        content(member) if member.size <= _MAX_LABEL_BYTES else b""
                    )
                elif is_plain and member.isfile() and not member.issparse():
                    images.append(_Image(name, str(shard), member.offset_data, member.size, in_place=True))
                else:
                    images.append(_spooled(name, member.size, tar.extractfile(member) or io.BytesIO(), spool))
            # `tarfile` takes a cut or damaged header for the end of the archive.
            if is_plain:
                stream.seek(tar.offset)
                if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("no end marker")
    except (tarfile.TarError, EOFError, KeyError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise WinnowError(
            f"{shard} is cut short, damaged or not a tar. Restore it, or leave it out."
        ) from error
    return images, annotations


def _spooled(name: str, size: int, member: IO[bytes], spool: Spool) -> _Image:
    head = member.read(HEAD_BYTES)
    if size > _SMALL_MEMBER and not begins_like_image(name, head):
        return _Image(name, "", 0, 0, in_place=False, problem="not an image")
    if size > MAX_FILE_BYTES:
        return _Image(name, "", 0, 0, in_place=False, problem=FILE_TOO_LARGE)
    file, offset, _ = spool.keep(head + member.read(_PIECE))
    while piece := member.read(_PIECE):
        spool.keep(piece)
    return _Image(name, file, offset, size, in_place=False)


def _json_fields(members: dict[str, bytes]) -> dict[str, Any]:
    try:
        record = json.loads(members.get("json", b"{}"))
    except (ValueError, RecursionError):
        record = {}
    return {plain_name(name): value for name, value in record.items()} if isinstance(record, dict) else {}


def _label_and_truth(
    place: str, members: dict[str, bytes], fields: dict[str, Any], hints: Hints
) -> tuple[str, str]:
    truth = _text(fields.get(plain_name(hints.truth))) if hints.truth else ""
    if hints.label and (hints.role == "train" or plain_name(hints.label) in fields):
        return _text(fields.get(plain_name(hints.label))), truth
    if "cls" in members:
        return class_name(members["cls"].decode(errors="backslashreplace")), truth
    usual = [name for name in fields if name in LABEL_NAMES and name != plain_name(hints.group or "")]
    if len(usual) > 1:
        raise WinnowError(
            f"{place}: the label could be any of {', '.join(usual)}. Choose with --label-column."
        )
    return _text(fields[usual[0]]) if usual else "", truth


def _text(value: Any) -> str:
    return class_name(str(value)) if isinstance(value, str | int | float) else ""
