"""Decoding by DALI: nvJPEG on a GPU, a thread pool on the CPU."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray

from winnow.data_pipelines.loading.decoders import DecoderName


class DaliDecoder:
    name: DecoderName = "dali"

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        # Training, evaluation and a trusted stream each keep a pipeline.
        self._pipeline = lru_cache(maxsize=3)(self._build_pipeline)

    def __call__(
        self, images: Sequence[memoryview], boxes: NDArray[np.int32], size: int, bicubic: bool = False
    ) -> torch.Tensor:
        top, left, side, flipped = np.moveaxis(boxes.astype(np.float32, order="C"), -1, 0)
        # DALI mirrors a region whose end lies before its start.
        starts = np.stack([top, left + side * flipped], axis=-1)
        ends = np.stack([top + side, left + side * (1 - flipped)], axis=-1)
        views = self._pipeline(len(images), len(boxes), size, bicubic).run(
            encoded=[np.frombuffer(image, dtype=np.uint8) for image in images],
            **{f"start{view}": start for view, start in enumerate(starts)},
            **{f"end{view}": end for view, end in enumerate(ends)},
        )
        batch = torch.empty(len(boxes), len(images), size, size, 3, dtype=torch.uint8, device=self._device)
        stream = torch.cuda.current_stream(self._device) if batch.is_cuda else None
        for view, target in zip(views, batch, strict=True):
            feed_ndarray(view.as_tensor(), target, cuda_stream=stream)
        return batch

    def _build_pipeline(self, batch_size: int, views: int, size: int, bicubic: bool) -> Pipeline:
        on_gpu = self._device.type == "cuda"
        pipeline = Pipeline(
            batch_size=batch_size,
            num_threads=self._threads,
            device_id=self._device.index if on_gpu else None,
            prefetch_queue_depth=1,
        )
        with pipeline:
            decoded = fn.decoders.image(
                fn.external_source(name="encoded", dtype=types.DALIDataType.UINT8),
                device="mixed" if on_gpu else "cpu",
                output_type=types.DALIImageType.RGB,
                adjust_orientation=False,
            )
            crops = [
                fn.resize(
                    decoded,
                    size=[size, size],
                    interp_type=types.DALIInterpType.INTERP_CUBIC
                    if bicubic
                    else types.DALIInterpType.INTERP_LINEAR,
                    roi_start=fn.external_source(name=f"start{view}", dtype=types.DALIDataType.FLOAT),
                    roi_end=fn.external_source(name=f"end{view}", dtype=types.DALIDataType.FLOAT),
                )
                for view in range(views)
            ]
            pipeline.set_outputs(*crops)
        pipeline.build()
        return pipeline
