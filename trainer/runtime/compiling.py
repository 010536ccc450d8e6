"""`torch.compile`, and where its kernels are kept. It has never run on a GPU."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

import torch

from winnow.trainer.config import CompileMode
from winnow.trainer.runtime.environment import environment

F = TypeVar("F", bound=Callable)


@dataclass(frozen=True)
class Compiler:
    mode: CompileMode = "off"

    def __call__(self, function: F, cuda_graphs: bool = False) -> F:
        """With `cuda_graphs`, and a mode that uses them, each call overwrites the results of the last."""
        if self.mode == "off":
            return function
        return cast(F, torch.compile(function, mode=self.mode if cuda_graphs else None, dynamic=False))


def build_trial_kernel(device: torch.device) -> None:
    """Fails without a C compiler or Python's headers, and on a GPU that is too old for Triton."""
    torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device)).sum().item()


def lasting_kernel_cache() -> AbstractContextManager[None]:
    """torch's own is a temporary folder, which a reboot or the next job of a scheduler does not have."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() != default_cache_dir():  # the user's choice
        return nullcontext()
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "winnow", "inductor")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # a container may have no home to write to
        return nullcontext()
    return environment(TORCHINDUCTOR_CACHE_DIR=str(folder)) if os.access(folder, os.W_OK) else nullcontext()
