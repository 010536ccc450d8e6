"""DeepSpeed's engine, with the defaults that would change a recipe or stall the device turned off."""

import logging
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from winnow.trainer.runtime.environment import environment
from winnow.trainer.runtime.ranks import Ranks


class _DataParallelOnly:
    """DeepSpeed's `mpu` interface. With it, gradients are reduced in the default group and not in a clone."""

    def get_data_parallel_group(self) -> Any:
        return dist.group.WORLD

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank()

    def get_data_parallel_world_size(self) -> int:
        return dist.get_world_size()

    def get_model_parallel_group(self) -> Any:
        return self._this_rank_alone

    def get_model_parallel_rank(self) -> int:
        return 0

    def get_model_parallel_world_size(self) -> int:
        return 1

    @cached_property
    def _this_rank_alone(self) -> Any:
        """Only gradient clipping asks for it, on all ranks at once."""
        return dist.new_subgroups(group_size=1)[0]


def wrap_in_deepspeed(
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    section: dict[str, Any],
    micro_batch: int,
    accumulation: int,
    ranks: Ranks,
    bf16: bool,
) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "communication_data_type": "bf16" if bf16 else "fp32",
        "timers": {"throughput": {"enabled": False}},
    }
    module.to(memory_format=torch.contiguous_format)  # DeepSpeed cannot broadcast channels_last weights
    with ExitStack() as restore:
        logger = logging.getLogger("DeepSpeed")
        logger.addFilter(_errors_only)
        restore.callback(logger.removeFilter, _errors_only)
        # Left to itself, DeepSpeed may choose another device than the rank's.
        restore.enter_context(environment(DS_ACCELERATOR=ranks.device.type, LOCAL_RANK=str(ranks.local_rank)))
        import deepspeed  # slow, and only training needs it

        if "__compatible_ops__" not in vars(deepspeed.ops):
            # On a CPU it would compile a shared-memory op, which takes 25 s. No setting turns that off.
            deepspeed.ops.__compatible_ops__ = {}
            restore.callback(delattr, deepspeed.ops, "__compatible_ops__")
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=optimizer, config=config | section, mpu=_DataParallelOnly()
        )
    module.to(memory_format=torch.channels_last)
    engine.enable_backward_allreduce = False  # `GradientBuffer` asks for it
    return engine


def _errors_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
