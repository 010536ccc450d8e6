"""The parts of a job that its method is given."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.loading.order import sequential_plan
from winnow.data_pipelines.loading.views import DRAWS_PER_VIEW
from winnow.data_pipelines.randomness import keyed_rng
from winnow.trainer.config import resolved
from winnow.trainer.methods.base import Context
from winnow.trainer.runs.learnt import StoredImages, was_learnt
from winnow.trainer.runtime.compiling import Compiler
from winnow.trainer.training.compile_mode import compile_mode
from winnow.trainer.training.groups import joined_groups
from winnow.trainer.training.held_out import held_out_rows
from winnow.trainer.training.job import Job
from winnow.trainer.training.results import Judgement

log = logging.getLogger("winnow")


def method_context(job: Job, by_probe: Judgement | None) -> Context:
    audit = by_probe.audit if by_probe and by_probe.audit.can_judge else None
    return Context(
        table=job.table,
        ranks=job.ranks,
        warmup_epochs=resolved(job.recipe.warmup_epochs),
        head_lr_factor=resolved(job.recipe.optimizer.head_lr_factor),
        bf16=job.passes.bf16,
        probed=audit.posterior.take(slice(len(job.table))) if audit else None,
        new_network=job.new_network,
        training_features=lambda network: job.passes.features(network, job.data.train),
        trusted_images=partial(decode_trusted, job),
        held_out=torch.from_numpy(_held_out(job, by_probe)).to(job.ranks.device),
        has_trained_head=bool(job.earlier and not job.earlier.new_classes),
        compiled=Compiler(compile_mode(job)),
    )


def _held_out(job: Job, by_probe: Judgement | None) -> NDArray[np.bool_]:
    """A resumed run replaces these by its checkpoint's."""
    data, share = job.data, resolved(job.recipe.data.held_out_share)
    if not share:
        return np.zeros(len(data.train), dtype=np.bool_)
    groups = by_probe.held_together if by_probe else joined_groups(data.everything.digest, data.groups)
    learnt = np.isin(data.train.id, data.reviewed.id)  # a meta-learner trusts these
    if job.earlier:
        earlier = was_learnt(job.earlier.run, StoredImages.of(data.dataset, data.train), cautious=True)
        learnt |= True if earlier is None else earlier
    rows = held_out_rows(data.train, groups[: len(data.train)], share, learnt)
    if not rows.any() and job.ranks.is_leader and not job.resumes:
        log.info("No fair sample can be held out to measure the model. A val split would do that.")
    return rows


def decode_trusted(job: Job, epoch: int, limit: int) -> tuple[Tensor, Tensor]:
    """An epoch's trusted images and labels, the same on every rank. Held whole, so no step waits for them."""
    recipe, passes, trusted = job.recipe, job.passes, job.data.trusted
    rng = keyed_rng("trusted", recipe.seed, epoch)
    samples = trusted[np.sort(rng.permutation(len(trusted))[:limit])]
    plan = sequential_plan(len(samples), min(passes.batch_size, len(samples)), 0, 1)
    draws = rng.random((len(plan), 1, plan.rows.shape[1], DRAWS_PER_VIEW))
    framing = replace(passes.framing, zoom=recipe.data.zoom, flip=recipe.data.flip)
    batches = list(job.pixels.batches(samples, plan, framing, lambda step: draws[step]))
    rows = torch.cat([images.rows[images.mask] for images in batches])
    if not len(rows):
        raise WinnowError("Every trusted image is damaged. Restore the shards named above.")
    labels = torch.tensor(samples.label, dtype=torch.long, device=rows.device)[rows]
    return torch.cat([images.views[0][images.mask] for images in batches]), labels
