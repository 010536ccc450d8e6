"""Predictions, or a label audit, as people write them with torchvision, timm and cleanlab.

python -m benchmarks.stock_inference FOLDER OUT.csv --model resnet18.tv_in1k --image-size 128 [--audit]
"""

import argparse
import csv
from pathlib import Path

import timm
import torch
from torchvision import datasets, transforms

from winnow.data_pipelines.cores import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--audit", action="store_true")
    arguments = parser.parse_args()

    steps = [
        transforms.Resize(round(arguments.image_size / 0.875)),
        transforms.CenterCrop(arguments.image_size),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    images = datasets.ImageFolder(arguments.folder, transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(images, 64, num_workers=usable_cores())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    classes = 0 if arguments.audit else len(images.classes)
    model = timm.create_model(arguments.model, pretrained=True, num_classes=classes).eval()
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, enabled=arguments.bf16):
        batches = [model(pixels.to(device, memory_format=torch.channels_last)) for pixels, _ in loader]
    outputs = torch.cat(batches).float().cpu().numpy()

    answers = outputs.argmax(axis=1)
    if arguments.audit:
        from benchmarks.cleanlab_audit import flagged_by_cleanlab

        answers = flagged_by_cleanlab(outputs, torch.tensor(images.targets).numpy(), 0.01)
    with arguments.out.open("w", newline="") as table:
        csv.writer(table).writerows(zip((path for path, _ in images.samples), answers, strict=True))


if __name__ == "__main__":
    main()
