"""timm backbones, with the features and the logits that methods need."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

import huggingface_hub.constants
import timm
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import group_parameters
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from upath import UPath

from winnow.data_pipelines.errors import StorageError, WinnowError
from winnow.data_pipelines.storage import exists, locate, read_file
from winnow.trainer.config import ModelSettings, resolved
from winnow.trainer.models import pixels, small_networks  # noqa: F401  (registers them with timm)
from winnow.trainer.models.checksum import has_checksum, load_verified
from winnow.trainer.models.trunk import has_trunk, stem_parameters, top_features, trunk_depth

_WITHOUT_WEIGHTS = {"model": "model.pretrained", "audit": "audit.probe"}


class Network(nn.Module):
    """Images with pixels from 0 to 255 in; pooled features and logits out, both in fp32.

    A transformer with a frozen trunk also takes that trunk's tokens in place of the images.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, frozen_stages: int = 0) -> None:
        super().__init__()
        self.model = model
        for name, values in zip(("mean", "std"), normalisation(model), strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1), persistent=False)
        if frozen_stages:
            stages: Any = group_parameters(model, model.group_matcher(coarse=True), return_values=True)
            for stage in sorted(stages)[:frozen_stages]:
                for parameter in stages[stage]:
                    parameter.requires_grad = False
            self.classifier.requires_grad_(True)
        self.trunk_depth = trunk_depth(model, frozen_stages)
        if frozen_stages and has_trunk(model):
            for parameter in stem_parameters(model):  # timm's first stage leaves out the registers
                parameter.requires_grad = False
        self._frozen_norms = [
            module
            for module in model.modules()
            if isinstance(module, _BatchNorm) and module.affine and not module.weight.requires_grad
        ]

    @property
    def classifier(self) -> nn.Linear:
        return self.model.get_classifier()

    @property
    def feature_size(self) -> int:
        return self.classifier.in_features

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen_norms:
            module.eval()  # a frozen stage keeps its BatchNorm statistics too
        return self

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def features(self, normalised: Tensor) -> Tensor:
        return self.model.forward_head(self.model.forward_features(normalised), pre_logits=True)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if images.ndim == 3:
            features = top_features(self.model, self.trunk_depth, images.float()).float()
        else:
            features = self.features(self.normalised(images)).float()
        # bf16 logits are too coarse to rank samples by their loss.
        with torch.autocast(images.device.type, enabled=False):
            return features, F.linear(features, self.classifier.weight, self.classifier.bias)


def normalisation(model: nn.Module) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation of the pixels that a model expects: timm's record of them, or ImageNet's."""
    published = getattr(model, "pretrained_cfg", {})
    return published.get("mean", IMAGENET_DEFAULT_MEAN), published.get("std", IMAGENET_DEFAULT_STD)


def check_model_name(name: str, key: str) -> None:
    try:
        known = timm.is_model(name) and timm.get_pretrained_cfg(name) is not None
    except RuntimeError:  # the architecture exists, but not with this tag
        known = False
    if not known:
        similar = timm.list_pretrained(f"{name[:7]}*")[:6] or ["resnet50.tv_in1k"]
        raise WinnowError(f"{key}: timm has no model {name!r}. Some that it has: {', '.join(similar)}.")


def create_model(name: str, classes: int, image_size: int, **options: Any) -> nn.Module:
    if timm.get_pretrained_cfg(name).fixed_input_size:  # type: ignore[union-attr]
        options["img_size"] = image_size
    return timm.create_model(name, num_classes=classes, **options)


def check_image_sizes(name: str, sizes: Sequence[int], keys: str) -> None:
    """Refuse sizes that the model cannot take. The last is the one that it is built for."""
    with torch.device("meta"):
        for size in sizes:
            try:
                create_model(name, 2, sizes[-1]).eval()(torch.empty(1, 3, size, size))
            except NotImplementedError:
                return  # this model cannot be tried without real weights
            except (AssertionError, RuntimeError, ValueError) as error:
                raise WinnowError(
                    f"{name} cannot take images of {size} px ({error}). Change {keys}."
                ) from error


def build_network(settings: ModelSettings, classes: int, image_size: int, section: str = "model") -> Network:
    """`section` is the part of the recipe that messages tell the user to change."""
    name = resolved(settings.name)
    options: dict[str, Any] = {"pretrained": settings.pretrained}
    with ExitStack() as cleanup:
        if settings.weights:
            source = locate(settings.weights)
            if not exists(source):
                raise WinnowError(f"{section}.weights: {settings.weights} does not exist.")
            copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), source.name)
            copy.write_bytes(_weights_file(source, section))
            options = {
                "pretrained": True,
                "pretrained_cfg_overlay": {"file": str(copy), "custom_load": False},
            }
        try:
            model: Any = create_model(name, classes, image_size, **options)
        except Exception as error:  # the hub, safetensors and torch each have their own kinds
            if not options["pretrained"]:
                raise
            is_outage = not settings.weights and _download_may_succeed_later(name, error)
            raise (StorageError if is_outage else WinnowError)(
                f"Could not load the weights of {name} from {settings.weights or 'the model hub'}: "
                f"{str(error).strip().partition(chr(10))[0]}\n"
                f"Give a file of them with --set {section}.weights=PATH, "
                f"or --set {_WITHOUT_WEIGHTS[section]}=false."
            ) from error
    if not isinstance(model.get_classifier(), nn.Linear):
        raise WinnowError(f"{name} does not end in one linear layer. Choose another model.")
    if options["pretrained"]:
        # A short run never unlearns a head's random start. Not zero, so that two networks differ.
        nn.init.normal_(model.get_classifier().weight, std=0.002)
    return Network(model, settings.frozen_stages or 0)


def _weights_file(source: UPath, section: str) -> bytes:
    content = read_file(source)
    if has_checksum(content):
        try:
            load_verified(content)
        except (SafetensorError, ValueError, KeyError) as error:
            raise WinnowError(f"{section}.weights: {source} is damaged. Restore it.") from error
    return content


def _download_may_succeed_later(name: str, error: Exception) -> bool:
    published: Any = timm.get_pretrained_cfg(name)
    if not published.has_weights or huggingface_hub.constants.HF_HUB_OFFLINE:
        return False
    # The hub's client reports some answers as the cause of a file missing from its cache.
    responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
    final = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
    return not any(getattr(response, "status_code", None) in final for response in responses)
