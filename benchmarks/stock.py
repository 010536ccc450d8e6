"""Plain cross-entropy as people write it, with torchvision's loader or timm's. Prints each epoch's seconds.

python -m benchmarks.stock FOLDER --loader torchvision --model resnet50
"""

import argparse
import json
import os
import time
from collections.abc import Iterable

import timm
import timm.data
import torch
import torch.nn.functional as F
from torchvision import datasets, transforms

from winnow.data_pipelines.cores import usable_cores
from winnow.trainer.config import RuntimeSettings
from winnow.trainer.runtime.device import use_bf16


def make_loader(
    arguments: argparse.Namespace, device: torch.device
) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    on_gpu = device.type == "cuda"
    workers = usable_cores()
    if arguments.loader == "timm":
        return timm.data.create_loader(
            timm.data.create_dataset("", arguments.folder),
            arguments.image_size,
            arguments.batch_size,
            is_training=True,
            color_jitter=0,
            num_workers=workers,
            pin_memory=on_gpu,
            device=device,
        )
    steps = [
        transforms.RandomResizedCrop(arguments.image_size),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    return torch.utils.data.DataLoader(
        datasets.ImageFolder(arguments.folder, transforms.Compose(steps)),
        arguments.batch_size,
        shuffle=True,
        num_workers=workers,
        pin_memory=on_gpu,
        persistent_workers=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--loader", choices=["torchvision", "timm"], required=True)
    parser.add_argument("--model", required=True)
    for name in ("--image-size", "--batch-size", "--epochs"):
        parser.add_argument(name, type=int, required=True)
    arguments = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(arguments.model, num_classes=len(os.listdir(arguments.folder)))  # noqa: PTH208
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=5e-4)
    loader, bf16, seconds = make_loader(arguments, device), use_bf16(RuntimeSettings(), device), []
    for _ in range(arguments.epochs):
        started = time.perf_counter()
        for images, labels in loader:
            pixels = images.to(device, non_blocking=True, memory_format=torch.channels_last)
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = F.cross_entropy(model(pixels), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
