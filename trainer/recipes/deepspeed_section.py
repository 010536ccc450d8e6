"""What a recipe may pass to DeepSpeed."""

from typing import Any

from winnow.data_pipelines.errors import WinnowError

_OURS = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "runtime.device_batch_size",
    "gradient_accumulation_steps": "runtime.device_batch_size",
    "optimizer": "optimizer",
    "scheduler": "optimizer.schedule",
    "bf16": "runtime.precision",
    "fp16": "runtime.precision",
    "torch_autocast": "runtime.precision",
}


def check_deepspeed_section(section: dict[str, Any]) -> None:
    for key in section.keys() & _OURS.keys():
        raise WinnowError(f"deepspeed.{key}: Winnow sets this itself. Use {_OURS[key]} instead.")
    zero = section.get("zero_optimization", {})
    if not isinstance(zero, dict) or zero.get("stage", 0) != 0:
        raise WinnowError("deepspeed.zero_optimization: only stage 0 works with Winnow's checkpoints.")
