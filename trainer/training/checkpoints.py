"""Checkpoints: a safetensors file, committed by a manifest that is written after it."""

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

FORMAT_VERSION = 2
_KEPT = 2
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

    def save(self, tensors: dict[str, Tensor], progress: Progress) -> None:
        """For the leader alone."""
        name = f"epoch-{progress.epoch:04d}-step-{progress.step:07d}"
        if name in self._good:
            return
        content = safetensors.torch.save(portable(tensors))
        write_file(self._folder / f"{name}.safetensors", content)
        manifest = CheckpointManifest(digest=xxh3_128_hexdigest(content), progress=progress)
        write_json(self._folder / f"{name}.json", manifest)
        self._good = [*self._good, name][-_KEPT:]
        # Manifests go first, so that none outlives its tensors.
        for file in sorted(self._files(), key=lambda file: not file.endswith(".json")):
            if file.partition(".")[0] not in self._good:
                remove_file(self._folder / file)

    def load(self) -> tuple[dict[str, Tensor], Progress] | None:
        """The newest whole checkpoint, on every rank."""
        content = b""

        def newest() -> CheckpointManifest | None:
            nonlocal content
            names = self.committed()
            for name in reversed(names):
                if found := self._read(name):
                    content, manifest = found
                    self._good = [name]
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
        tensors = safetensors.torch.load(self._ranks.leader_bytes(content))
        return {
            current_name(name, manifest.format_version): tensors[name] for name in tensors
        }, manifest.progress

    def committed(self) -> list[str]:
        """Oldest first. For the leader alone."""
        return sorted(file.removesuffix(".json") for file in self._files() if file.endswith(".json"))

    def _read(self, name: str) -> tuple[bytes, CheckpointManifest] | None:
        try:
            manifest = CheckpointManifest.model_validate_json(read_file(self._folder / f"{name}.json"))
            content = read_file(self._folder / f"{name}.safetensors")
        except (ValidationError, FileNotFoundError):
            return None
        if manifest.format_version > FORMAT_VERSION:
            raise WinnowError(f"{self._folder} was written by a newer Winnow. Upgrade Winnow to resume it.")
        return (content, manifest) if xxh3_128_hexdigest(content) == manifest.digest else None

    def _files(self) -> list[str]:
        return [name for name in list_names(self._folder) if re.match(r"epoch-\d+-step-\d+\.", name)]
