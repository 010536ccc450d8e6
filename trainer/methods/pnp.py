"""PNP: a head predicts each image's kind of noise, and so chooses its loss.

Sun et al., "PNP: Robust Learning from Noisy Labels by Probabilistic Noise Prediction", CVPR 2022.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from winnow.data_pipelines.loading.augment import STRONG_DRAWS, strong_augment
from winnow.trainer.config import MethodSettings, Positive, Share, Weight
from winnow.trainer.methods.base import Batch, Context, Method, Needs, Output, Step, Traits
from winnow.trainer.methods.divergences import cross_entropy, entropy, jensen_shannon, smooth, symmetric_kl


class PNPSettings(MethodSettings):
    key: ClassVar[str] = "pnp"

    smoothing: Share = 0.1
    """Epsilon: the share of each label that is spread over all classes."""
    temperature: Positive = 0.1
    """Tau: sharpens the target of Equation 6, and flattens that of Equation 8."""
    clean_weight: Weight = 1.0
    """The weight of Equation 5, the loss for clean images."""
    entropy_weight: Weight = 0.25
    """The weight of the entropy inside Equation 5. After a short warm-up, 1 can collapse the classifier."""
    in_distribution_weight: Weight = 1.0
    """The weight of Equation 6, the loss for mislabelled images."""
    out_of_distribution_weight: Weight = 1.0
    """The weight of Equation 8, the loss for images of no class."""
    auxiliary_weight: Weight = 1.0
    """Gamma: the weight of Equation 11, which trains the noise head."""
    consistency_weight: Weight = 1.0
    """Omega: the weight of Equation 12, between the two weak views."""
    label_in_targets: bool = True
    """Build the targets of Equations 6 and 8 from both weak predictions and the smoothed label."""
    entropy_share: Share = 0.35
    """The share of Equation 10 that is the prediction's normalised entropy."""
    detach_weights: bool = True
    """Keep Equation 15 from training the noise head, which would learn to pick the cheapest loss."""


def clean_loss(logits: Tensor, targets: Tensor, entropy_weight: float) -> Tensor:
    """Equation 5."""
    return cross_entropy(logits, targets) + entropy_weight * entropy(logits)


def tempered_loss(strong_logits: Tensor, guess: Tensor, temperature: float) -> Tensor:
    """Equations 6 to 8. The softmax is over probabilities, not logits."""
    return cross_entropy(strong_logits, (guess / temperature).softmax(dim=1))


def clean_estimate(logits: Tensor, targets: Tensor) -> Tensor:
    """Equation 9."""
    return 1 - jensen_shannon(logits.softmax(dim=1), targets)


def out_of_distribution_estimate(logits: Tensor, other_logits: Tensor, entropy_share: float) -> Tensor:
    """Equation 10."""
    disagreement = jensen_shannon(logits.softmax(dim=1), other_logits.softmax(dim=1))
    return torch.lerp(disagreement, entropy(logits) / math.log(logits.shape[1]), entropy_share)


def auxiliary_loss(kinds: Tensor, clean: Tensor, out_of_distribution: Tensor) -> Tensor:
    """Equation 11."""
    return (kinds[:, 0] - clean.detach()).abs() + (kinds[:, 2] - out_of_distribution.detach()).abs()


class PNPSoft(Method):
    settings: PNPSettings
    traits = Traits(
        columns=("pnp_clean", "pnp_in_distribution", "pnp_out_of_distribution"), flattens_strays=True
    )

    def __init__(self, settings: PNPSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.network = context.new_network()
        width = self.network.feature_size
        self.noise_head = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3)
        )
        self._has_strong = bool(settings.in_distribution_weight or settings.out_of_distribution_weight)
        self._has_second = bool(
            settings.consistency_weight
            or settings.auxiliary_weight
            or (self._has_strong and settings.label_in_targets)
        )

    @property
    def needs(self) -> Needs:
        views = 1 + self._has_second + self._has_strong
        return Needs(views=1 if self.warming_up else views, forward_passes=views)

    def state(self) -> dict[str, Any]:
        return super().state() | {"noise_head": self.noise_head}

    def loss_weights(self, kinds: Tensor) -> Tensor:
        """Equation 15."""
        return kinds.detach() if self.settings.detach_weights else kinds

    def prepare(self, batch: Batch, step: Step) -> Tensor:
        return step.uniform("strong", STRONG_DRAWS)

    def forward(self, batch: Batch, strong_draws: Tensor) -> Output:
        settings = self.settings
        features, logits = self.network(batch.views[0])
        kinds = self.noise_head(features).float().softmax(dim=1)  # Equation 4
        if self.warming_up:
            return Output({"clean": cross_entropy(logits, batch.targets)}, features, logits, kinds)

        smoothed = smooth(batch.targets, settings.smoothing)
        clean, inside, outside = self.loss_weights(kinds).unbind(dim=1)
        losses = {
            "clean": settings.clean_weight * clean * clean_loss(logits, smoothed, settings.entropy_weight)
        }
        guess = logits.detach().softmax(dim=1)
        if self._has_second:
            with torch.set_grad_enabled(settings.consistency_weight > 0):
                _, other = self.network(batch.views[1])
            losses["consistency"] = (
                settings.consistency_weight * (clean + inside) * symmetric_kl(logits, other)
            )
            losses["auxiliary"] = settings.auxiliary_weight * auxiliary_loss(
                kinds,
                clean_estimate(logits, smoothed),
                out_of_distribution_estimate(logits, other, settings.entropy_share),
            )
            if settings.label_in_targets:
                guess = (guess + other.detach().softmax(dim=1) + smoothed) / 3
        if self._has_strong:
            _, strong = self.network(strong_augment(batch.views[1 + self._has_second], strong_draws))
            sharp, flat = (
                tempered_loss(strong, guess, t) for t in (settings.temperature, 1 / settings.temperature)
            )
            losses["in_distribution"] = settings.in_distribution_weight * inside * sharp
            losses["out_of_distribution"] = settings.out_of_distribution_weight * outside * flat
        return Output(losses, features, logits, kinds)


class PNPHard(PNPSoft):
    def loss_weights(self, kinds: Tensor) -> Tensor:
        """Equation 14."""
        return torch.zeros_like(kinds).scatter(1, kinds.argmax(dim=1, keepdim=True), 1.0)
