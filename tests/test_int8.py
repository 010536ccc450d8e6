"""Vision transformers in int8."""

import pytest
import timm
import torch
import torch.nn.functional as F

from winnow.trainer.config import RuntimeSettings
from winnow.trainer.models.int8 import Int8Blocks, with_int8
from winnow.trainer.models.network import Network
from winnow.trainer.runtime.device import autocast, use_int8

CPU = torch.device("cpu")
needs_vnni = pytest.mark.skipif(not use_int8(RuntimeSettings(), CPU), reason="this CPU has no VNNI")


def transformer(**options):
    """With no weight left at its neutral start, and one channel far larger than the others."""
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=5, img_size=64, **{"depth": 3} | options)
    with torch.no_grad():
        for name, parameter in model.blocks.named_parameters():
            is_gain = parameter.ndim == 1 and not name.endswith("bias")
            parameter.uniform_(*((0.5, 1.5) if is_gain else (-0.1, 0.1)))
        model.pos_embed[..., 3] += 5
    return Network(model).eval()


def images(count=7):
    colours = torch.randint(256, (count, 3, 2, 2), generator=torch.Generator().manual_seed(0))
    return F.interpolate(colours.byte(), 64)


@needs_vnni
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"init_values": None, "qkv_bias": False}, {"global_pool": "avg"}, {"reg_tokens": 4}]
)
@torch.no_grad()
def test_features_are_close_and_the_original_is_untouched(options, bf16):
    network = transformer(**options)
    expected = network(images())[0]
    fast = with_int8(network, bf16)
    with autocast(CPU, bf16):
        found = fast(images())[0]
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()
    mean = expected.mean(dim=0)
    assert F.cosine_similarity(found - mean, expected - mean).min() > 0.97
    assert torch.equal(network(images())[0], expected)
    assert network.state_dict().keys() == transformer(**options).state_dict().keys()


@needs_vnni
@pytest.mark.parametrize("bf16", [False, True])
@torch.no_grad()
def test_blocks_give_each_image_the_same_tokens_in_any_batch(bf16):
    blocks = transformer().model.blocks[:2]
    fast, tokens = Int8Blocks(blocks, bf16), torch.randn(7, 17, 64)
    tokens[0] = torch.nan
    tokens[1] *= 1000
    together = fast(tokens)
    assert together[0].isnan().all()
    assert torch.equal(together[2:], torch.cat([fast(one) for one in tokens[2:].split(1)]))
    assert (together[2:] - blocks(tokens[2:])).norm() < 0.03 * together[2:].norm()


@pytest.mark.parametrize(
    "options", [{"qk_norm": True}, {"act_layer": "quick_gelu"}, {"norm_layer": "rmsnorm"}]
)
def test_other_blocks_stay_in_floating_point(options):
    network = transformer(**options)
    assert with_int8(network, bf16=False) is network


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_chosen_precision_turns_int8_off(precision):
    assert not use_int8(RuntimeSettings(precision=precision), CPU)
