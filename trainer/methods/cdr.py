"""CDR: only the weights that matter most follow the gradient; the rest just decay.

Xia et al., "Robust Early-Learning: Hindering the Memorization of Noisy Labels", ICLR 2021.
"""

from typing import ClassVar

import torch
from torch import Tensor

from winnow.trainer.methods.base import CrossEntropy
from winnow.trainer.methods.selection import KeepRateSettings, keep_rate

_SAMPLED_WEIGHTS = 2**16


class CDRSettings(KeepRateSettings):
    key: ClassVar[str] = "cdr"


@torch.no_grad()
def keep_critical_gradients(weights: list[Tensor], gradients: list[Tensor], rate: float) -> None:
    """Keep the `rate` of gradients with the largest |gradient x weight|, and scale them by `rate`."""
    scores = torch._foreach_mul(gradients, weights)
    torch._foreach_abs_(scores)
    # Sorting every weight would cost more than the step. The stride shares no factor with a 3 x 3 kernel.
    stride = 6 * (sum(score.numel() for score in scores) // (6 * _SAMPLED_WEIGHTS)) + 1
    sample = torch.cat([score.flatten()[::stride] for score in scores]).sort(descending=True).values
    threshold = sample[max(1, round(rate * len(sample))) - 1]
    torch._foreach_mul_(gradients, [score.ge_(threshold) for score in scores])
    torch._foreach_mul_(gradients, rate)


class CDR(CrossEntropy):
    settings: CDRSettings

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.keep_rate = keep_rate(self.context, self.settings, epoch)

    def before_update(self) -> None:
        gradients: dict[Tensor, Tensor] = {
            weight: weight.grad
            for weight in self.network.parameters()
            if weight.dim() > 1 and weight.grad is not None
        }
        if self.keep_rate < 1:
            keep_critical_gradients(list(gradients), list(gradients.values()), self.keep_rate)
