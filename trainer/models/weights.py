"""Saving a run's model, and loading it again."""

import safetensors.torch
import torch
from torch import Tensor, nn

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import read_file, write_file
from winnow.trainer.models.network import Network, create_model
from winnow.trainer.runs.folder import WRITE_AGAIN, RunFolder


def portable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as safetensors wants them."""
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def save_delivered_model(run: RunFolder, network: Network) -> None:
    write_file(run.model, safetensors.torch.save(portable(network.model.state_dict())))


def load_delivered_model(run: RunFolder) -> nn.Module:
    """A finished run's timm model, in evaluation mode."""
    if run.read_summary().method == "audit":
        raise WinnowError(f"{run.path} holds no model. `winnow train` makes one; `winnow audit` does not.")
    info = run.read_info()
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
        model = create_model(info.model_name, len(info.classes), info.image_size)
    try:
        model.load_state_dict(safetensors.torch.load(read_file(run.model)))
    except (FileNotFoundError, safetensors.SafetensorError, RuntimeError) as error:
        raise WinnowError(f"{run.model} is missing or damaged. {WRITE_AGAIN}") from error
    return model.eval()
