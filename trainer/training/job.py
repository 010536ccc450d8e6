"""What training and the audit both need: a claimed folder, the data, the ranks, a resolved recipe."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import nn

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import is_packed
from winnow.data_pipelines.loading.decoders import make_decoder
from winnow.data_pipelines.loading.loader import Loader
from winnow.data_pipelines.loading.views import Framing
from winnow.data_pipelines.randomness import keyed_seed
from winnow.data_pipelines.storage import exists, locate, require_writable
from winnow.trainer.config import Recipe, is_operational, resolved
from winnow.trainer.methods import check_method, method_class
from winnow.trainer.models.earlier_model import EarlierModel
from winnow.trainer.models.network import Network, build_network
from winnow.trainer.models.own_model import OwnModel
from winnow.trainer.models.passes import Passes
from winnow.trainer.models.token_cache import TokenCache, TokenLoader
from winnow.trainer.models.weights import hand_back_weights
from winnow.trainer.recipes.inherited import with_inherited
from winnow.trainer.recipes.loading import Request, flatten, with_settings
from winnow.trainer.recipes.unused import warn_of_unused
from winnow.trainer.runs.folder import RunFolder, Summary, write_json
from winnow.trainer.runs.learnt import record_learnt
from winnow.trainer.runs.lease import confirm_lease, lease
from winnow.trainer.runtime.device import inference_batch_size, use_bf16, use_int8
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.runtime.stopping import stop_requests
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.telemetry.findings import describe_result
from winnow.trainer.telemetry.prometheus import exporting
from winnow.trainer.telemetry.status import LiveStatus
from winnow.trainer.telemetry.trackers import Track, check_tracker, tracking
from winnow.trainer.training.checkpoints import Checkpoints
from winnow.trainer.training.data import RunData, check_inputs, load_data, open_or_pack, require_data
from winnow.trainer.training.earlier_review import keep_settled, settled_keys
from winnow.trainer.training.earlier_run import earlier_model
from winnow.trainer.training.results import Findings, write_findings
from winnow.trainer.training.run_start import open_run, refuse_foreign_folder, saved_settings

log = logging.getLogger("winnow")

_DATA_PLACES = ("path", "images", "labels")


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with every derived value
    run: RunFolder
    data: RunData
    ranks: Ranks
    table: SampleTable
    passes: Passes  # for the model that is trained
    pixels: Loader  # `passes` may load tokens instead
    int8: bool  # for frozen transformers
    live: LiveStatus
    started: float  # by `time.perf_counter`
    resumes: bool
    own_model: OwnModel | None
    earlier: EarlierModel | None = None  # to start from, unless the run resumes
    track: Track = lambda history: None

    def new_network(self) -> Network:
        model, earlier = self.recipe.model, self.earlier
        if self.resumes:  # the checkpoint has every weight
            model = model.model_copy(update={"pretrained": False, "weights": None})
        elif earlier:  # loaded by timm, which fits position embeddings to another image size
            model = model.model_copy(update={"weights": str(earlier.run.model)})
        if self.own_model:
            network = self.own_model.new_network(self.recipe.model.pretrained)
        else:
            network = build_network(model, len(self.data.classes), resolved(self.recipe.data.image_size))
        if isinstance(self.passes.loader, TokenLoader):
            self.passes.loader.network = network
        return earlier.start(network, has_backbone=not self.own_model) if earlier else network


def check_places(recipe: Recipe) -> None:
    require_data(recipe.data)
    if recipe.out is None:
        raise WinnowError("Name the run folder with --out, for example: --out run/")
    require_writable(locate(recipe.out))


def check_request(request: Request) -> None:
    """What can be said of a run without starting it."""
    recipe = with_inherited(request).recipe
    check_places(recipe)
    check_inputs(recipe, RunFolder(resolved(recipe.out)))
    warn_of_unused(recipe, request.written, is_packed(resolved(recipe.data.path)))


def run_job(
    request: Request,
    work: Callable[[Job], Findings],
    write_report: Callable[[RunFolder, Summary], None],
    reconsidered: Callable[[Job], dict[str, Any]] = lambda job: {},
) -> Summary | None:
    """Do `work` on every rank, then write its findings. Only the leader gets the summary.

    If the models were left open, `reconsidered` may first try those derived, and name better settings.
    """
    started, request = time.perf_counter(), with_inherited(request)
    recipe = request.recipe
    check_places(recipe)
    check_tracker(recipe.metrics.tracker)
    places = {"out": recipe.out} | {f"data.{name}": getattr(recipe.data, name) for name in _DATA_PLACES}
    recipe = with_settings(recipe, {key: str(locate(place)) for key, place in places.items() if place})
    run, ranks = RunFolder(resolved(recipe.out)), Ranks.current()

    with ExitStack() as held:
        if ranks.is_leader:
            refuse_foreign_folder(run)
            held.enter_context(lease(run.path))
        # Before the process group, whose collectives time out.
        dataset = open_or_pack(recipe, run, request.held_data, request.asks_for)
        # Until the ranks have met, a signal may simply end the process: there is nothing to save yet.
        with ranks.joined(recipe.runtime.timeout_seconds), stop_requests() as stop_requested:
            ranks.leader_does(lambda: confirm_lease(run.path))
            recipe = with_settings(recipe, ranks.leader_decides(lambda: saved_settings(run, request), dict))
            data = load_data(dataset, recipe)
            check_method(recipe, len(data.trusted))

            def completed(wanted: Recipe) -> Recipe:
                derived = ranks.leader_decides(lambda: open_run(run, wanted, request, data, ranks), dict)
                return with_settings(wanted, derived)

            wanted, recipe = recipe, completed(recipe)
            if ranks.is_leader:
                came_packed = request.held_data is None and is_packed(resolved(recipe.data.path))
                warn_of_unused(recipe, request.written, came_packed)
            finished = ranks.leader_decides(lambda: exists(run.summary), bool)
            if not finished:
                job = build_job(recipe, run, data, ranks, stop_requested, started, request.own_model)
                is_open = not (wanted.audit.model or wanted.model.name)
                if is_open and (better := reconsidered(job)):
                    better = {key: value for key, value in better.items() if key not in request.given}
                    recipe = completed(with_settings(wanted, better))
                    job = build_job(recipe, run, data, ranks, stop_requested, started, request.own_model)
                held.enter_context(exporting(job.live, recipe.metrics, ranks))
                shared = {key: value for key, value in flatten(recipe).items() if not is_operational(key)}
                track = held.enter_context(tracking(recipe.metrics.tracker, run, shared, ranks))
                settled = settled_keys(recipe, dataset) if ranks.is_leader else []
                findings = work(replace(job, track=track))
            if request.own_model is not None:
                hand_back_weights(run, request.own_model, ranks)
        if not ranks.is_leader:
            return None
        if finished:
            log.info("This run has already finished.")
        else:
            confirm_lease(run.path)
            summary = write_findings(findings, run, data)
            if findings.held_out_rows is not None:  # an audit learns nothing
                learnt = np.delete(np.arange(len(data.train)), findings.held_out_rows.cpu().numpy())
                record_learnt(run, dataset, data.train[learnt], inherits=bool(recipe.model.start_from))
            keep_settled(run, settled)
            write_report(run, summary)
            write_json(run.summary, summary)
        summary = run.read_summary()
        log.info("%s\nSee %s and %s", describe_result(summary), run.report, run.labels)
        return summary


def build_job(
    recipe: Recipe,
    run: RunFolder,
    data: RunData,
    ranks: Ranks,
    stop_requested: Event,
    started: float,
    module: nn.Module | None,
) -> Job:
    live = LiveStatus(checkpoint_interval=recipe.checkpoint.every_seconds)
    decoder = make_decoder(recipe.data.decoder, ranks.device, recipe.data.workers or ranks.decoding_threads)
    size = resolved(recipe.data.image_size)
    pixels = Loader(data.dataset, decoder, ranks.device)
    loader: Loader | TokenLoader = pixels
    framing = Framing(size, resolved(recipe.data.crop_share), bicubic=resolved(recipe.data.bicubic))
    # Nodes may differ, and the ranks must exchange one type of gradient and one kind of feature.
    lacking = [not use(recipe.runtime, ranks.device) for use in (use_bf16, use_int8)]
    bf16, int8 = (ranks.sum(torch.tensor(lacking, device=ranks.device).int()) == 0).tolist()
    if recipe.model.cache_trunk and not recipe.audit_only:
        cache = TokenCache(data.everything.id, ranks.local_size)
        loader = TokenLoader(pixels, framing, cache, ranks.device, bf16, int8)
    batch_size = recipe.runtime.device_batch_size or inference_batch_size(size, ranks.device)
    passes = Passes(loader, ranks, framing, batch_size, bf16, stop_requested, live.note_progress)
    torch.manual_seed(keyed_seed("weights", recipe.seed))
    labels = torch.tensor(data.train.label, device=ranks.device)
    table = SampleTable(labels, len(data.classes), method_class(recipe.method).traits.columns, recipe.mixture)
    resumes = ranks.leader_decides(lambda: bool(Checkpoints(run.checkpoints, ranks).committed()), bool)
    own_model = None if module is None else OwnModel(module, len(data.classes), size)
    earlier = None if resumes else earlier_model(recipe, run, data, ranks)
    return Job(
        recipe, run, data, ranks, table, passes, pixels, int8, live, started, resumes, own_model, earlier
    )
