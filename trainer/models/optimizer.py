"""The fused optimizer and its learning-rate schedule."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from winnow.trainer.config import OptimizerSettings, resolved
from winnow.trainer.models.network import Network
from winnow.trainer.models.trunk import is_plain_transformer, stem_parameters


def learning_rate_factors(
    method: nn.Module, head_factor: float, layer_decay: float = 1.0
) -> dict[nn.Parameter, float]:
    """For each trained parameter, how many times faster than the backbone it learns."""
    networks = [module for module in method.modules() if isinstance(module, Network)]
    backbone = {
        parameter: layer_decay**height for network in networks for parameter, height in _heights(network)
    }
    for network in networks:
        backbone |= dict.fromkeys(network.classifier.parameters(), head_factor)
    trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
    return {parameter: backbone.get(parameter, head_factor) for parameter in trained}


def _heights(network: Network) -> Iterable[tuple[nn.Parameter, int]]:
    """How many of a transformer's blocks come after each parameter. Zero in other networks."""
    model: Any = network.model
    heights = dict.fromkeys(network.parameters(), 0)
    if is_plain_transformer(model):
        heights |= dict.fromkeys(stem_parameters(model), len(model.blocks))
        for height, block in enumerate(reversed(model.blocks)):
            heights |= dict.fromkeys(block.parameters(), height)
    return heights.items()


def build_optimizer(method: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    factors = learning_rate_factors(method, resolved(settings.head_lr_factor), settings.layer_decay or 1.0)
    groups = [
        {"params": [parameter for parameter, own in factors.items() if own == factor], "lr_factor": factor}
        for factor in sorted(set(factors.values()))
    ]
    if settings.name == "sgd":
        return torch.optim.SGD(
            groups, momentum=settings.momentum, weight_decay=settings.weight_decay, fused=True
        )
    adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return adam(groups, betas=(settings.momentum, 0.999), weight_decay=settings.weight_decay, fused=True)


def create_state(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised if its first step is skipped; checkpoints need it too."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(optimizer, torch.optim.SGD):
                optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
            else:
                optimizer.state[parameter] = {
                    "step": parameter.new_zeros(()),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }


def learning_rate(settings: OptimizerSettings, epochs: int, epoch: int, step: int, steps: int) -> float:
    """The backbone's rate for one of an epoch's `steps`."""
    done = epoch + step / steps
    fallen = max(0.0, done - settings.hold_epochs) / max(epochs - settings.hold_epochs, 1e-9)
    decay = {
        "cosine": (1 + math.cos(math.pi * fallen)) / 2,
        "linear": 1 - fallen,
        "step": 0.1 ** sum(epoch >= milestone for milestone in settings.milestones),
    }[settings.schedule]
    ramp = min(1.0, (done + 1 / steps) / settings.ramp_epochs) if settings.ramp_epochs else 1.0
    return resolved(settings.lr) * ramp * decay
