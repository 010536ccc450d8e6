"""`winnow train`."""

import logging
from collections.abc import Mapping
from typing import Any

from winnow.data_pipelines.storage import Location
from winnow.trainer.config import resolved
from winnow.trainer.methods import build_method
from winnow.trainer.models.weights import save_delivered_model
from winnow.trainer.recipes.loading import load_request, named_settings
from winnow.trainer.runs.folder import RunFolder, Summary
from winnow.trainer.training.frozen_audit import audit_frozen
from winnow.trainer.training.job import Job, run_job
from winnow.trainer.training.loop import Trainer
from winnow.trainer.training.method_context import method_context
from winnow.trainer.training.results import Findings, map_features, mapped_rows

log = logging.getLogger("winnow")


def train(
    data: Location | None = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    method: str | None = None,
    labels: Location | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Summary | None:
    """Train, or resume, and audit the labels. Under a launcher, only rank 0 gets the summary."""
    request = load_request(config, named_settings(settings, data, out, labels, method))
    return run_job(request, audit_frozen if request.recipe.audit_only else _train, _write_report)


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
        if recipe.method != "ce" and resolved(recipe.warmup_epochs) >= resolved(recipe.epochs):
            log.warning("Every epoch is warm-up, which is plain training. Lower warmup_epochs.")
    method = build_method(recipe, method_context(job))
    trainer = Trainer(method, job)
    trainer.train()
    mapped = job.data.train[mapped_rows(len(job.table))]
    with passes.features(method.delivered, mapped) as file:
        features = map_features(file, mapped, ranks)
    if ranks.is_leader:
        save_delivered_model(job.run, method.delivered)
    progress = trainer.progress
    delivered = progress.history[(progress.best_epoch or progress.epoch) - 1]
    return Findings(
        method=recipe.method,
        table=job.table,
        features=features,
        origin=trainer.origin,
        images_per_second=progress.history[-1].images_per_second,
        decoder=passes.loader.decoder.name,
        test_accuracy=delivered.test_accuracy,
        val_accuracy=delivered.val_accuracy,
        probe_accuracy=progress.probe_accuracy,
        seconds_before_training=progress.seconds_before_training,
        doubt_means_no_class=method.traits.flattens_strays,
        damaged_images=progress.damaged_images,
    )
