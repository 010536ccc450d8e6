"""Digests of everything that a stored result depends on."""

import json
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from winnow.data_pipelines.index import INDEX_FILE, MANIFEST_FILE

_LIBRARIES = re.compile(
    r"torch|torchcodec|torchvision|timm|deepspeed|numpy|scipy|scikit-learn|pillow|pyarrow|cleanlab|nvidia-dali.*|cuml.*",
    re.IGNORECASE,
)


def digest(*parts: object) -> str:
    """Of JSON values. A `Path` stands for what it holds, wherever that is."""
    return xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=_data_digest).encode())


def source_digest(package: Path) -> str:
    files = [file for file in _files(package) if "__pycache__" not in file.parts]
    return digest({str(file.relative_to(package)): file for file in files})


def library_versions() -> dict[str, str]:
    names = {package.name for package in metadata.distributions()}
    return {name: metadata.version(name) for name in names if _LIBRARIES.fullmatch(name or "")}


def _data_digest(path: Path) -> str:
    if path.is_file():
        return xxh3_64_hexdigest(path.read_bytes())
    if (path / MANIFEST_FILE).exists():
        return digest(path / MANIFEST_FILE, path / INDEX_FILE)  # the index holds each image's checksum
    # Sizes and times, because reading a folder of images would take as long as packing it.
    found = {str(file.relative_to(path)): file.stat() for file in _files(path)}
    return digest({name: (status.st_size, status.st_mtime_ns) for name, status in found.items()})


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder, followlinks=True):
        yield from (Path(parent, name) for name in names)
