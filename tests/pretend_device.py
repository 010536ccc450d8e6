"""A device that computes on the CPU, but keeps the rules of a GPU.

    with pretend_device():
        winnow.train(...)

Ranks get the device `cpu:1`. torch forgets that index, so the storages that are on it carry a mark. The block
fails at its end, naming each line that mixed devices, gave NumPy a device tensor, gave a collective a host
tensor, or waited for the device inside a step. It reaches no branch for CUDA, no stream and no other thread.
"""

import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from winnow.trainer.runtime.environment import environment
from winnow.trainer.runtime.gpus import asking_cuda_itself
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training.engine import Engine

aten = torch.ops.aten

DEVICE = torch.device("cpu", 1)
_MARK = "is_on_pretend_device"
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or the shape of it.
_WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_check_errors),
}


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


def _holder(tensor):
    """Views share their storage's mark. A sparse tensor has no storage of its own."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def is_on_device(tensor):
    return hasattr(_holder(tensor), _MARK)


def _mark(result):
    for tensor in _tensors([result]):
        setattr(_holder(tensor), _MARK, True)
    return result


class _Generator(torch.Generator):
    def __init__(self, device="cpu"):
        self.is_on_device = torch.device(device) == DEVICE


class Record:
    def __init__(self):
        self.faults = set()
        self.steps = self.operations = 0  # on the device
        self.in_step = False
        # Where the Python call that is under way puts what it makes.
        self.makes_on_device = False

    def fault(self, what):
        frames = traceback.extract_stack()
        ours = [each for each in frames if "site-packages" not in each.filename and each.filename != __file__]
        self.faults.add(f"{what}, at {ours[-1].filename}:{ours[-1].lineno}")

    def wait(self, what):
        if self.in_step:
            self.fault(f"A step waits for {what}")

    def collective(self, name, tensors):
        if not all(map(is_on_device, tensors)):
            self.fault(f"A host tensor in the collective {name}")


class _Placement(TorchFunctionMode):
    """Python's view: where a tensor says it is, and the calls that move or make one."""

    def __init__(self, record):
        super().__init__()
        self._record = record

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, record, name = options or {}, self._record, getattr(function, "__name__", "")
        from_device = any(map(is_on_device, _tensors((*arguments, *options.values()))))
        if name == "__get__" and from_device and function.__self__ is torch.Tensor.device:
            return DEVICE
        if name == "cpu":
            return self._move(arguments[0], "cpu")
        if name == "to":
            return self._move(*arguments, **options)
        if from_device and name in ("numpy", "__array__") and not options.get("force"):
            record.fault("NumPy is given a device tensor")
        if from_device and name == "tolist":
            record.wait(name)

        device = options.get("device")
        on_device = from_device if device is None else torch.device(device) == DEVICE
        if (generator := options.get("generator")) and getattr(generator, "is_on_device", False) != on_device:
            record.fault("A generator of another device")
        if name in ("tensor", "as_tensor", "new_tensor") and on_device:
            if isinstance(arguments[-1], torch.Tensor):
                return self._move(arguments[-1], DEVICE, options.get("dtype"), copy=name != "as_tensor")
            record.wait("an upload")
            return _mark(function(*arguments, **options).clone())  # or it might share a NumPy array
        return self._call(on_device, function, *arguments, **options)

    def _move(self, tensor, *arguments, copy=False, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        if device is not None and device.type != "cpu":
            return tensor.to(*arguments, **options)
        model = next(_tensors(arguments), tensor if device is None else None)
        to_device = device == DEVICE if model is None else is_on_device(model)
        crosses = to_device != is_on_device(tensor)
        if crosses and not non_blocking:
            self._record.wait("a copy between host and device")
        options = {"copy": copy or crosses, "memory_format": layout or torch.preserve_format}
        return self._call(to_device, tensor.to, dtype or tensor.dtype, **options)

    def _call(self, on_device, function, /, *arguments, **options):
        before, self._record.makes_on_device = self._record.makes_on_device, on_device
        try:
            return function(*arguments, **options)
        finally:
            self._record.makes_on_device = before


class _Rules(TorchDispatchMode):
    """The kernels' view, which includes the backward pass."""

    def __init__(self, record):
        super().__init__()
        self._record = record

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, record, kind = options or {}, self._record, operation.overloadpacket
        with torch._C.DisableTorchFunction():
            inputs = list(_tensors((*arguments, *options.values())))
            on_host = [tensor for tensor in inputs if not is_on_device(tensor)]
            on_device = len(on_host) < len(inputs)
            if operation.namespace == "c10d" and kind is not torch.ops.c10d.barrier:
                record.collective(kind, inputs)
            elif on_device:
                record.operations += 1
                self._check(operation, arguments, options, on_host)
            result = operation(*arguments, **options)
            if kind is aten._to_copy or not inputs or options.get("device") is not None:
                on_device = record.makes_on_device
            return _mark(result) if on_device and not operation._schema.is_mutable else result

    def _check(self, operation, arguments, options, on_host):
        record, kind = self._record, operation.overloadpacket
        if kind is aten.copy_:
            if on_host and arguments[1].dim() and not any(arguments[2:]):
                record.wait("a copy between host and device")
            return
        if kind in _INDEXING and is_on_device(arguments[0]):
            indices = list(_tensors(arguments[1]))
            if any(index.dtype == torch.bool or not is_on_device(index) for index in indices):
                record.wait("a mask or a host tensor as an index")
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        # A single number on the host may take part, but cannot take the result.
        if any(
            tensor.dim() or (operation._schema.is_mutable and tensor is arguments[0]) for tensor in on_host
        ):
            record.fault(f"Mixed devices in {kind}")
        if kind in _WAITING or (kind is aten.repeat_interleave and options.get("output_size") is None):
            record.wait(kind)


def _group_by_device(*arguments, group=torch._C._group_tensors_by_device_and_dtype):
    """Optimizers ask C++ where their tensors are."""
    return {
        (DEVICE if is_on_device(lists[0][0]) else device, dtype): (lists, indices)
        for (device, dtype), (lists, indices) in group(*arguments).items()
    }


@contextmanager
def pretend_device():
    with environment(DS_ACCELERATOR="cpu"), asking_cuda_itself():
        from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    record, current, step = Record(), Ranks.current, Engine.step

    def watched_step(*arguments):
        record.in_step, record.steps = True, record.steps + 1
        try:
            return step(*arguments)
        finally:
            record.in_step = False

    def watched_collective(name):
        """A lone rank skips its collectives, so their tensors are checked on the way in."""
        collective = getattr(Ranks, name)

        def watched(ranks, tensor):
            record.collective(name, [tensor])
            return collective(ranks, tensor)

        return patch.object(Ranks, name, watched)

    with ExitStack() as stack:
        for part in (
            patch.object(Ranks, "current", lambda: replace(current(), device=DEVICE)),
            patch.object(Ranks, "alone", lambda: Ranks(0, 1, 0, 1, DEVICE)),
            patch.object(CPU_Accelerator, "device_name", lambda *_: str(DEVICE)),
            patch.object(Engine, "step", watched_step),
            patch.object(torch, "Generator", _Generator),
            patch.object(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device),
            *map(watched_collective, ("sum", "broadcast", "start_gather")),
            _Placement(record),
            _Rules(record),
        ):
            stack.enter_context(part)
        yield record
    assert not record.faults, "\n".join(sorted(record.faults))
    assert record.operations, "Nothing ran on the device."
