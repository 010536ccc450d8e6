"""Vision transformers in int8."""

import json

import pytest
import timm
import torch
import torch.nn.functional as F

from tests.tiny import TINY, with_weights
from winnow import audit, predict, train
from winnow.trainer.commands.predict import classifier
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.models.int8 import Int8Blocks, is_close_call, with_int8
from winnow.trainer.models.network import Network
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.device import autocast, use_int8
from winnow.trainer.training.kept_features import backbone_of, parts_of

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


def test_a_transformer_with_an_adapter_is_left_alone():
    network = transformer()
    network.model.blocks[1].attn.qkv.__class__ = type("Adapted", (torch.nn.Linear,), {})
    assert with_int8(network, False) is network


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


@needs_vnni
@pytest.mark.parametrize("sign", [1, -1])
@torch.no_grad()
def test_attention_scores_may_be_huge(sign):
    """Their exponentials overflow, or all vanish."""
    blocks, tokens = transformer().model.blocks[:1], torch.randn(2, 17, 64)
    qkv = blocks[0].attn.qkv
    qkv.weight[:64], qkv.bias[:64], qkv.bias[64:128] = 0, 1, sign * 30
    expected = blocks(tokens) - tokens
    assert (Int8Blocks(blocks, bf16=False)(tokens) - tokens - expected).norm() < 0.05 * expected.norm()


def test_a_close_call_is_near_a_boundary_however_large_the_weights():
    head = torch.nn.Linear(3, 3, bias=False)
    features = torch.tensor([[1, 0.999, 0], [1, 0.9, 0.9], [0, 999, 1000]])
    for scale in (0.001, 1000):
        head.weight.data = scale * torch.eye(3)
        assert is_close_call(features, head(features), head).tolist() == [True, False, True]


@needs_vnni
def test_predict_gives_close_calls_their_floating_point_answers(shapes, tmp_path, monkeypatch):
    train(shapes, tmp_path, method="ce", settings=TINY | {"model.name": "test_vit", "epochs": 1})
    monkeypatch.setattr(classifier, "inference_batch_size", lambda *_: 8)
    monkeypatch.setattr(classifier, "use_bf16", lambda *_: False)

    def chances(is_close):
        monkeypatch.setattr(classifier, "is_close_call", lambda features, *_: is_close(len(features)))
        return torch.tensor([chance for *_, chance in predict(tmp_path, shapes)])

    in_int8, mixed = chances(torch.zeros), chances(lambda count: torch.arange(count) % 2)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"runtime": {"precision": "fp32"}}))
    exact = chances(torch.zeros)
    assert 1e-4 < (in_int8 - exact).abs().max() < 0.05
    assert torch.equal(mixed[::2], in_int8[::2])
    assert (mixed - exact)[1::2].abs().max() < 1e-5


@needs_vnni
def test_features_of_two_precisions_are_kept_apart(shapes, tmp_path):
    settings = with_weights("test_vit", tmp_path) | {"data.image_size": 32, "metrics.port": None}
    hashes = set()
    for precision in (None, "bf16", "fp32"):
        audit(shapes, out := tmp_path / str(precision), settings=settings | {"runtime.precision": precision})
        hashes |= {backbone_of(part) for part in parts_of(RunFolder(out))}
    assert len(hashes) == 3


@pytest.mark.parametrize(
    "options", [{"qk_norm": True}, {"act_layer": "quick_gelu"}, {"norm_layer": "rmsnorm"}]
)
def test_other_blocks_stay_in_floating_point(options):
    network = transformer(**options)
    assert with_int8(network, bf16=False) is network


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_chosen_precision_turns_int8_off(precision):
    assert not use_int8(RuntimeSettings(precision=precision), CPU)
