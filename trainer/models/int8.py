"""Vision transformers with int8 matrix products, for inference on a CPU that has VNNI.

    fast = with_int8(network, bf16)             # a whole network; any other kind is returned as it is
    tokens = Int8Blocks(blocks, bf16)(tokens)   # some consecutive blocks

Both convert a snapshot of the weights, and leave the originals as they are. Nothing is calibrated, and no
scale is shared between tokens, so an image's result does not depend on the rest of its batch.

A few channels of a transformer's tokens are far larger than the others, and would use up int8's range. So the
tokens are rotated before the first block and back after the last, and the weights are rotated to match, as in
QuaRot (Ashkboos et al., 2024). A normalised token then has nearly Gaussian channels, and one fixed scale.
"""

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerScale
from torch import Tensor, nn

from winnow.trainer.models.network import Network
from winnow.trainer.models.trunk import class_token, has_trunk, is_plain_transformer

_STEP = 4 / 127  # of a normalised token, which is clipped at four deviations
_CENTRED, _MOSTLY_POSITIVE = 128, 24  # the bytes that stand for zero
_LOWEST_GELU = -0.17
_ROUNDER = 1.5 * 2**23  # a float this large holds the nearest integer in its lowest bits
_SCORES_A_THREAD = 2**23  # of attention, which grows with the square of an image's tokens
_RIVALS = 4  # the next likeliest classes, whose boundaries may be close
_CLOSE = 0.0035  # of the features' length


def with_int8(network: Network, bf16: bool) -> Network:
    """For evaluation only. It shares every weight outside the blocks with `network`."""
    model = network.model
    if not is_plain_transformer(model):
        return network
    blocks = Int8Blocks(model.blocks, bf16, only_class_token=has_trunk(model))
    return _replacing(network, model=_replacing(model, blocks=blocks))


def is_close_call(features: Tensor, logits: Tensor, classifier: nn.Linear) -> Tensor:
    """Whether int8's error could have moved an image's features across a boundary of its likeliest class."""
    top = logits.topk(min(_RIVALS + 1, logits.shape[1]))
    weights = classifier.weight.detach()[top.indices]
    distances = (top.values[:, :1] - top.values[:, 1:]) / (weights[:, :1] - weights[:, 1:]).norm(dim=2)
    return (distances < _CLOSE * features.norm(dim=1, keepdim=True)).any(dim=1)


class Int8Blocks(nn.Module):
    """Tokens in, tokens in fp32 out, with no dropout and no gradient. It has no parameters of its own."""

    def __init__(self, blocks: Iterable[Any], bf16: bool, only_class_token: bool = False) -> None:
        super().__init__()
        blocks = list(blocks)
        # For one token, the last block costs so little that it stays in fp32.
        self._last = partial(class_token, blocks.pop()) if only_class_token else None
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._blocks = [_Block(block, torch.bfloat16 if bf16 else torch.float32) for block in blocks]
        self.taps: dict[int, Callable[[Tensor], None]] = {}  # each is shown the tokens that enter a block

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            tokens = _rotated(tokens.float())
            for depth, block in enumerate(self._blocks):
                if tap := self.taps.get(depth):
                    tap(_rotated(tokens, back=True))
                tokens = block(tokens)
            tokens = _rotated(tokens, back=True)
            if tap := self.taps.get(len(self._blocks)):
                tap(tokens)
            return self._last(tokens)[:, None] if self._last else tokens


