"""A backbone whose features are an image's own pixels. Importing this gives it to timm, as `pixels`."""

from typing import Any

import torch.nn.functional as F
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

PIXELS = "pixels"
PIXELS_SIZE = 32  # of its input, which the search for copies also sees
_SIDE = 16

# timm looks this name up when it registers a model.
default_cfgs = generate_default_cfgs({f"{PIXELS}.untrained": {"input_size": (3, PIXELS_SIZE, PIXELS_SIZE)}})


class Pixels(nn.Module):
    def __init__(self, num_classes: int = 2, in_chans: int = 3) -> None:
        super().__init__()
        self.head = nn.Linear(in_chans * _SIDE**2, num_classes)

    def get_classifier(self) -> nn.Linear:
        return self.head

    def forward_features(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images, _SIDE).flatten(1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return features if pre_logits else self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


@register_model
def pixels(pretrained: bool = False, **options: Any) -> nn.Module:
    """It has nothing to learn, so it is as good as pretrained."""
    return build_model_with_cfg(Pixels, PIXELS, False, **options)
