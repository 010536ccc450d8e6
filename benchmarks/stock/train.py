"""Plain cross-entropy, with torchvision's loader or timm's. Prints each epoch's seconds."""

import argparse
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
import torch.nn.functional as F
from torchvision import datasets, transforms


def make_loader(arguments: argparse.Namespace, on_gpu: bool) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    workers = len(os.sched_getaffinity(0))
    if arguments.loader == "timm":
        return timm.data.create_loader(
            timm.data.create_dataset("", str(arguments.folder)),
            arguments.image_size,
            arguments.batch_size,
            is_training=True,
            color_jitter=0,
            num_workers=workers,
            pin_memory=on_gpu,
            device=torch.device("cuda" if on_gpu else "cpu"),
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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--loader", choices=["torchvision", "timm"], required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--compile", default="off", help="a mode of torch.compile")
    for name in ("--image-size", "--batch-size", "--epochs"):
        parser.add_argument(name, type=int, required=True)
    arguments = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    torch.backends.cudnn.benchmark = True
    classes = len(list(arguments.folder.iterdir()))
    model: Any = timm.create_model(arguments.model, arguments.pretrained, num_classes=classes)
    model.to(device, memory_format=torch.channels_last)
    if on_gpu and arguments.compile != "off":
        model.compile(mode=arguments.compile, dynamic=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=5e-4, fused=True)
    loader, seconds = make_loader(arguments, on_gpu), []
    for _ in range(arguments.epochs):
        started = time.perf_counter()
        for images, labels in loader:
            pixels = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
            with torch.autocast(device.type, torch.bfloat16, enabled=arguments.precision == "bf16"):
                loss = F.cross_entropy(model(pixels), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    print("epoch seconds:", json.dumps(seconds))


if __name__ == "__main__":
    main()
