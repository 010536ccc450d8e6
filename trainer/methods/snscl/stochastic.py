"""The stochastic module and the projector: Equations 6, 7 and 9."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from winnow.trainer.methods.snscl.settings import SNSCLSettings

_INITIAL_LOG_VARIANCE = -4.0


def sample_feature(mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
    """Equation 7."""
    return mean + noise * (0.5 * log_variance).exp()


def kl_to_unit_gaussian(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Equation 9."""
    return 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum(dim=1)


class StochasticModule(nn.Module):
    """Equation 6. It starts as the feature itself with a little noise."""

    def __init__(self, feature_size: int, hidden_size: int, hidden_layers: int = 1) -> None:
        super().__init__()
        self.hidden = nn.Linear(feature_size, hidden_size)
        self.deeper = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(hidden_layers - 1))
        self.output = nn.Linear(hidden_size, 2 * feature_size)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def state(self) -> dict[str, nn.Module]:
        return {"hidden": self.hidden, "deeper": self.deeper, "output": self.output}

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(features).relu()
        for layer in self.deeper:
            hidden = layer(hidden).relu()
        shift, spread = self.output(hidden).float().chunk(2, dim=1)
        return features + shift, (spread + _INITIAL_LOG_VARIANCE).clamp(-10, 4)


class Embedder(nn.Module):
    """Features in; a unit-length query or key, and the KL term, out."""

    def __init__(self, feature_size: int, settings: SNSCLSettings) -> None:
        super().__init__()
        hidden_size = settings.hidden_size or min(4 * feature_size, 2**20 // feature_size)
        is_stochastic = settings.augmentation == "stochastic"
        self.stochastic = (
            StochasticModule(feature_size, hidden_size, settings.hidden_layers) if is_stochastic else None
        )
        self.projector = nn.Linear(feature_size, settings.projection_size)

    def state(self) -> dict[str, Any]:
        return {"stochastic": self.stochastic.state() if self.stochastic else {}, "projector": self.projector}

    def forward(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        kl = torch.zeros_like(features[:, 0])
        if self.stochastic is not None:
            mean, log_variance = self.stochastic(features)
            features, kl = sample_feature(mean, log_variance, noise), kl_to_unit_gaussian(mean, log_variance)
        return F.normalize(self.projector(features).float(), dim=1), kl
