"""Checkpoints: a safetensors file, committed by a manifest that is written after it.

Frozen weights, which may be nine tenths of a model, are written once, to a file that all checkpoints share.
"""

import logging
import re

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor
from upath import UPath
from xxhash import xxh3_128_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import list_names, read_file, remove_file, write_file
from winnow.trainer.models.weights import portable
from winnow.trainer.runs.folder import write_json
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.progress import Progress

log = logging.getLogger("winnow")

FORMAT_VERSION = 3
_KEPT = 2
_CONSTANTS = "constants.safetensors"
# Version 1 named each tensor by its attribute path.
_RENAMED_SINCE_VERSION_1 = {
    r"^(method|optimizer)\.(base\.)*": r"\1.",
    r"^(best|\w+\.(network|peer|average|key_network))\.model\.": r"\1.",
    r"^method\.steps$": "method.average_steps",
    r"^news\.": "pending.",
}


class CheckpointManifest(BaseModel):
    format_version: int = FORMAT_VERSION
    digest: str
    constants_digest: str | None = None
    progress: Progress


def current_name(name: str, format_version: int) -> str:
    for old, new in _RENAMED_SINCE_VERSION_1.items() if format_version == 1 else ():
        name = re.sub(old, new, name)
    return name


class Checkpoints:
    """Only the leader touches the folder, so other nodes need no access to it."""

    def __init__(self, folder: UPath, ranks: Ranks) -> None:
        self._folder = folder
        self._ranks = ranks
        self._good: list[str] = []
        self._constants_digest: str | None = None

    def save(self, tensors: dict[str, Tensor], constants: dict[str, Tensor], progress: Progress) -> None:
        """For the leader alone."""
        name = f"epoch-{progress.epoch:04d}-step-{progress.step:07d}"
        if name in self._good:
            return
        if constants and not self._constants_digest:
            self._constants_digest = self._write(_CONSTANTS, constants)
        digest = self._write(f"{name}.safetensors", tensors)
        manifest = CheckpointManifest(
            digest=digest, constants_digest=self._constants_digest, progress=progress
        )
        write_json(self._folder / f"{name}.json", manifest)
        self._good = [*self._good, name][-_KEPT:]
        # Manifests go first, so that none outlives its tensors.
        for file in sorted(self._files(), key=lambda file: not file.endswith(".json")):
            if file.partition(".")[0] not in self._good:
                remove_file(self._folder / file)

    def load(self) -> tuple[dict[str, Tensor], Progress] | None:
        """The newest whole checkpoint, on every rank."""
        contents = [b"", b""]

        def newest() -> CheckpointManifest | None:
            names = self.committed()
            for name in reversed(names):
                if found := self._read(name):
                    contents[:], manifest = found
                    self._good, self._constants_digest = [name], manifest.constants_digest
                    return manifest
                log.warning(
                    "The checkpoint %s is damaged. Falling back to the one before.", self._folder / name
                )
            if names:
                raise WinnowError(
                    f"Every checkpoint in {self._folder} is damaged. Remove it to start afresh."
                )
            return None

        if not (manifest := self._ranks.leader_decides(newest, CheckpointManifest)):
            return None
        tensors: dict[str, Tensor] = {}
        for content in contents[: 2 if manifest.constants_digest else 1]:
            tensors |= safetensors.torch.load(self._ranks.leader_bytes(content))
        return {
            current_name(name, manifest.format_version): tensors[name] for name in tensors
        }, manifest.progress

    def committed(self) -> list[str]:
        """Oldest first. For the leader alone."""
        return sorted(file.removesuffix(".json") for file in self._files() if file.endswith(".json"))

    def _write(self, file: str, tensors: dict[str, Tensor]) -> str:
        content = safetensors.torch.save(portable(tensors))
        write_file(self._folder / file, content)
        return xxh3_128_hexdigest(content)

    def _read(self, name: str) -> tuple[list[bytes], CheckpointManifest] | None:
        try:
            manifest = CheckpointManifest.model_validate_json(read_file(self._folder / f"{name}.json"))
            digests = {f"{name}.safetensors": manifest.digest, _CONSTANTS: manifest.constants_digest}
            digests = {file: digest for file, digest in digests.items() if digest}
            contents = [read_file(self._folder / file) for file in digests]
        except (ValidationError, FileNotFoundError):
            return None
        if manifest.format_version > FORMAT_VERSION:
            raise WinnowError(f"{self._folder} was written by a newer Winnow. Upgrade Winnow to resume it.")
        is_whole = list(map(xxh3_128_hexdigest, contents)) == list(digests.values())
        return (contents, manifest) if is_whole else None

    def _files(self) -> list[str]:
        return [name for name in list_names(self._folder) if re.match(r"epoch-\d+-step-\d+\.", name)]
