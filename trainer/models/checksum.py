"""Safetensors files that show damage. The format has no checksum of its own."""

import json

import safetensors.torch
import torch
from torch import Tensor
from xxhash import xxh3_128

_CHECKSUM, _MARK = "checksum", "winnow-xxh3:"
_METADATA_BYTES = 256  # ours comes first in the file, and is short


def save_with_checksum(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, {_CHECKSUM: _checksum(tensors)})


def has_checksum(content: bytes) -> bool:
    """Of a file in any format."""
    return _MARK.encode() in content[:_METADATA_BYTES]


def load_verified(content: bytes) -> dict[str, Tensor]:
    """A file of 0.1.0, or one that a user saved, has no checksum."""
    tensors = safetensors.torch.load(content)
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    # Known by its name or by its value, so that damage to one does not pass for a file without it.
    stored = {name: value for name, value in metadata.items() if name == _CHECKSUM or value.startswith(_MARK)}
    if stored and stored != {_CHECKSUM: _checksum(tensors)}:
        raise ValueError("the file is damaged: its checksum is wrong")
    return tensors


def _checksum(tensors: dict[str, Tensor]) -> str:
    state = xxh3_128()
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        state.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return _MARK + state.hexdigest()
