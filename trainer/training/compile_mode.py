"""Whether a run compiles its step."""

import logging

import torch

from winnow.trainer.config import CompileMode, resolved
from winnow.trainer.runtime.compiling import build_trial_kernel
from winnow.trainer.training.epoch_feed import image_size
from winnow.trainer.training.job import Job

log = logging.getLogger("winnow")

# An assumption, not a measurement: compiling takes two minutes, and saves 12 ms a step.
_STEPS_TO_REPAY = 10_000


def compile_mode(job: Job) -> CompileMode:
    """It looks at the whole run and not at what is left, so that a resumed run computes as before."""
    recipe, ranks = job.recipe, job.ranks
    if not (ranks.on_gpu and recipe.epochs):
        return "off"
    if recipe.runtime.compile:
        return recipe.runtime.compile
    epochs = resolved(recipe.epochs)
    steps = epochs * len(job.table) / resolved(recipe.batch_size)
    compilations = len({image_size(recipe, epoch) for epoch in range(epochs)})
    # A user's own module may hold anything.
    if job.own_model or steps < compilations * _STEPS_TO_REPAY:
        return "off"
    failed = False
    try:
        build_trial_kernel(ranks.device)
    except Exception as error:  # Triton and the C compiler each fail in their own way
        failed = True
        log.warning("Training without torch.compile, which fails here (%.200s). See winnow doctor.", error)
    # Compiling may reorder a method's collectives, so all ranks do or none does.
    if ranks.sum(torch.tensor(float(failed), device=ranks.device)):
        return "off"
    if ranks.is_leader:
        log.info("Compiling the step, so the first one may take minutes.")
    return "default"
