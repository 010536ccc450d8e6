"""Reliability weights and corrected labels: Equations 3 to 5."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from winnow.trainer.methods.base import Batch
from winnow.trainer.methods.snscl.settings import SNSCLSettings
from winnow.trainer.samples.sparse_rows import SparseRows
from winnow.trainer.samples.table import SampleTable


def sample_weights(reliability: Tensor, threshold: float) -> Tensor:
    """Equation 3."""
    return torch.where(reliability > threshold, 1.0, reliability)


def newest_share(updates: Tensor, momentum: float) -> Tensor:
    """Equation 5 with bias correction: the weight of the newest label, which is 1 for the first."""
    return (1 - momentum) / (1 - momentum**updates) if momentum < 1 else 1 / updates


class Correction(nn.Module):
    """Says what each sample should learn, and how far its given label is trusted."""

    reliability: Tensor

    def __init__(self, settings: SNSCLSettings, table: SampleTable) -> None:
        super().__init__()
        self.settings = settings
        self.table = table
        self.register_buffer("reliability", torch.ones(len(table)))

    def state(self) -> dict[str, Any]:
        return {"reliability": self.reliability}

    def weights(self, rows: Tensor) -> Tensor:
        return sample_weights(self.reliability[rows], self.settings.threshold)

    def targets(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def update(self) -> None:
        """Take in the epoch that the table has just settled."""
        raise NotImplementedError


class MixtureCorrection(Correction):
    updates: Tensor

    def __init__(self, settings: SNSCLSettings, table: SampleTable) -> None:
        super().__init__(settings, table)
        self.soft_labels = SparseRows(len(table), table.class_count)
        self.register_buffer("updates", torch.zeros(len(table), dtype=torch.int16))

    def state(self) -> dict[str, Any]:
        return super().state() | {"soft_labels": self.soft_labels.state(), "updates": self.updates}

    def targets(self, batch: Batch) -> Tensor:
        corrected = F.normalize(self.soft_labels.read(batch.rows, batch.labels), p=1, dim=1)
        return torch.where(self.weights(batch.rows)[:, None] < 1, corrected, batch.targets)

    def update(self) -> None:
        table = self.table
        self.reliability.copy_(table.reliability())
        rows = (sample_weights(self.reliability, self.settings.threshold) < 1).nonzero()[:, 0]
        self.updates[rows] += 1
        share = newest_share(self.updates[rows].float(), self.settings.label_momentum)
        self.blend(rows, table.labels[rows], table.predicted[rows], self.weights(rows), share)

    def blend(self, rows: Tensor, labels: Tensor, predicted: Tensor, weights: Tensor, share: Tensor) -> None:
        """Mix in Equation 4: `weights` on the given label, and the rest on the predicted one."""
        soft = self.soft_labels
        to_other = torch.where(predicted == labels, 0.0, 1 - weights)
        soft.given[rows] = soft.given[rows].lerp(1 - to_other, share)
        classes, scores = soft.classes[rows], soft.scores[rows].float() * (1 - share[:, None])
        # The predicted class adds to its own slot, or takes over the weakest one.
        own_slot = (classes == predicted[:, None]) & (scores > 0)
        slot = scores.masked_fill(own_slot, -1).argmin(dim=1, keepdim=True)
        chosen = (torch.arange(classes.shape[1], device=slot.device) == slot) & (to_other > 0)[:, None]
        soft.classes[rows] = torch.where(chosen, predicted[:, None].to(classes.dtype), classes)
        soft.scores[rows] = torch.where(
            chosen, scores * own_slot + (share * to_other)[:, None], scores
        ).half()
