"""Encoded images and crop boxes in, a uint8 batch on the device out."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from winnow.data_pipelines.errors import WinnowError, import_extra

log = logging.getLogger("winnow")

DecoderName = Literal["dali", "torchcodec", "pillow"]


class Decoder(Protocol):
    name: DecoderName

    def __call__(
        self, images: Sequence[memoryview], boxes: NDArray[np.int32], size: int, bicubic: bool = False
    ) -> torch.Tensor:
        """[views, images, size, size, 3], for boxes as `Framing.boxes` gives them."""


def dali_extra() -> str:
    """The one whose CUDA version is torch's."""
    return "dali-cuda12" if str(torch.version.cuda).startswith("12.") else "dali-cuda13"


def make_decoder(name: DecoderName | None, device: torch.device, threads: int) -> Decoder:
    """The named decoder; with no name, the fastest that this installation has for the device."""
    if name == "dali" or (name is None and find_spec("nvidia") and find_spec("nvidia.dali")):
        import_extra("nvidia.dali", dali_extra())
        from winnow.data_pipelines.loading.decoders.dali import DaliDecoder

        return DaliDecoder(device, threads)
    from winnow.data_pipelines.loading.decoders.pillow import PillowDecoder
    from winnow.data_pipelines.loading.decoders.torchcodec import TorchCodecDecoder

    if name == "torchcodec":
        return TorchCodecDecoder(device, threads)
    if name is None and device.type == "cuda":
        try:
            return TorchCodecDecoder(device, threads)
        except WinnowError as error:
            log.warning("Decoding on the CPU, which may keep the GPU waiting. %s", error)
    return PillowDecoder(device, threads)
