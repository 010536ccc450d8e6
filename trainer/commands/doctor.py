"""`winnow doctor`. The branches for a GPU have never run on one."""

import io
import logging
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from winnow.data_pipelines.cores import usable_cores
from winnow.data_pipelines.errors import EXTRA_PACKAGES, WinnowError
from winnow.data_pipelines.loading.decoders import dali_extra, make_decoder
from winnow.data_pipelines.loading.views import CENTRAL, Framing
from winnow.trainer.commands.train import train
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.compiling import build_trial_kernel
from winnow.trainer.runtime.device import CORES_PER_GPU, use_bf16
from winnow.trainer.runtime.environment import listening_on_loopback
from winnow.trainer.runtime.gpus import usable_gpus, why_gpus_are_unusable
from winnow.trainer.runtime.ranks import Ranks

log = logging.getLogger("winnow")

_SIDE = 32
_COLOURS = {"red": (200, 40, 40), "blue": (40, 40, 200)}
_TRIAL = {
    "model.name": "resnet10t",
    "model.pretrained": False,
    "data.image_size": _SIDE,
    "epochs": 2,
    "batch_size": 16,
    "metrics.port": None,
}
_SHARED_MEMORY_BYTES = 2**30


class Check(NamedTuple):
    name: str
    passed: bool
    found: str
    advice: str  # blank if there is nothing to change


class _Found(NamedTuple):
    text: str
    advice: str = ""
    passed: bool = True


def doctor() -> list[Check]:
    """Try each part that training needs. A part that fails does not stop the others."""
    ranks = Ranks.current()
    # A check, and what to do if it raises an error.
    trials: dict[str, tuple[Callable[[], _Found], str]] = {
        "software": (_software, "Install Winnow again."),
        "driver": (_driver, "Install NVIDIA's driver again, or restart the machine after its update."),
        "GPUs": (_gpus, "Free the GPUs, or install a build of torch that supports them."),
        "cores": (_cores, ""),
        "decoder": (
            lambda: _decoder(ranks),
            f"Run pip install {EXTRA_PACKAGES[dali_extra()]}, or train with --set data.decoder=pillow.",
        ),
        "precision": (lambda: _precision(ranks), "Train with --set runtime.precision=fp32."),
        "compiler": (
            lambda: _compiler(ranks),
            "Install g++ and Python's headers, or train with --set runtime.compile=off.",
        ),
        "NCCL": (_nccl, "Run this again with NCCL_DEBUG=INFO to see why."),
        "training": (lambda: _training(ranks), "Mend any check above that failed, and try again."),
    }
    checks = []
    for name, (trial, remedy) in trials.items():
        try:
            found = trial()
        except Exception as error:  # each library fails in its own way
            found = _Found(f"{type(error).__name__}: {str(error).strip()}", remedy, passed=False)
        checks.append(Check(name, found.passed, found.text, found.advice))
        log.info("%s", _describe(checks[-1]))
    return checks


def _describe(check: Check) -> str:
    mark = "FAILED" if not check.passed else "note" if check.advice else "ok"
    lines = [*check.found.splitlines(), *check.advice.splitlines()]
    return f"{mark:<8}{check.name:<11}" + f"\n{'':<19}".join(lines)


def _software() -> _Found:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return _Found(f"Python {platform.python_version()}, torch {torch.__version__} {build}")


def _driver() -> _Found:
    if not shutil.which("nvidia-smi"):
        return _Found("nvidia-smi is not installed")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60)
    if answer.returncode:
        raise WinnowError(answer.stdout)
    version = answer.stdout.split()[0]
    if not torch.version.cuda:
        return _Found(version, "Install a build of torch with CUDA.", passed=False)
    if not torch.cuda.device_count():
        advice = (
            "torch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that LD_LIBRARY_PATH leads to libcuda.so."
        )
        return _Found(version, advice, passed=False)
    return _Found(version)


def _gpus() -> _Found:
    if reason := why_gpus_are_unusable():
        return _Found("none that can be used", reason, passed=False)
    lines = []
    for index in range(usable_gpus()):
        square = torch.ones(8, 8, device=torch.device("cuda", index))
        (square @ square).sum().item()  # fails if torch has no kernels for this GPU
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(index))
        lines.append(f"{torch.cuda.get_device_name(index)}, {free:.0f} of {total:.0f} GiB free")
    return _Found("\n".join(lines) or "none: Winnow runs on the CPU")


def _cores() -> _Found:
    cores, wanted = usable_cores(), CORES_PER_GPU * usable_gpus()
    return _Found(
        str(cores), f"The GPUs may wait for data. Give them {wanted} cores." if cores < wanted else ""
    )


def _decoder(ranks: Ranks) -> _Found:
    decoder, colour, encoded = make_decoder(None, ranks.device, 1), _COLOURS["red"], io.BytesIO()
    Image.new("RGB", (_SIDE, _SIDE), colour).save(encoded, "JPEG")
    boxes = Framing(_SIDE, 1.0).boxes(np.array([_SIDE]), np.array([_SIDE]), CENTRAL)
    pixels = decoder([memoryview(encoded.getvalue())], boxes, _SIDE).cpu()
    if (pixels - torch.tensor(colour)).abs().max() > 8:
        raise WinnowError(f"{decoder.name} gave wrong pixels.")
    has_choice = ranks.on_gpu and decoder.name != "dali"
    advice = f"To decode with DALI, run pip install {EXTRA_PACKAGES[dali_extra()]}" if has_choice else ""
    return _Found(f"{decoder.name} on {ranks.device}", advice)


def _precision(ranks: Ranks) -> _Found:
    return _Found("bf16" if use_bf16(RuntimeSettings(), ranks.device) else "fp32: this device has no bf16")


def _compiler(ranks: Ranks) -> _Found:
    if not ranks.on_gpu:
        return _Found("not needed on a CPU")
    build_trial_kernel(ranks.device)
    return _Found("torch.compile builds a kernel")


def _nccl() -> _Found:
    if not (gpus := usable_gpus()):
        return _Found("not needed on a CPU")
    if not dist.is_nccl_available():
        return _Found("missing", "Install a build of torch for Linux with CUDA.", passed=False)
    ones = [torch.ones(8, device=torch.device("cuda", index)) for index in range(gpus)]
    with listening_on_loopback():
        torch.cuda.nccl.all_reduce(ones)
    if any(total.ne(gpus).any() for total in ones):
        raise WinnowError("A sum across the GPUs was wrong.")
    is_cramped = gpus > 1 and shutil.disk_usage("/dev/shm").total < _SHARED_MEMORY_BYTES
    return _Found(
        f"{'.'.join(map(str, torch.cuda.nccl.version()))} sums across {gpus} GPUs",
        "Ranks share memory through /dev/shm. Enlarge it, as by docker run --shm-size=1g."
        if is_cramped
        else "",
    )


def _training(ranks: Ranks) -> _Found:
    def quiet(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    log.addFilter(quiet)
    try:
        with tempfile.TemporaryDirectory() as folder:
            train(_write_images(Path(folder, "images")), Path(folder, "run"), settings=_TRIAL)
            epochs = RunFolder(Path(folder, "run")).read_metrics()
    finally:
        log.removeFilter(quiet)
    if any(epoch.skipped_steps for epoch in epochs):
        raise WinnowError("The loss was not finite.")
    return _Found(f"{len(epochs)} short epochs of {_TRIAL['model.name']} on {ranks.device}")


def _write_images(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for name, colour in _COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number, pixels in enumerate(rng.normal(colour, 30, (16, _SIDE, _SIDE, 3))):
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.jpg")
    return folder
