"""A vision transformer in two parts: a frozen trunk, and the top, whose last blocks are trained."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GELU, Attention, LayerNorm, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn


def is_plain_block(block: Any) -> bool:
    """Whether this is timm's plain block, with none of its optional parts."""
    if (type(block), type(getattr(block, "attn", None))) != (Block, Attention) or type(block.mlp) is not Mlp:
        return False
    attention, mlp = block.attn, block.mlp
    absent = (attention.q_norm, attention.k_norm, attention.norm, mlp.norm, getattr(attention, "gate", None))
    return (
        all(part is None or type(part) is nn.Identity for part in absent)
        and all(type(layer) is nn.Linear for layer in (attention.qkv, attention.proj, mlp.fc1, mlp.fc2))
        and all(type(norm) in (nn.LayerNorm, LayerNorm) for norm in (block.norm1, block.norm2))
        and all(norm.bias is not None for norm in (block.norm1, block.norm2))
        and type(mlp.act) in (nn.GELU, GELU)
        and getattr(mlp.act, "approximate", "none") == "none"
    )


def is_plain_transformer(model: Any) -> bool:
    return type(model) is VisionTransformer and all(map(is_plain_block, model.blocks))


def has_trunk(model: Any) -> bool:
    """Whether it is a plain transformer whose head reads the class token."""
    return is_plain_transformer(model) and model.global_pool == "token" and model.attn_pool is None


def trunk_depth(model: Any, frozen_stages: int) -> int:
    """In blocks. The first stage is the stem, and the last block always belongs to the top."""
    return max(0, min(frozen_stages, len(model.blocks)) - 1) if has_trunk(model) else 0


def stem_parameters(model: Any) -> list[nn.Parameter]:
    """All that comes before the first block."""
    layers = (model.patch_embed, model.norm_pre)
    return [*model.parameters(recurse=False), *(each for layer in layers for each in layer.parameters())]


def embedded(model: Any, normalised: Tensor) -> Tensor:
    """The tokens that enter the first block."""
    return model.norm_pre(model._pos_embed(model.patch_embed(normalised)))


def top_features(model: Any, depth: int, tokens: Tensor) -> Tensor:
    """What the head reads, from the tokens that leave the first `depth` blocks."""
    for block in model.blocks[depth:-1]:
        tokens = block(tokens)
    return model.forward_head(model.norm(class_token(model.blocks[-1], tokens))[:, None], pre_logits=True)


def class_token(block: Any, tokens: Tensor) -> Tensor:
    """`block(tokens)[:, 0]`, for a small part of its work.

    With one query, no token needs a key or a value. The key weights are applied to the query instead, and the
    value weights to the mixed tokens. The keys' bias cancels in the softmax.
    """
    attention, normed = block.attn, block.norm1(tokens)
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    biases = attention.qkv.bias
    query_bias, _, value_bias = (None, None, 0) if biases is None else biases.chunk(3)
    heads = (attention.num_heads, -1)
    query = F.linear(normed[:, 0], to_query, query_bias).unflatten(1, heads) * attention.scale
    sought = torch.einsum("ihd,hdw->ihw", query, to_key.unflatten(0, heads))
    mixed = (sought @ normed.mT).softmax(dim=2) @ normed
    values = torch.einsum("ihw,hdw->ihd", mixed, to_value.unflatten(0, heads)).flatten(1) + value_bias
    token = tokens[:, 0] + block.ls1(attention.proj(values))
    return token + block.ls2(block.mlp(block.norm2(token)))
