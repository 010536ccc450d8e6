"""What suits the device: its precision, and its batch size for inference."""

import torch

from winnow.trainer.config import RuntimeSettings

CORES_PER_GPU = 6  # to read and feed its images


def use_bf16(settings: RuntimeSettings, device: torch.device) -> bool:
    if settings.precision:
        return settings.precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Emulated bf16 is slower than fp32.
    return torch.cpu._is_avx512_bf16_supported()


def use_int8(settings: RuntimeSettings, device: torch.device) -> bool:
    """For inference with a vision transformer. Without VNNI, sums of int8 products saturate."""
    return not settings.precision and device.type == "cpu" and torch.cpu._is_vnni_supported()


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)


def inference_batch_size(image_size: int, device: torch.device) -> int:
    # A CPU is fastest while the activations fit its cache.
    pixels = 256 * 224**2 if device.type == "cuda" else 32 * 128**2
    return max(8, min(1024, pixels // image_size**2))
