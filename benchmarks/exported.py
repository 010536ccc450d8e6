"""An exported model, applied as its user would: timm's own transform, and no code of Winnow's."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

import winnow

_BATCH_SIZE = 16


def agreement_with_predict(run: Path, files: Sequence[Path]) -> list[int]:
    """How many of the images get `predict`'s class from timm, and from ONNX Runtime."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import, or it reports to its maker
    import onnxruntime

    with TemporaryDirectory() as folder:
        winnow.export(run, timm=f"{folder}/timm", onnx=f"{folder}/model.onnx")
        model: Any = timm.create_model(f"local-dir:{folder}/timm", pretrained=True).eval()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batches = torch.stack([transform(Image.open(file).convert("RGB")) for file in files]).split(_BATCH_SIZE)
    with torch.inference_mode():
        by_timm = np.concatenate([model(batch).numpy() for batch in batches])
    by_onnx = np.concatenate([session.run(["logits"], {"images": batch.numpy()})[0] for batch in batches])
    names, predicted = np.array(model.pretrained_cfg["label_names"]), winnow.predict(run, files)
    expected = [label for _, label, _ in predicted]
    return [int((names[logits.argmax(axis=1)] == expected).sum()) for logits in (by_timm, by_onnx)]
