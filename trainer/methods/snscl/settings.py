"""SNSCL's section of the recipe."""

from typing import ClassVar, Literal

from winnow.trainer.config import Count, MethodSettings, Positive, Share, Weight


class SNSCLSettings(MethodSettings):
    key: ClassVar[str] = "snscl"

    threshold: Share = 0.5
    """t: a label whose reliability is above it is trusted in full."""
    label_momentum: Share = 0.99
    """Alpha: the moving average of corrected labels."""
    queue_size: Count = 32
    """D: keys kept for each class."""
    temperature: Positive = 0.07
    """Tau, in the contrastive loss."""
    contrastive_weight: Weight = 1.0
    """Lambda 1."""
    kl_weight: Weight = 0.001
    """Lambda 2."""
    projection_size: Count = 128
    """The width of queries and keys."""
    hidden_size: Count | None = None
    """The stochastic module's width. Null: 2,048 for ResNet-18, and as many weights for wider backbones."""
    hidden_layers: Count = 1
    """How many layers of that width it has."""
    key_momentum: Share = 0.999
    """How slowly the key encoder follows the trained one."""
    momentum_backbone: bool = False
    """Take keys from a momentum copy of the whole backbone, on a second view."""
    correct_labels: bool = True
    """Ablation: off trains on the given labels."""
    weighted_queue: bool = True
    """Ablation: off admits every key."""
    augmentation: Literal["stochastic", "strong", "none"] = "stochastic"
    """Ablation: what varies the features. `strong` takes queries from a strongly augmented second view."""
