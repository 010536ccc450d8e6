"""A rank of `winnow train` that prints what each step launches and sends. For torchrun, on CPUs.

The step is traced as for a GPU, but its graphs are run as they are, and not turned into kernels.
"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._guards import TracingContext
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from winnow.trainer.cli import main
from winnow.trainer.training.engine import Engine


class StepCounter(TorchDispatchMode):
    """Counts the operations that would launch kernels, and the bytes handed to collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch would compile nothing under this mode

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        if operation.namespace == "c10d":
            sent = [part for part in tree_leaves(arguments) if isinstance(part, torch.Tensor)][-1]
            self.bytes[name.rstrip("_")] += sent.nbytes
        if not (operation.is_view or name in ("empty", "new_empty") or operation.namespace == "profiler"):
            self.operations[name] += 1
        return operation(*arguments, **(options or {}))


@dataclass
class Graphs:
    """A backend that notes what it is given."""

    count: int = 0
    unfit: list[str] = field(default_factory=list)  # what would keep Inductor from using CUDA graphs

    def forward(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable:
        self.count += 1
        facts: Any = TracingContext.get().fw_metadata
        self.unfit += [
            f"a change to input {index}, whose address may change"
            for index, info in enumerate(facts.input_info)
            if info.mutates_data and index not in facts.static_input_indices
        ]
        return self.backward(graph, inputs)

    def backward(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable:
        self.unfit += [f"the number {each} as an input" for each in inputs if not torch.is_tensor(each)]
        if node := get_first_incompatible_cudagraph_node(graph):
            self.unfit.append(str(node.target))

        def uncounted(*arguments: Any) -> Any:
            with _disable_current_modes():
                return graph(*arguments)

        return make_boxed_func(uncounted)


@contextmanager
def compiling_on_a_cpu() -> Iterator[Graphs]:
    graphs = Graphs()
    # Inductor also keeps changes to inputs inside the graph.
    backend = aot_autograd(
        fw_compiler=graphs.forward, bw_compiler=graphs.backward, keep_inference_input_mutations=True
    )
    torch.compiler.reset()
    counters.clear()
    with (
        patch("winnow.trainer.training.method_context.compile_mode", lambda _: "default"),
        patch("torch.compile", partial(torch.compile, backend=backend)),
    ):
        yield graphs


def graph_breaks() -> int:
    return counters["graph_break"].total()


def train_and_count(arguments: Sequence[str]) -> int:
    step = Engine.step
    steps: list[dict[str, Any]] = []

    def counted(*arguments: Any) -> Any:
        before = graphs.count
        with StepCounter() as counter:
            result = step(*arguments)
        steps.append(
            {"operations": counter.operations, "bytes": counter.bytes, "graphs": graphs.count - before}
        )
        return result

    with compiling_on_a_cpu() as graphs, patch.object(Engine, "step", counted):
        code = main(arguments)
    counts = {"steps": steps, "graph_breaks": graph_breaks(), "unfit": graphs.unfit}
    sys.stdout.write(f"step counts: {json.dumps(counts)}\n")  # one write, as ranks share it
    return code


if __name__ == "__main__":
    sys.exit(train_and_count(["train", *sys.argv[1:]]))
