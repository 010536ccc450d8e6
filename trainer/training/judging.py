"""The audit of a run's images: by the probe if there is one, and else by the model that the run trained."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from winnow.data_pipelines.index import SPLITS
from winnow.trainer.audit.copies import copy_groups
from winnow.trainer.audit.evidence import Evidence
from winnow.trainer.audit.label_audit import NOT_JUDGED, Samples, audit_evidence, audit_features
from winnow.trainer.audit.trained_evidence import evidence_of
from winnow.trainer.methods.base import Method
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.training.data import check_damage
from winnow.trainer.training.feature_pass import image_features
from winnow.trainer.training.groups import joined_groups
from winnow.trainer.training.job import Job
from winnow.trainer.training.results import Findings, Judgement, mapped_rows


def audit_only(job: Job) -> Findings:
    """The work of `winnow audit`."""
    started = time.perf_counter()
    judgement = judge_by_probe(job)
    return Findings(
        method="audit",
        judgement=judgement,
        origin=job.started,
        images_per_second=len(job.data.everything) / (time.perf_counter() - started),
        decoder=job.passes.loader.decoder.name,
        features=judgement.mapped_features,
        damaged_images=judgement.damaged_images,
    )


def judge_by_probe(job: Job, before_reading: Callable[[int], None] = lambda images: None) -> Judgement:
    data, ranks, found = job.data, job.ranks, image_features(job, job.data.everything, before_reading)
    damaged = int((~found.present[: len(data.train)]).sum())
    check_damage(damaged, len(data.train), job.recipe.data)
    present = torch.from_numpy(found.present).to(ranks.device)
    groups = copy_groups(found.features, present.nonzero()[:, 0], ranks, found.thumbnails, found.digests)
    job.live.note_progress()
    copies, samples = groups.cpu().numpy(), _samples(job, present, groups)
    together = joined_groups(copies, data.groups)
    if data.group_column:
        samples = samples._replace(together=torch.from_numpy(together).to(ranks.device))
    audit = audit_features(found.features, samples, len(data.classes), ranks)
    job.live.note_progress()
    mapped = torch.from_numpy(found.features[mapped_rows(len(data.train))])
    return Judgement(audit, "probe", copies, together, mapped, damaged)


def judge_by_training(job: Job, method: Method, by_probe: Judgement | None) -> Judgement:
    """Without a probe, copies are the images whose stored bytes are equal."""
    others, flattens = _score_other_images(job, method), method.traits.flattens_strays
    parts = evidence_of(job.table, flattens), evidence_of(others, flattens, is_trained_on=False)
    evidence, seen = (
        Evidence(*map(torch.cat, zip(*parts, strict=True))),
        torch.cat([job.table.seen, others.seen]),
    )
    samples = _samples(job, seen, torch.arange(len(seen), device=seen.device))
    groups = by_probe.groups if by_probe else np.unique(job.data.everything.digest, return_inverse=True)[1]
    audit = audit_evidence(evidence, samples, len(job.data.classes), job.ranks)
    return Judgement(audit, "training", groups, joined_groups(groups, job.data.groups))


def _score_other_images(job: Job, method: Method) -> SampleTable:
    """Those that were not trained on. An unlabelled image's predicted class stands in for its label."""
    others, ranks = job.data.everything[len(job.table) :], job.ranks
    labels = torch.tensor(others.label, device=ranks.device)
    table = SampleTable(torch.zeros_like(labels), job.table.class_count)
    for images, _, logits in job.passes.outputs(method.delivered, others, "judging") if len(others) else ():
        rows, given = images.rows[images.mask], labels[images.rows]
        table.labels[rows] = torch.where(given < 0, logits.argmax(dim=1).int(), given)[images.mask]
        table.record(images.rows, images.mask, logits)
    ranks.merge(table.labels)
    table.settle(ranks)
    return table


def _samples(job: Job, present: Tensor, groups: Tensor) -> Samples:
    labels, sets = (
        torch.tensor(column, device=groups.device).long()
        for column in (job.data.everything.label, job.data.split_numbers)
    )
    return Samples(labels, torch.where(present & (sets != SPLITS.index("trusted")), sets, NOT_JUDGED), groups)
