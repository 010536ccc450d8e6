"""The delivered model, for people who do not have Winnow."""

import json
from pathlib import Path

import torch
from timm.models import save_for_hf

from winnow.data_pipelines.errors import import_extra
from winnow.data_pipelines.loading.views import timm_crop_share
from winnow.trainer.models.weights import load_delivered_model
from winnow.trainer.runs.folder import RunFolder, RunInfo


def write_timm(run: RunFolder, folder: Path) -> None:
    """A folder for `timm.create_model("local-dir:FOLDER", pretrained=True)`."""
    info = run.read_info()
    save_for_hf(
        load_delivered_model(run),
        str(folder),
        model_config={"label_names": info.classes},
        data_config=_preprocessing(info),
        safe_serialization=True,
    )


def write_onnx(run: RunFolder, file: Path) -> None:
    """Normalised images in, logits out, for any batch size."""
    import_extra("onnxscript", "onnx")
    info = run.read_info()
    program = torch.onnx.export(
        load_delivered_model(run),
        (
            torch.zeros(2, 3, info.image_size, info.image_size),
        ),  # a batch of one would be taken for a constant
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    metadata = {"label_names": info.classes, **_preprocessing(info)}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    program.save(file)


def _preprocessing(info: RunInfo) -> dict[str, object]:
    return {
        "input_size": (3, info.image_size, info.image_size),
        "mean": info.mean,
        "std": info.std,
        "crop_pct": timm_crop_share(info.image_size, info.crop_share),
        "crop_mode": "center",
        "interpolation": "bicubic" if info.bicubic else "bilinear",
    }