class _Block:
    def __init__(self, block: Any, attention_type: torch.dtype) -> None:
        attention = block.attn
        self._heads, self._attention_type = attention.num_heads, attention_type
        gains = torch.ones(3, attention.qkv.out_features // 3)
        gains[0] = attention.scale / math.log(2)
        self._qkv = _Reader(block.norm1, attention.qkv, gains.flatten())
        self._projection = _Writer(attention.proj, block.ls1, after_gelu=False)
        self._expansion = _Reader(block.norm2, block.mlp.fc1, torch.ones(1))
        self._contraction = _Writer(block.mlp.fc2, block.ls2, after_gelu=True)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Overwrites `tokens`."""
        qkv = self._qkv(tokens, self._attention_type).unflatten(2, (3, self._heads, -1))
        images = max(1, _SCORES_A_THREAD * torch.get_num_threads() // (self._heads * tokens.shape[1] ** 2))
        mixed = tokens.new_empty(*tokens.shape[:2], *qkv.shape[3:])
        for part, out in zip(qkv.split(images), mixed.split(images), strict=True):
            _attend(part, out)
        tokens = self._projection.add_to(tokens, mixed.flatten(2))
        return self._contraction.add_to(tokens, self._expansion(tokens, torch.float32, gelu=True))


def _attend(qkv: Tensor, out: Tensor) -> None:
    """Fills [images, tokens, heads, width]. Scores are in bits. Faster than torch's on few tokens."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4).contiguous()
    scores = queries @ keys.mT
    # Subtracting each row's largest score takes longer than the rest, and few rows need it.
    weights = scores.exp2()
    totals = weights.sum(dim=3).float()
    extreme = (totals.log2().abs() > 64).nonzero(as_tuple=True)
    weights[extreme] = (scores[extreme].float() * math.log(2)).softmax(dim=1).to(weights.dtype)
    totals[extreme] = 1
    out.copy_((weights @ values).transpose(1, 2)).mul_(1 / totals.mT[..., None])


class _Reader:
    """A layer norm and the linear layer after it, on rotated tokens. `gains` scale the outputs."""

    def __init__(self, norm: nn.LayerNorm, linear: nn.Linear, gains: Tensor) -> None:
        self._weight = _Int8Weight(_rotated(linear.weight * norm.weight), gains * _STEP)
        self._bias = linear(norm.bias) * gains
        self._to_steps, self._eps = torch.full_like(norm.weight, 1 / _STEP), norm.eps
        self._rounder = torch.full_like(norm.weight, _ROUNDER + _CENTRED)

    def __call__(self, tokens: Tensor, dtype: torch.dtype, gelu: bool = False) -> Tensor:
        rounded = F.layer_norm(tokens, tokens.shape[-1:], self._to_steps, self._rounder, self._eps)
        rounded.clamp_(_ROUNDER + 1, _ROUNDER + 255)
        return self._weight.times(rounded, _CENTRED, self._bias, dtype, gelu)


class _Writer:
    """A linear layer and its layer scale, whose output is added to rotated tokens."""

    def __init__(self, linear: nn.Linear, scale: LayerScale | nn.Identity, after_gelu: bool) -> None:
        gains = scale(torch.ones(linear.out_features))
        self._weight = _Int8Weight(_rotated(linear.weight.T * gains).T, torch.ones(1))
        self._bias = _rotated(linear(torch.zeros(linear.in_features)) * gains)
        self._after_gelu, self._zero = after_gelu, _MOSTLY_POSITIVE if after_gelu else _CENTRED
        self._rounder = torch.full((linear.in_features,), _ROUNDER + self._zero)

    def add_to(self, tokens: Tensor, inputs: Tensor) -> Tensor:
        """Overwrites both. Each token's inputs have a scale of their own."""
        lowest = _LOWEST_GELU if self._after_gelu else inputs.amin(2, keepdim=True).clamp_(max=-1e-20)
        step = (inputs.amax(2, keepdim=True) / (255 - self._zero)).clamp_(min=lowest / -self._zero)
        rounded = torch.addcmul(self._rounder, inputs, 1 / step, out=inputs)
        return tokens.addcmul_(self._weight.times(rounded, self._zero), step).add_(self._bias)


class _Int8Weight:
    def __init__(self, weight: Tensor, gains: Tensor) -> None:
        """Overwrites `weight`."""
        step = torch.maximum(weight.amax(1), -weight.amin(1)).clamp_(min=1e-20) / 127
        rounded = weight.div_(step[:, None]).round_().to(torch.int8).contiguous()
        self._packed = torch.ops.onednn.qlinear_prepack(rounded, None)
        self._scales, self._zeros = step * gains, torch.zeros(len(step), dtype=torch.long)

    def times(
        self,
        rounded: Tensor,
        zero: int,
        bias: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        gelu: bool = False,
    ) -> Tensor:
        """`rounded` holds `_ROUNDER` plus a byte, of which `zero` stands for zero."""
        # Unsigned, because oneDNN may have only its very slow reference code for signed bytes.
        inputs = rounded.view(torch.int32).to(torch.uint8)
        activation: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
        return torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, zero, self._packed, self._scales, self._zeros, bias, 1.0, 0, dtype, *activation
        )


def _rotated(vectors: Tensor, back: bool = False) -> Tensor:
    """Convolution with a chirp, which spreads each channel evenly over all.

    It keeps a vector's mean and length, so it commutes with a layer norm.
    """
    width = vectors.shape[-1]
    angles = torch.arange(width // 2 + 1) ** 2 % width * (2 * torch.pi / width)
    angles[-1] = 0  # the highest frequency is real
    phases = torch.polar(torch.ones_like(angles), -angles if back else angles)
    return torch.fft.irfft(torch.fft.rfft(vectors).mul_(phases), width)


def _replacing(module: nn.Module, **children: nn.Module) -> Any:
    changed = copy.copy(module)
    changed._modules = module._modules | children
    return changed
