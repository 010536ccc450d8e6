"""One optimizer step: forward and backward passes, one all-gather, the update. The host never waits in it.

Work on small tensors is compiled too, because a host launches it more slowly than a GPU does it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from winnow.data_pipelines.loading.loader import Images
from winnow.data_pipelines.randomness import keyed_seed
from winnow.trainer.config import Recipe, resolved
from winnow.trainer.methods.base import Batch, Method, Step
from winnow.trainer.models.capacity import images_that_fit
from winnow.trainer.models.optimizer import build_optimizer, create_state
from winnow.trainer.runtime.device import autocast
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.training.deepspeed_setup import wrap_in_deepspeed
from winnow.trainer.training.gradient_buffer import GradientBuffer
from winnow.trainer.training.state import flatten_state, require_whole_state


class StepResult(NamedTuple):
    loss_names: tuple[str, ...]
    by_rank: (
        Tensor  # [ranks, ...]: each rank's status, its share of each loss, and whether the step was skipped
    )


class Forward(NamedTuple):
    """Only `loss` carries a gradient."""

    loss: Tensor
    terms: dict[str, Tensor]
    logits: Tensor
    columns: Tensor | None
    shared: dict[str, Tensor]


class Objective(nn.Module):
    """The unit that DeepSpeed wraps and that is compiled. Autocast is inside, or DeepSpeed would undo it."""

    def __init__(self, method: Method, batch_size: int, accumulation: int) -> None:
        super().__init__()
        self.method = method
        self.bf16 = method.context.bf16
        self.batch_size = batch_size
        self.parts = method.context.ranks.world_size * accumulation
        # A CUDA graph's replay would overwrite the gradients accumulated so far.
        self._compute = method.context.compiled(Objective.compute, cuda_graphs=accumulation == 1)

    def forward(self, batch: Batch, inputs: Any) -> Forward:
        return self._compute(self, batch, inputs)

    def compute(self, batch: Batch, inputs: Any) -> Forward:
        with autocast(batch.views.device, self.bf16):
            output = self.method(batch, inputs)
        terms = {
            name: torch.where(batch.mask, loss, 0.0).sum() / self.batch_size
            for name, loss in output.losses.items()
        }
        return Forward(
            # DeepSpeed averages over ranks and micro-batches; each loss is already a share of the whole.
            torch.stack(list(terms.values())).sum() * self.parts,
            {name: term.detach() for name, term in terms.items()},
            output.logits.detach(),
            None if output.columns is None else output.columns.detach(),
            {name: rows.detach() for name, rows in (output.shared or {}).items()},
        )


class Engine:
    def __init__(self, method: Method, recipe: Recipe) -> None:
        self.method = method
        self.ranks = ranks = method.context.ranks
        self.batch_size = resolved(recipe.batch_size)
        method.to(ranks.device)

        share = -(-self.batch_size // ranks.world_size)
        self.accumulation = -(-share // (recipe.runtime.device_batch_size or self._capacity(recipe)))
        self.micro_batch = max(2, -(-share // self.accumulation))  # BatchNorm needs two
        lane_count = self.micro_batch * self.accumulation
        self.lanes = torch.arange(lane_count) + ranks.rank * lane_count
        self._device_lanes = (self.lanes % self.batch_size).to(ranks.device)

        objective = Objective(method, self.batch_size, self.accumulation)
        self.optimizer = build_optimizer(method, recipe.optimizer)
        self._deepspeed = wrap_in_deepspeed(
            objective,
            self.optimizer,
            recipe.deepspeed,
            self.micro_batch,
            self.accumulation,
            ranks,
            method.context.bf16,
        )
        self._optimizers = [self.optimizer, *method.needs.optimizers]
        for optimizer in self._optimizers:
            create_state(optimizer)
        require_whole_state(method, flatten_state(method.state()))
        method.train()
        self._trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._statistics = [
            statistic
            for module in method.modules()
            if isinstance(module, _BatchNorm) and module.training
            for statistic in (module.running_mean, module.running_var)
            if statistic is not None
        ]
        self._buffer = GradientBuffer(self._trained, self._deepspeed) if ranks.world_size > 1 else None

        compiled = method.context.compiled
        self._given, self._message = compiled(_given), compiled(_message)
        self._record = compiled(method.context.table.record)

    def step(self, images: Images, key: tuple[int, ...], lr: float, status: Sequence[float]) -> StepResult:
        """Train on this rank's share of a batch. `status` rides along to every rank."""
        ranks = self.ranks
        torch.manual_seed(keyed_seed("dropout", *key, ranks.rank))
        statistics = torch.cat(self._statistics) if self._statistics else None
        losses, shares = [], []
        for index in range(self.accumulation):
            part = slice(index * self.micro_batch, (index + 1) * self.micro_batch)
            forward = self._forward(images, part, Step(key, self._device_lanes[part], self.batch_size, lr))
            losses.append(forward.terms)
            shares += [forward.shared] if forward.shared else []
            is_last = index == self.accumulation - 1
            if is_last:
                own = torch.tensor(status, dtype=torch.float32, pin_memory=ranks.on_gpu)
                message = self._message(own.to(ranks.device, non_blocking=True), losses, shares)
                # Started here, so that it overlaps the backward pass.
                gathered = ranks.start_gather(message)
            self._deepspeed.backward(forward.loss, scale_wrt_gas=self.accumulation > 1)
            if not is_last:
                self._deepspeed.step()  # only counts the micro-batch

        skipped = self._update(lr)
        if statistics is not None:
            self._restore_statistics(statistics, skipped)
        heads, tails = gathered().tensor_split([len(status) + len(forward.terms)], dim=1)
        self.method.after_update(_taken_apart(tails, forward.shared, self.batch_size) if shares else {})
        return StepResult(tuple(forward.terms), torch.cat([heads, skipped.expand(len(heads), 1)], dim=1))

    def share_statistics(self) -> None:
        """Give every rank the leader's BatchNorm statistics, so that all evaluate the same model."""
        if self._statistics:
            self._set_statistics(self.ranks.broadcast(torch.cat(self._statistics)))

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        method = flatten_state(self.method.state())
        optimizer = {
            name: each.state[p] for name, p in method.items() for each in self._optimizers if p in each.state
        }
        return {
            name: t.detach() for name, t in flatten_state({"method": method, "optimizer": optimizer}).items()
        }

    def _forward(self, images: Images, part: slice, step: Step) -> Forward:
        rows, mask = images.rows[part], images.mask[part]
        batch = Batch(images.views[:, part], rows, mask, *self._given(self.method.context.table, rows))
        forward = self._deepspeed(batch, self.method.prepare(batch, step))
        self._record(rows, images.scored[part], forward.logits, forward.columns)
        return forward

    def _update(self, lr: float) -> Tensor:
        gradients = [_gradient(parameter) for parameter in self._trained]
        if self._buffer:
            self._buffer.average(gradients)
        self.method.before_update()
        # Gradients are the same on every rank by now, so all skip a non-finite step together.
        skipped = ~(nn.utils.get_total_norm([parameter.grad for parameter in self._trained]) < torch.inf)
        self.optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._deepspeed.step()
        return skipped

    def _restore_statistics(self, before: Tensor, skipped: Tensor) -> None:
        """One non-finite forward pass would ruin BatchNorm for good."""
        self._set_statistics(torch.where(skipped, before, torch.cat(self._statistics)))

    def _set_statistics(self, flat: Tensor) -> None:
        torch._foreach_copy_(self._statistics, flat.split([len(statistic) for statistic in self._statistics]))

    def _capacity(self, recipe: Recipe) -> int:
        method, size = self.method, resolved(recipe.data.image_size)
        fitting = images_that_fit(method.network, size, self.ranks, method.context.bf16)
        return max(2, fitting // max(method.needs.forward_passes, method.needs.views))


def _given(table: SampleTable, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' labels, and the same as one-hot targets."""
    labels = table.labels[rows].long()
    targets = torch.zeros(len(rows), table.class_count, device=rows.device)
    return labels, targets.scatter_(1, labels[:, None], 1.0)


def _gradient(parameter: Tensor) -> Tensor:
    """Zero for a parameter that the loss did not use."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _message(status: Tensor, losses: list[dict[str, Tensor]], shares: list[dict[str, Tensor]]) -> Tensor:
    """What a rank tells the others, from the losses and shared rows of each of its micro-batches."""
    totals = torch.stack([torch.stack(list(terms.values())) for terms in losses]).sum(dim=0)
    return torch.cat([status, totals, *(_side_by_side(shared).flatten() for shared in shares)])


def _side_by_side(shared: dict[str, Tensor]) -> Tensor:
    """[images, columns] in fp32, so that one all-gather carries everything."""
    return torch.cat([rows.reshape(len(rows), -1).float() for rows in shared.values()], dim=1)


def _taken_apart(gathered: Tensor, like: dict[str, Tensor], images: int) -> dict[str, Tensor]:
    """The inverse of `_side_by_side`, for the rows of all ranks."""
    widths = [rows.shape[1:].numel() for rows in like.values()]
    parts = gathered.reshape(-1, sum(widths))[:images].split(widths, dim=1)
    return {
        name: part.reshape(images, *rows.shape[1:]).to(rows.dtype)
        for (name, rows), part in zip(like.items(), parts, strict=True)
    }
