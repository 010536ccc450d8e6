"""The host's time for a step, with DeepSpeed's engine and without.

python -m benchmarks.deepspeed_overhead [--out results.json]

The network has ResNet-50's layers and almost no width, so most of its cost is for each call and tensor.
"""

import argparse
from pathlib import Path

import timm
import torch

from benchmarks.output import publish, summarise
from benchmarks.timing import seconds
from winnow.trainer.training.deepspeed_setup import wrap_in_deepspeed
from winnow.trainer.runtime.ranks import Ranks

STEPS = 100


def narrow_resnet(device: torch.device) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = timm.create_model("resnet50", channels=(4, 4, 4, 4), num_classes=10).to(device)
    return model, torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, fused=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    ranks, out = Ranks.current(), parser.parse_args().out
    images = torch.randn(2, 3, 32, 32, device=ranks.device).contiguous(memory_format=torch.channels_last)
    with ranks.joined(timeout_seconds=60):
        engine = wrap_in_deepspeed(*narrow_resnet(ranks.device), {}, len(images), 1, ranks)
        model, optimizer = narrow_resnet(ranks.device)
        model.to(memory_format=torch.channels_last)

        def bare_step() -> None:
            model(images).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        def engine_step() -> None:
            engine.backward(engine(images).sum())
            engine.step()

        pairs = [(1000 * seconds(bare_step), 1000 * seconds(engine_step)) for _ in range(2 * STEPS)][STEPS:]
    publish(summarise([{"bare_ms": a, "deepspeed_ms": b, "overhead_ms": b - a} for a, b in pairs]), out)


if __name__ == "__main__":
    main()
