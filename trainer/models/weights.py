"""Saving a run's model, and loading it again."""

from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import read_file, write_file
from winnow.trainer.config import OWN_MODEL
from winnow.trainer.models.checksum import load_verified, save_with_checksum
from winnow.trainer.models.network import Network, create_model
from winnow.trainer.models.own_model import OwnModel, own_name
from winnow.trainer.runs.folder import WRITE_AGAIN, RunFolder, RunInfo
from winnow.trainer.runtime.ranks import Ranks


def portable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as safetensors wants them. Copies, because it refuses a tensor that has two names."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def save_delivered_model(run: RunFolder, network: Network) -> None:
    tensors = portable(network.model.state_dict())
    write_file(run.model, save_with_checksum(tensors))


def load_delivered_model(run: RunFolder) -> nn.Module:
    """A finished run's timm model, in evaluation mode."""
    info = _info_of_trained(run)
    if info.model_name.startswith(OWN_MODEL):
        raise WinnowError(
            f"{run.path} trained a module of your own ({info.model_name}), whose code it does not keep. "
            "In Python, pass that module as `model` to winnow.predict or winnow.evaluate. "
            f"To export it, load {run.model} into it."
        )
    with torch.random.fork_rng(devices=[]), NoRandomStart():  # the caller's random numbers stay as they were
        model = create_model(info.model_name, len(info.classes), info.image_size)
    _load_weights(model, run)
    return model.eval()


def load_delivered_network(run: RunFolder, own_model: nn.Module | None) -> Network:
    """`own_model` only lends its code, and stays as it is."""
    if own_model is None:
        return Network(load_delivered_model(run))
    info = _info_of_trained(run)
    if (name := own_name(own_model)) != info.model_name:
        remedy = "Pass that module" if info.model_name.startswith(OWN_MODEL) else "Leave out `model`"
        raise WinnowError(f"{run.path} trained {info.model_name}, and `model` is {name}. {remedy}.")
    network = OwnModel(own_model, len(info.classes), info.image_size).new_network()
    _load_weights(network.model, run)
    return network


def hand_back_weights(run: RunFolder, module: nn.Module, ranks: Ranks) -> None:
    """Every rank's module gets the delivered weights. Only the leader touches the run folder."""
    ranks.leader_does(lambda: _load_weights(module, run))
    content = ranks.leader_bytes(safetensors.torch.save(portable(module.state_dict())))
    module.load_state_dict(safetensors.torch.load(content))


class NoRandomStart(TorchFunctionMode):
    """Leaves parameters unset. Drawing a large model's takes longer than loading it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.erfinv_):
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter):
                return target
        return function(*args, **kwargs)


def _info_of_trained(run: RunFolder) -> RunInfo:
    if run.read_summary().method == "audit":
        raise WinnowError(f"{run.path} holds no model. `winnow train` makes one; `winnow audit` does not.")
    return run.read_info()


def _load_weights(model: nn.Module, run: RunFolder) -> None:
    try:
        model.load_state_dict(load_verified(read_file(run.model)))
    except (FileNotFoundError, safetensors.SafetensorError, RuntimeError, ValueError, KeyError) as error:
        raise WinnowError(f"{run.model} is missing or damaged. {WRITE_AGAIN}") from error
