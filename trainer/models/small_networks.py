"""The networks that the papers train from scratch on 32 px images. Importing this gives them to timm."""

from typing import Any

from timm.layers import BatchNormAct2d, ClassifierHead, create_conv2d
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.resnetv2 import ResNetV2
from torch import Tensor, nn

_CIFAR = {"input_size": (3, 32, 32), "mean": (0.491, 0.482, 0.447), "std": (0.247, 0.243, 0.262)}

# timm looks this name up when it registers a model.
default_cfgs = generate_default_cfgs(
    {"preact_resnet18.untrained": _CIFAR, "seven_layer_cnn.untrained": _CIFAR}
)


class SevenLayerCNN(nn.Module):
    """PNP's network: three pairs of convolutions, then a hidden layer and the classifier."""

    def __init__(self, num_classes: int = 100, in_chans: int = 3) -> None:
        super().__init__()
        self.num_classes, self.num_features = num_classes, 512
        widths = ((in_chans, 64, 64), (64, 128, 128), (128, 196, 16))
        self.stages = nn.Sequential(
            *(nn.Sequential(_convolution(a, b), _convolution(b, c), nn.MaxPool2d(2)) for a, b, c in widths)
        )
        self.hidden = nn.Sequential(
            nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * 4 * 4, 512), nn.BatchNorm1d(512), nn.ReLU()
        )
        self.fc = nn.Linear(512, num_classes)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"blocks": r"^stages\.(\d+)"}

    def get_classifier(self) -> nn.Linear:
        return self.fc

    def forward_features(self, images: Tensor) -> Tensor:
        return self.stages(images)

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        return self.hidden(maps) if pre_logits else self.fc(self.hidden(maps))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


class PreActResNet18(ResNetV2):
    """timm's pre-activation ResNet, with a stem that keeps the image's size."""

    def __init__(self, num_classes: int = 100, in_chans: int = 3) -> None:
        super().__init__(
            layers=[2, 2, 2, 2],
            channels=(64, 128, 256, 512),
            num_classes=num_classes,
            basic=True,
            bottle_ratio=1.0,
            conv_layer=create_conv2d,
            norm_layer=BatchNormAct2d,
        )
        self.stem = nn.Sequential(nn.Conv2d(in_chans, 64, 3, padding=1, bias=False))
        self.head = ClassifierHead(self.num_features, num_classes)  # linear, where timm's is a convolution


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


@register_model
def seven_layer_cnn(pretrained: bool = False, **options: Any) -> nn.Module:
    return build_model_with_cfg(SevenLayerCNN, "seven_layer_cnn", pretrained, **options)


@register_model
def preact_resnet18(pretrained: bool = False, **options: Any) -> nn.Module:
    return build_model_with_cfg(PreActResNet18, "preact_resnet18", pretrained, **options)
