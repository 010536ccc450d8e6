"""The GPUs that torch can use, and why it cannot use those that are present."""

import logging
from contextlib import AbstractContextManager
from functools import cache

import torch

from winnow.trainer.runtime.environment import environment

log = logging.getLogger("winnow")


def asking_cuda_itself() -> AbstractContextManager[None]:
    """DeepSpeed and its launcher make torch ask NVML, which also lists GPUs whose driver is too old."""
    return environment(PYTORCH_NVML_BASED_CUDA_CHECK="0")


def usable_gpus() -> int:
    with asking_cuda_itself():
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_gpus_are_unusable() -> str | None:
    """None if they are usable, or if there are none."""
    if usable_gpus() or not torch.cuda.device_count():
        return None
    return (
        f"This machine has a GPU, but torch {torch.__version__} cannot use it. "
        f"It needs a driver for CUDA {torch.version.cuda}: update the driver, "
        "or install a build of torch for the CUDA version that nvidia-smi shows."
    )


@cache
def warn_once_of_unusable_gpus() -> None:
    if reason := why_gpus_are_unusable():
        log.warning("%s Running on the CPU.", reason)
