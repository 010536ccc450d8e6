"""`winnow train`."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.sources.base import LabelsFrom
from winnow.data_pipelines.sources.detect import Data, is_location
from winnow.data_pipelines.storage import Location
from winnow.trainer.config import resolved
from winnow.trainer.methods import build_method
from winnow.trainer.models.weights import save_delivered_model
from winnow.trainer.recipes.loading import load_request, named_settings
from winnow.trainer.recipes.supplied import with_held_data, with_own_model
from winnow.trainer.runs.folder import RunFolder, Summary
from winnow.trainer.training.backbone_trial import reconsidered
from winnow.trainer.training.duplicates import Duplicates
from winnow.trainer.training.forecast import announce_duration
from winnow.trainer.training.held_out import measure_held_out
from winnow.trainer.training.job import Job, run_job
from winnow.trainer.training.judging import audit_only, judge_by_probe, judge_by_training
from winnow.trainer.training.loop import Trainer
from winnow.trainer.training.method_context import method_context
from winnow.trainer.training.results import Findings, mapped_rows

log = logging.getLogger("winnow")


def train(
    data: Data = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    method: str | None = None,
    model: nn.Module | None = None,
    start_from: Location | None = None,
    labels: Location | None = None,
    unlabelled: str | None = None,
    images: Location | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    labels_from: LabelsFrom | None = None,
    allow_losses: bool | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Summary | None:
    """Train, or resume, and audit the labels. Under a launcher, only rank 0 gets the summary.

    `data` is a packed data set, or whatever `pack` takes; `unlabelled` to `allow_losses` are as for `pack`.
    `model` takes the place of a timm model, and ends up with the delivered weights.
    `start_from` is a finished run to go on from, as `--from`.
    """
    data = data.folder if isinstance(data, Dataset) else data
    place = data if is_location(data) else None
    named = named_settings(
        settings,
        place,
        out,
        labels,
        method,
        unlabelled,
        start_from,
        images=images,
        label_column=label_column,
        split_column=split_column,
        group_column=group_column,
        labels_from=labels_from,
        allow_losses=allow_losses,
    )
    request = load_request(config, named)
    if place is None and data is not None:
        request = with_held_data(request, data)
    if model is not None:
        request = with_own_model(request, model)
    return run_job(request, audit_only if request.recipe.audit_only else _train, _write_report, reconsidered)


def _write_report(run: RunFolder, summary: Summary) -> None:
    from winnow.trainer.report.run_page import write_report  # slow to import, and only the leader needs it

    write_report(run, summary)


def _train(job: Job) -> Findings:
    recipe, ranks, passes = job.recipe, job.ranks, job.passes
    if ranks.is_leader:
        log.info(
            "Training %s with %s on %s images of %d classes: "
            "%d epochs, batch %d, %d px, %d x %s, %s, %s decoder.",
            *(recipe.model.name, recipe.method, f"{len(job.table):,}", len(job.data.classes)),
            *(recipe.epochs, recipe.batch_size, recipe.data.image_size, ranks.world_size, ranks.device.type),
            *("bf16" if passes.bf16 else "fp32", passes.loader.decoder.name),
        )
        if recipe.method != "ce" and resolved(recipe.warmup_epochs) >= resolved(recipe.epochs) > 0:
            log.warning("Every epoch is warm-up, which is plain training. Lower warmup_epochs.")
        if job.data.lent.any():
            log.warning(
                "There is no trusted split, so %s learns from %d images of val, and takes their labels as "
                "right. Only the other %d measure val accuracy and choose the best epoch.",
                *(recipe.method, job.data.lent.sum(), len(job.data.validation)),
            )
        if len(job.data.reviewed):
            log.warning(
                "There is no trusted split, so %s takes as right the labels of %d reviewed training images.",
                *(recipe.method, len(job.data.reviewed)),
            )
    if recipe.audit.probe:
        by_probe = judge_by_probe(job, partial(announce_duration, job))
    else:
        by_probe = None
        announce_duration(job, unread=0)
    method = build_method(recipe, method_context(job, by_probe))
    trainer = Trainer(method, job)
    trainer.train()
    if by_probe and (by_probe.audit.can_judge or not recipe.epochs):
        judgement = by_probe
    else:
        judgement = judge_by_training(job, method, by_probe)
    mapped = job.data.train[mapped_rows(len(job.table))]
    with passes.features(method.delivered, mapped) as file:
        features = file.gather(np.arange(len(mapped)), ranks).half().cpu()
    leaked = Duplicates(job.data, judgement.groups).leaked("test")
    tested = trainer.test_predictions()
    if ranks.is_leader:
        save_delivered_model(job.run, method.delivered)
    progress = trainer.progress
    held_out = method.context.held_out.nonzero()[:, 0]
    believed = judgement.audit.posterior.take(held_out) if judgement.audit.can_judge else None
    probe_speed = len(job.data.everything) / progress.seconds_before_training if not progress.history else 0
    return Findings(
        method=recipe.method,
        judgement=judgement,
        table=job.table if progress.history else None,
        features=features,
        origin=trainer.origin,
        images_per_second=probe_speed or progress.history[-1].images_per_second,
        decoder=passes.loader.decoder.name,
        test_accuracy=tested.accuracy(),
        test_accuracy_without_leaks=tested.accuracy(~leaked) if leaked.any() else None,
        tested=tested,
        val_accuracy=progress.val_accuracies[progress.delivered_epoch],
        delivered_epoch=progress.delivered_epoch,
        held_out=measure_held_out(trainer.held_out_predictions(), believed),
        held_out_rows=held_out,
        probe_accuracy=progress.probe_accuracy,
        seconds_before_training=progress.seconds_before_training,
        damaged_images=max(progress.damaged_images, judgement.damaged_images),
    )
