"""The noise-tolerated contrastive loss."""

import torch
from torch import Tensor


def contrastive_loss(
    queries: Tensor, classes: Tensor, keys: Tensor, filled: Tensor, temperature: float
) -> Tensor:
    """Equation 8, over the slots that hold a key. It is zero for a class that has none yet."""
    with torch.autocast(queries.device.type, enabled=False):
        scaled = queries / temperature
        # Not minus infinity: an empty queue must not give NaN gradients.
        everything = (scaled @ keys.flatten(0, 1).T).masked_fill(~filled.flatten(), -1e4).logsumexp(dim=1)
        own = filled[classes]
        positives = ((keys[classes] * scaled[:, None]).sum(dim=2) * own).sum(dim=1)
    count = own.sum(dim=1)
    return torch.where(count > 0, everything - positives / count.clamp(min=1), 0.0)
