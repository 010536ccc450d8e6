"""The hardware that the benchmarks run on, and what Winnow picks for it."""

import platform
import re
from functools import cache
from pathlib import Path

import torch

from winnow.data_pipelines.cores import usable_cores
from winnow.data_pipelines.loading.decoders import make_decoder
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.runtime.device import use_bf16

ON_GPU = torch.cuda.is_available()
CORES = usable_cores()


def describe_cores(count: int) -> str:
    return "one core" if count == 1 else f"{count} cores"


@cache
def describe_machine() -> str:
    device = torch.device("cuda" if ON_GPU else "cpu")
    gpu = f"one {torch.cuda.get_device_name()}" if ON_GPU else "no GPU"
    precision = "bf16" if use_bf16(RuntimeSettings(), device) else "fp32"
    decoder = make_decoder(None, torch.device("cpu"), 1).name
    return f"{describe_cores(CORES)} ({_processor()}), {gpu}, {precision}, {decoder} decoder"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()
