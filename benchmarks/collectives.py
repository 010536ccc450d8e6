"""A rank of `winnow train` that prints the bytes which each step hands to collectives. For torchrun."""

import json
import sys
from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from winnow.trainer.cli import main
from winnow.trainer.training.engine import Engine


class CollectiveCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation.namespace == "c10d":
            sent = [part for part in tree_leaves(arguments) if isinstance(part, torch.Tensor)][-1]
            self.bytes[operation.__name__.partition("_.")[0]] += sent.nbytes
        return operation(*arguments, **(options or {}))


def count_in_every_step() -> None:
    step = Engine.step

    def counted(*arguments: Any) -> Any:
        with CollectiveCounter() as counter:
            result = step(*arguments)
        sys.stdout.write(f"collective bytes: {json.dumps(counter.bytes)}\n")  # one write, as ranks share it
        return result

    Engine.step = counted  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    count_in_every_step()
    sys.exit(main(["train", *sys.argv[1:]]))
