"""The frozen backbone's features of every image of a run: those that are kept somewhere, then a pass."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from upath import UPath
from xxhash import xxh3_64_hexdigest

from winnow.data_pipelines.index import Samples
from winnow.data_pipelines.loading.loader import Images
from winnow.data_pipelines.loading.order import sequential_plan
from winnow.data_pipelines.loading.views import Framing
from winnow.data_pipelines.randomness import keyed_seed
from winnow.data_pipelines.storage import exists, list_names, locate, read_file
from winnow.trainer.audit.thumbnails import thumbnails_of
from winnow.trainer.config import resolved
from winnow.trainer.models.int8 import with_int8
from winnow.trainer.models.network import build_network
from winnow.trainer.models.token_cache import TokenLoader, tap_tokens
from winnow.trainer.models.trunk import trunk_depth
from winnow.trainer.models.weights import NoRandomStart
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runtime.device import inference_batch_size
from winnow.trainer.training.job import Job
from winnow.trainer.training.kept_features import (
    ImageFeatures,
    Part,
    backbone_of,
    parse_part,
    parts_beside,
    parts_of,
    read_part,
    remove_other_parts,
    write_part,
)

log = logging.getLogger("winnow")

_STEPS_A_PART = 32  # a stopped pass loses no more than this


def image_features(
    job: Job, samples: Samples, before_reading: Callable[[int], None] = lambda images: None
) -> ImageFeatures:
    """On every rank. Only the leader touches the run folder. `before_reading` gets the number to read."""
    found = ImageFeatures(samples.digest)
    backbone = job.ranks.leader_decides(lambda: _backbone_hash(job), str)
    for path in job.ranks.leader_decides(lambda: _kept_parts(job, backbone), list):
        _reuse(locate(path), job, backbone, found)
    if job.ranks.is_leader and found.present.any():
        log.info("Reusing the kept features of %s images.", f"{found.present.sum():,}")
    unread = samples[found.missing_rows]
    before_reading(len(unread))
    # After a whole pass only damaged images are missing, and those are not worth loading the backbone.
    if len(unread) and (
        not found.present.any() or job.ranks.leader_decides(lambda: _any_intact(job, unread), bool)
    ):
        _extract(job, unread, backbone, found)
    job.ranks.leader_does(lambda: remove_other_parts(job.run, backbone))
    found.fill_copies()
    return found


def _backbone_hash(job: Job) -> str:
    """Of all that the features depend on, besides the image."""
    if list_names(job.run.checkpoints) and (own := parts_of(job.run)):
        return backbone_of(own[0])  # training began on these, wherever their weights are now
    model, passes = job.recipe.audit_backbone, job.passes
    weights: object = "published" if model.pretrained else job.recipe.seed
    if model.weights:
        file = locate(model.weights)
        weights = xxh3_64_hexdigest(read_file(file)) if exists(file) else None
    precision = ("int8", passes.bf16) if job.int8 else passes.bf16
    facts = (model.name, weights, job.recipe.audit.image_size, precision, passes.loader.decoder.name)
    return xxh3_64_hexdigest(repr(facts).encode())


def _kept_parts(job: Job, backbone: str) -> list[str]:
    """The run's own come first."""
    parts = [part for part in parts_of(job.run) if backbone_of(part) == backbone]
    if (earlier := job.recipe.audit.features_from) and not job.resumes:  # by then it may have gone
        RunFolder(earlier).read_info()
        parts += [part for part in parts_of(RunFolder(earlier)) if backbone_of(part) == backbone]
    return [str(part) for part in parts + parts_beside(job.run, backbone)]


def _reuse(path: UPath, job: Job, backbone: str, found: ImageFeatures) -> None:
    read: list[bytes] = []
    job.ranks.leader_does(lambda: read.append(read_part(path, found)))
    if content := job.ranks.leader_bytes(b"".join(read)):
        new = found.add(parse_part(content))
        if path.parent != job.run.kept_features:
            job.ranks.leader_does(lambda: write_part(job.run, backbone, new))
    job.live.note_progress()


def _any_intact(job: Job, samples: Samples) -> bool:
    plan = sequential_plan(len(samples), 1, 0, 1)
    return any(images.count for images in job.pixels.batches(samples, plan, job.passes.framing))


def shares_trunk(job: Job) -> bool:
    """Whether the audit's backbone computes the very tokens that training keeps."""
    recipe, backbone = job.recipe, job.recipe.audit_backbone
    model, framing = recipe.model, job.passes.framing
    return (
        isinstance(job.passes.loader, TokenLoader)
        and bool(recipe.audit.probe)
        and model.has_published_weights
        and (model.name, model.weights, model.start_from) == (backbone.name, backbone.weights, None)
        and framing == _framing(job)
    )


def _framing(job: Job) -> Framing:
    # The whole central square, because a tighter crop cuts off what tells two classes apart.
    return Framing(resolved(job.recipe.audit.image_size), 1.0, bicubic=True)


def _extract(job: Job, samples: Samples, backbone: str, found: ImageFeatures) -> None:
    recipe, ranks, model, size = job.recipe, job.ranks, job.recipe.audit_backbone, _framing(job).size
    if ranks.is_leader:
        log.info(
            "Reading %s images with %s at %d px, to judge their labels.",
            f"{len(samples):,}",
            model.name,
            size,
        )
    # Training draws the same numbers with and without this pass.
    with torch.random.fork_rng(devices=[]), NoRandomStart() if model.has_published_weights else nullcontext():
        torch.default_generator.manual_seed(keyed_seed("audit", recipe.seed))
        network = build_network(model, 2, size, "model" if model is recipe.model else "audit")
    network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    depth = trunk_depth(network.model, recipe.model.frozen_stages or 0)
    if job.int8:
        network = with_int8(network, job.passes.bf16)
    tapped: list[Tensor] = []
    if shares_trunk(job):
        tap_tokens(network, depth, tapped.append)

    def of_all_ranks(column: Tensor) -> Tensor:
        return ranks.start_gather(column)().flatten(0, 1)

    def step(images: Images, features: Tensor) -> tuple[Tensor, ...]:
        usable = images.mask & features.half().isfinite().all(dim=1)
        if tapped and isinstance(job.passes.loader, TokenLoader):
            # In later epochs any rank may draw any image.
            rows, kept, tokens = map(of_all_ranks, (images.rows, usable, tapped.pop().float()))
            job.passes.loader.cache.write(samples.id[rows[kept].cpu().numpy()], tokens[kept])
        return images.rows, usable, features.half(), thumbnails_of(images.views[0])

    batch_size = recipe.runtime.device_batch_size or inference_batch_size(size, ranks.device)
    passes = replace(job.passes, loader=job.pixels, framing=_framing(job), batch_size=batch_size)
    steps = (step(*outputs[:2]) for outputs in passes.outputs(network, samples, "reading features"))
    while block := list(islice(steps, _STEPS_A_PART)):
        gathered = (of_all_ranks(torch.cat(column)) for column in zip(*block, strict=True))
        rows, usable, features, thumbnails = (column.cpu().numpy() for column in gathered)
        new = found.add(Part(samples.digest[rows[usable]], features[usable], thumbnails[usable]))
        ranks.leader_does(partial(write_part, job.run, backbone, new))
