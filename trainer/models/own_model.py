"""A user's own `nn.Module` in place of a timm model.

It takes normalised images, and its last `nn.Linear` gives the logits. That layer's input is its features.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.config import OWN_MODEL
from winnow.trainer.models.network import Network

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def own_name(module: object) -> str:
    """Its `model.name`: the class, and a digest of its tensors' names and shapes."""
    if not isinstance(module, nn.Module):
        raise WinnowError(
            f"model is a {type(module).__name__}, where a torch.nn.Module is needed. "
            "Name a timm model with settings={'model.name': NAME}."
        )
    tensors = module.state_dict(keep_vars=True)
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise WinnowError("The model has lazy layers. Run one batch through it first.")
    layout = sorted((name, tuple(tensor.shape)) for name, tensor in tensors.items())
    return f"{OWN_MODEL}{type(module).__name__}-{xxh3_64_hexdigest(repr(layout).encode())[:8]}"


def looks_trained(module: nn.Module) -> bool:
    """A normalisation layer starts with equal weights, and only training sets them apart."""
    norms: list[Any] = [layer for layer in module.modules() if isinstance(layer, _NORMS)]
    return any(norm.weight is not None and len(norm.weight.unique()) > 1 for norm in norms)


class OwnNetwork(Network):
    """Around a copy of the module. `head` is the name of its last linear layer."""

    def __init__(self, module: nn.Module, head: str) -> None:
        super().__init__(copy.deepcopy(module).float())
        self._head = head
        self.classifier.requires_grad_(True).register_forward_pre_hook(_keep_input)

    @property
    def classifier(self) -> nn.Linear:
        return self.model.get_submodule(self._head)

    def features(self, normalised: Tensor) -> Tensor:
        self.model(normalised.contiguous())
        head: Any = self.classifier
        features, head.last_input = head.last_input, None
        return features.reshape(len(normalised), -1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stay out of channels_last, in which the common `x.view(len(x), -1)` fails."""
        return super()._apply(lambda tensor: fn(tensor).contiguous(), recurse)


def _keep_input(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    layer.last_input = inputs[0]


class OwnModel:
    """Makes networks of a module, once a trial has shown that it fits the images and the classes."""

    def __init__(self, module: nn.Module, classes: int, image_size: int) -> None:
        self._module, self._made = module, 0
        self._head = _find_head(copy.deepcopy(module).cpu().float().eval(), classes, image_size)

    def new_network(self, pretrained: bool = True) -> Network:
        """The first has the module's weights. A method's second network must start differently."""
        network = OwnNetwork(self._module, self._head).cpu()
        layers: Any = [network.classifier] if pretrained else network.modules()
        for layer in layers if self._made else ():
            if hasattr(layer, "reset_parameters") and all(p.requires_grad for p in layer.parameters()):
                layer.reset_parameters()
        self._made += 1
        return network


@torch.no_grad()
def _find_head(module: nn.Module, classes: int, image_size: int) -> str:
    name = type(module).__name__
    calls: list[tuple[str, Tensor]] = []
    for place, layer in module.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(
                lambda each, inputs, _, place=place: calls.append((place, nn.Linear.forward(each, *inputs)))
            )
    try:
        output = module(torch.randn(2, 3, image_size, image_size, generator=torch.Generator().manual_seed(0)))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise WinnowError(
            f"The {name} cannot take a batch of shape [2, 3, {image_size}, {image_size}] ({error}). "
            "It must take RGB images; set data.image_size to the size that it needs."
        ) from error
    output = getattr(output, "logits", output)  # as Hugging Face's models return them
    if not (calls and isinstance(output, Tensor) and _stands_for(output, calls[-1][1])):
        raise WinnowError(
            f"The {name} must return the output of its last nn.Linear, with a row for each image. "
            f"If it returns features, pass nn.Sequential(model, nn.Flatten(), nn.Linear(WIDTH, {classes}))."
        )
    head, linear = calls[-1][0], module.get_submodule(calls[-1][0])
    if linear.out_features != classes:
        raise WinnowError(
            f"The {name} has {linear.out_features} outputs, and the data has {classes} classes. "
            f"Replace its layer '{head}' by nn.Linear({linear.in_features}, {classes})."
        )
    return head


def _stands_for(output: Tensor, logits: Tensor) -> bool:
    """A softmax after the head changes no prediction, so training can do without it."""
    forms = (logits, logits.log_softmax(dim=-1), logits.softmax(dim=-1))
    return output.ndim == 2 and any(
        form.shape == output.shape and torch.allclose(form, output, atol=1e-5) for form in forms
    )
