"""The fused optimizer and its learning-rate schedule."""

import math

import torch
from torch import nn

from winnow.trainer.config import OptimizerSettings, resolved
from winnow.trainer.models.network import Network


def learning_rate_factors(method: nn.Module, head_factor: float) -> dict[nn.Parameter, float]:
    """For each trained parameter, how many times faster than the backbone it learns."""
    networks = [module for module in method.modules() if isinstance(module, Network)]
    backbone = {parameter for network in networks for parameter in network.parameters()}
    backbone -= {parameter for network in networks for parameter in network.classifier.parameters()}
    trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
    return {p: 1.0 if p in backbone else head_factor for p in trained}


def build_optimizer(method: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    factors = learning_rate_factors(method, resolved(settings.head_lr_factor))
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
