"""Starts the scripts of `stock/` with the settings that suit the machine."""

import re
from functools import cache

from benchmarks.machine import ON_GPU
from benchmarks.processes import Finished, run_python

# What Winnow's command line tells glibc on a CPU.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run_stock(script: str, *arguments: object) -> Finished:
    environment = {} if ON_GPU else _KEEP_FREED_MEMORY
    return run_python("-m", f"benchmarks.stock.{script}", *arguments, environment=environment)


def printed(finished: Finished, name: str) -> str:
    """The value on a script's line `NAME: VALUE`."""
    return re.findall(rf"^{name}: (.*)", finished.output, re.MULTILINE)[-1]


@cache
def faster_precision(model: str, image_size: int, training: bool) -> str:
    flags = [f"--model={model}", f"--image-size={image_size}", *(["--training"] if training else [])]
    return printed(run_stock("precision", *flags), "faster")


def model_flags(model: str, image_size: int, training: bool = False) -> list[str]:
    precision = faster_precision(model, image_size, training)
    return [f"--model={model}", f"--image-size={image_size}", f"--precision={precision}"]
