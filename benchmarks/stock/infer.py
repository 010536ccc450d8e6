"""Predictions from a trained model, or with no `--weights` a label audit by cleanlab."""

import argparse
import csv
import os
from pathlib import Path
from typing import Any

import timm
import torch
from torchvision import datasets, transforms

BATCH_SIZE = 256 if torch.cuda.is_available() else 32
_REGULARISATION = 0.01


def create_model(name: str, image_size: int, **options: Any) -> Any:
    config = timm.models.get_pretrained_cfg(name)
    size: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    model: Any = timm.create_model(name, **size, **options)
    return model.to("cuda" if torch.cuda.is_available() else "cpu", memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--weights")
    parser.add_argument("--classes", type=int, default=0)
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    arguments = parser.parse_args()

    images = datasets.ImageFolder(arguments.folder)
    model = create_model(
        arguments.model,
        arguments.image_size,
        pretrained=arguments.pretrained,
        checkpoint_path=arguments.weights,
        num_classes=arguments.classes,
    ).eval()
    steps = [
        transforms.Resize(round(arguments.image_size / 0.875)),
        transforms.CenterCrop(arguments.image_size),
        transforms.ToTensor(),
        transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
    ]
    images.transform = transforms.Compose(steps)
    device, workers = next(model.parameters()).device, len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(
        images, BATCH_SIZE, num_workers=workers, pin_memory=device.type == "cuda"
    )
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, arguments.precision == "bf16"):
        batches = [model(pixels.to(device, memory_format=torch.channels_last)) for pixels, _ in loader]
    outputs = torch.cat(batches).float().cpu().numpy()

    if arguments.weights:
        answers = outputs.argmax(axis=1)
    else:
        from benchmarks.stock.cleanlab_audit import flagged_by_cleanlab  # predicting need not wait for it

        answers = flagged_by_cleanlab(outputs, torch.tensor(images.targets).numpy(), _REGULARISATION)
    with arguments.out.open("w", newline="") as table:
        csv.writer(table).writerows(zip((path for path, _ in images.samples), answers, strict=True))


if __name__ == "__main__":
    main()
