"""The matrix product that takes most of a large audit's time."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dot_products(first: Tensor, second: Tensor) -> Tensor:
    """Of each row of `first` with each row of `second`, in fp32."""
    if not (first.device == torch.device("cpu") and first.numel() and torch.backends.mkldnn.is_available()):
        return first @ second.T
    # `@` calls MKL, which leaves the AVX-512 of AMD's processors unused. oneDNN does not.
    return F.linear(first.to_mkldnn(), second.to_mkldnn()).to_dense()
