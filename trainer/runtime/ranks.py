"""This process's place in the job, and the collectives between ranks."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from pydantic import TypeAdapter
from torch import Tensor

from winnow.data_pipelines.cores import usable_cores
from winnow.data_pipelines.errors import StorageError, WinnowError, path_mistake
from winnow.trainer.runtime.compiling import lasting_kernel_cache
from winnow.trainer.runtime.environment import listening_on_loopback
from winnow.trainer.runtime.gpus import asking_cuda_itself, usable_gpus, warn_once_of_unusable_gpus
from winnow.trainer.runtime.stopping import CannotCommunicate, PeerLost

T = TypeVar("T")

_MAX_GPU_DECODING_THREADS = 8


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    device: torch.device

    @classmethod
    def current(cls) -> "Ranks":
        """From the caller's process group if there is one, and else from the launcher's variables."""
        if dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        else:
            rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        gpus = usable_gpus()
        # torchrun sets the first, deepspeed the second.
        launched = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE"))
        local_size = int(launched or min(world_size, gpus or world_size))
        local_rank = int(os.environ.get("LOCAL_RANK", rank % local_size))
        device = torch.device("cuda", local_rank) if gpus else torch.device("cpu")
        if local_rank == 0:
            warn_once_of_unusable_gpus()
        return cls(rank, world_size, local_rank, local_size, device)

    @classmethod
    def alone(cls) -> "Ranks":
        """For work that involves no other process, whatever launched this one."""
        device = torch.device("cuda", torch.cuda.current_device()) if usable_gpus() else torch.device("cpu")
        return cls(0, 1, 0, 1, device)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def cores(self) -> int:
        """This rank's share of the machine."""
        return max(1, usable_cores() // self.local_size)

    @property
    def decoding_threads(self) -> int:
        """For each thread, each of DALI's pipelines reserves 16 MB on the GPU and pins as much."""
        return min(self.cores, _MAX_GPU_DECODING_THREADS) if self.on_gpu else self.cores

    @contextmanager
    def joined(self, timeout_seconds: float) -> Iterator[None]:
        """A process group for the length of a `with` block: the caller's, if it made one."""
        if self.on_gpu and self.local_size > (gpus := torch.cuda.device_count()):
            raise WinnowError(f"{self.local_size} ranks were started on {gpus} GPUs. Start one for each GPU.")
        group = nullcontext() if dist.is_initialized() else self._own_group(timeout_seconds)
        interfaces = listening_on_loopback() if self.world_size == 1 else nullcontext()
        have_met = False
        try:
            with self._torch_settings(), interfaces, group:
                # NCCL connects in the first collective.
                have_met = self.sum(torch.ones(1, device=self.device)).item() > 1
                yield
        except torch.OutOfMemoryError as error:
            raise WinnowError(
                "The GPU ran out of memory. Run the command again with a lower runtime.device_batch_size."
            ) from error
        except RuntimeError as error:
            # gloo's errors have no class of their own.
            if isinstance(error, dist.DistError) or re.search("gloo|pair closure", str(error), re.I):
                raise self._explain(error, have_met) from error
            raise

    def _explain(self, error: RuntimeError, have_met: bool) -> WinnowError:
        is_own_fault = re.search("nccl(System|Internal|UnhandledCuda|Invalid)", str(error))
        if have_met and not is_own_fault:
            return PeerLost(f"Rank {self.rank} lost a peer. Run the same command again to resume. ({error})")
        return CannotCommunicate(
            f"Rank {self.rank} cannot communicate. Check that every rank started and can reach the others; "
            f"on GPUs, NCCL_DEBUG=INFO says more. ({error})"
        )

    @contextmanager
    def _torch_settings(self) -> Iterator[None]:
        """The global state of torch that a run changes. The caller's is put back afterwards."""
        with ExitStack() as restore:
            restore.enter_context(asking_cuda_itself())
            restore.enter_context(torch.random.fork_rng([self.device] if self.on_gpu else []))
            if self.on_gpu:
                restore.enter_context(torch.cuda.device(self.device))
                restore.enter_context(lasting_kernel_cache())
                restore.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True
            elif self.local_size > 1:
                restore.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.cores)  # ranks that each take every core are seven times slower
            yield

    @contextmanager
    def _own_group(self, timeout_seconds: float) -> Iterator[None]:
        excepthook, in_step = sys.excepthook, False
        dist.init_process_group(
            "nccl" if self.on_gpu else "gloo",
            store=dist.HashStore() if self.world_size == 1 else None,  # a lone rank needs no port
            rank=self.rank,
            world_size=self.world_size,
            timeout=timedelta(seconds=timeout_seconds),
        )
        sys.excepthook = excepthook  # torch replaces it, to put the rank before each line
        try:
            yield
            in_step = True
        finally:
            # NCCL would wait here for peers that are still in a collective, and hide this rank's error.
            if in_step or not self.on_gpu or self.world_size == 1:
                dist.destroy_process_group()

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum across ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def merge(self, tensor: Tensor) -> Tensor:
        """Join, in place and bit for bit, tensors whose elements are each zero on all ranks but one."""
        self.sum(tensor.view(-1).view(torch.uint8))
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def start_gather(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Begin to collect every rank's tensor. The function returned gives them, stacked in rank order."""
        if self.world_size == 1:
            return lambda: tensor[None]
        gathered = tensor.new_empty(self.world_size, *tensor.shape)
        work = dist.all_gather(list(gathered.unbind()), tensor.contiguous(), async_op=True)

        def finish() -> Tensor:
            work.wait()
            return gathered

        return finish

    def leader_bytes(self, content: bytes) -> bytes:
        """The leader's `content`, on every rank."""
        if self.world_size == 1:
            return content
        size = int(self.broadcast(torch.tensor(len(content), device=self.device)))
        if not size:
            return b""
        buffer = torch.frombuffer(bytearray(content if self.is_leader else size), dtype=torch.uint8)
        return self.broadcast(buffer.to(self.device)).cpu().numpy().tobytes()

    def leader_decides(self, decide: Callable[[], T], kind: type) -> T:
        """Run `decide` on the leader. Every rank gets its answer or its refusal."""
        outcome = TypeAdapter(tuple[kind | None, str, int])  # type: ignore[valid-type]
        message = b""
        if self.is_leader:
            try:
                message = outcome.dump_json((decide(), "", 0))
            except WinnowError as error:
                message = outcome.dump_json((None, str(error), error.exit_code))
            except OSError as error:
                cause = path_mistake(error) or StorageError(error)
                message = outcome.dump_json((None, str(cause), cause.exit_code))
        answer, refusal, exit_code = outcome.validate_json(self.leader_bytes(message))
        if exit_code:
            shared = (StorageError if exit_code == StorageError.exit_code else WinnowError)(refusal)
            shared.exit_code = exit_code
            raise shared
        return cast(T, answer)

    def leader_does(self, act: Callable[[], None]) -> None:
        """Every rank waits for `act`, and fails with it: a launcher ends all ranks when one exits."""
        self.leader_decides(act, object)
