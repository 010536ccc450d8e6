"""The momentum queue: the latest keys of each class."""

import torch
from torch import Tensor, nn


class ClassQueue(nn.Module):
    slots: Tensor
    written: Tensor

    def __init__(self, class_count: int, size: int, width: int) -> None:
        super().__init__()
        self.size = size
        # The extra class takes rejected keys, so that no shape depends on how many there are.
        self.register_buffer("slots", torch.zeros(class_count + 1, size, width))
        self.register_buffer("written", torch.zeros(class_count + 1, dtype=torch.long))

    @property
    def keys(self) -> Tensor:
        """[classes, size, width]."""
        return self.slots[:-1]

    @property
    def filled(self) -> Tensor:
        """[classes, size]: which slots hold a key."""
        return torch.arange(self.size, device=self.written.device) < self.written[:-1, None]

    def state(self) -> dict[str, Tensor]:
        return {"slots": self.slots, "written": self.written}

    def push(self, keys: Tensor, classes: Tensor, admitted: Tensor) -> None:
        """First in, first out. If a class brings more keys than fit, its last ones stay."""
        rejected = len(self.written) - 1
        classes, order = torch.where(admitted, classes, rejected).sort(stable=True)
        arrivals = torch.zeros_like(self.written).index_add_(0, classes, torch.ones_like(classes))
        from_end = arrivals.cumsum(dim=0)[classes] - torch.arange(len(classes), device=classes.device)
        self.written += arrivals
        slot = (self.written[classes] - from_end) % self.size
        self.slots[torch.where(from_end <= self.size, classes, rejected), slot] = keys[order]
        self.slots[rejected] = 0
