"""The work of `winnow audit`: one pass of a frozen backbone, then the probe."""

import logging
import time

import torch

from winnow.trainer.audit.probe import probe
from winnow.trainer.training.data import check_damage
from winnow.trainer.training.job import Job
from winnow.trainer.training.results import Findings, map_features

log = logging.getLogger("winnow")


def audit_frozen(job: Job) -> Findings:
    recipe, passes, table, train = job.recipe, job.passes, job.table, job.data.train
    if job.ranks.is_leader:
        log.info(
            "Auditing %s labels with %s at %d px.", f"{len(train):,}", recipe.model.name, passes.framing.size
        )
    network = job.new_network().to(job.ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    started = time.perf_counter()
    with passes.features(network, train) as features:
        probe(features, table, job.ranks)
        mapped = map_features(features, train, job.ranks)
    seconds = time.perf_counter() - started
    damaged = int((~table.seen).sum())
    check_damage(damaged, len(train), recipe.data)
    return Findings(
        method="audit",
        table=table,
        features=mapped,
        origin=job.started,
        images_per_second=len(train) / seconds,
        decoder=passes.loader.decoder.name,
        damaged_images=damaged,
    )
