"""Saving a run's model, and loading it again."""

import json

import safetensors.torch
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import read_file, write_file
from winnow.trainer.models.network import Network, create_model
from winnow.trainer.runs.folder import WRITE_AGAIN, RunFolder

_CHECKSUM, _MARK = "checksum", "winnow-xxh3:"


def portable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as safetensors wants them."""
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def save_delivered_model(run: RunFolder, network: Network) -> None:
    tensors = portable(network.model.state_dict())
    write_file(run.model, safetensors.torch.save(tensors, {_CHECKSUM: _checksum(tensors)}))


def load_delivered_model(run: RunFolder) -> nn.Module:
    """A finished run's timm model, in evaluation mode."""
    if run.read_summary().method == "audit":
        raise WinnowError(f"{run.path} holds no model. `winnow train` makes one; `winnow audit` does not.")
    info = run.read_info()
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
        model = create_model(info.model_name, len(info.classes), info.image_size)
    try:
        model.load_state_dict(_verified(read_file(run.model)))
    except (FileNotFoundError, safetensors.SafetensorError, RuntimeError, ValueError, KeyError) as error:
        raise WinnowError(f"{run.model} is missing or damaged. {WRITE_AGAIN}") from error
    return model.eval()


def _verified(content: bytes) -> dict[str, Tensor]:
    """A file of 0.1.0, or one that a user saved, has no checksum."""
    tensors = safetensors.torch.load(content)
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    # Known by its name or by its value, so that damage to one does not pass for a file without it.
    stored = {name: value for name, value in metadata.items() if name == _CHECKSUM or value.startswith(_MARK)}
    if stored and stored != {_CHECKSUM: _checksum(tensors)}:
        raise ValueError("its checksum is wrong")
    return tensors


def _checksum(tensors: dict[str, Tensor]) -> str:
    state = xxh3_128()
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        state.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return _MARK + state.hexdigest()
