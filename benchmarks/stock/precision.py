"""Time a few steps of a model in fp32 and under bf16 autocast, and print which is faster."""

import argparse
import timeit

import torch

from benchmarks.stock.infer import BATCH_SIZE, create_model

_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--training", action="store_true")
    arguments = parser.parse_args()

    size, training = arguments.image_size, arguments.training
    model = create_model(arguments.model, size).train(training)
    device = next(model.parameters()).device
    pixels = torch.randn(BATCH_SIZE, size, size, 3, device=device).permute(0, 3, 1, 2)

    def step(precision: str) -> None:
        with (
            torch.set_grad_enabled(training),
            torch.autocast(device.type, torch.bfloat16, precision == "bf16"),
        ):
            total = model(pixels).sum()
        if training:
            total.backward()
        total.item()  # waits for the device

    def seconds(precision: str) -> float:
        return min(timeit.repeat(lambda: step(precision), number=1, repeat=1 + _STEPS)[1:])

    print("faster:", min(("fp32", "bf16"), key=seconds))


if __name__ == "__main__":
    main()
