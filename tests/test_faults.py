"""Each fault in docs/cluster.md, with real processes. A run is 3 epochs of 7 steps."""

import os
import random
import shutil
import threading
from dataclasses import dataclass
from datetime import timedelta
from signal import SIGKILL, SIGSTOP, SIGTERM

import pyarrow.parquet as pq
import pytest
import torch

from tests import processes
from tests.processes import STEP, Before, Gate, Raise, StepLog, assert_same_model, checkpoint_names
from tests.servers import require_root, run_checked
from tests.tiny import newest_checkpoint, weights, write_shapes
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.packing.pack import pack
from winnow.trainer.runs.folder import RunFolder

STOPPED, PEER_LOST, STORAGE_FAILED, FOLDER_BUSY, REFUSED = 143, 75, 74, 73, 2
OFTEN = {"checkpoint.every_steps": 2}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("signalled", "step"), [(1, 9), (None, 12)], ids=["one rank", "all, at an epoch's end"]
)
def test_sigterm_stops_all_ranks_at_one_step_and_loses_none(jobs, unbroken, tmp_path, signalled, step):
    logs = [StepLog(tmp_path / f"steps-{rank}") for rank in range(2)]
    noting = [Before(STEP, None, log, rank) for rank, log in enumerate(logs)]

    jobs.start(*noting, Before(STEP, step, Raise(SIGTERM), signalled), ranks=2).expect(STOPPED)
    (epoch, last, _), other = (log.read()[-1] for log in logs)
    assert other[:2] == [epoch, last]
    assert checkpoint_names(jobs.out)[-1] == f"epoch-{epoch:04d}-step-{last + 1:07d}"

    jobs.start(*noting, ranks=2).expect(0)
    assert [entry[:2] for entry in logs[0].read()] == [[e, s] for e in range(3) for s in range(7)]
    assert_same_model(jobs.out, unbroken(2))


def tear_and_die(descriptor):
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    Raise(SIGKILL)()


@dataclass
class KillWithin:
    """At whichever instruction is running after `seconds`, but before the next step."""

    seconds: float

    def __call__(self, *_):
        threading.Timer(self.seconds, Raise(SIGKILL)).start()
        Before(STEP, 1, Raise(SIGKILL))()


@dataclass
class InCheckpointWrite:
    """Arms a fault when the first checkpoint of a start is being saved."""

    fault: Before

    def __call__(self, *_):
        self.fault()


def seeded_kills(count):
    rng, die = random.Random(0), Raise(SIGKILL)

    def in_write(*fault):
        return Before(
            "winnow.trainer.training.checkpoints:Checkpoints.save", 1, InCheckpointWrite(Before(*fault))
        )

    kinds = [
        lambda: Before(STEP, rng.randint(2, 3), KillWithin(rng.uniform(0, 0.03))),
        lambda: in_write(
            "os:fsync", rng.randint(1, 2), tear_and_die
        ),  # half the tensors, or half the manifest
        lambda: Before(STEP, rng.randint(1, 3), die),
        lambda: in_write(
            "winnow.trainer.training.checkpoints:write_json", 1, die
        ),  # tensors without their manifest
        lambda: in_write(
            "winnow.trainer.training.checkpoints:list_names", 1, die
        ),  # before the old ones are removed
    ]
    # The first 17 cannot reach the end of the run: together they keep at most 17 of its 21 steps.
    early = [kinds[number % len(kinds)]() for number in range(count - 3)]
    return [
        *early,
        Before("winnow.trainer.samples.table:SampleTable.settle", 1, die),
        Before("winnow.trainer.commands.train:save_delivered_model", 1, die),
        Before("winnow.trainer.training.job:write_json", 1, die),
    ]


def test_twenty_kills_leave_the_model_of_an_unbroken_run(jobs, unbroken):
    positions = set()
    for kill in seeded_kills(20):
        jobs.start(kill, settings={"checkpoint.every_steps": 1}).expect(-SIGKILL)
        assert not (jobs.out / "summary.json").exists()
        positions.update(checkpoint_names(jobs.out)[-1:])
    assert "damaged" not in jobs.start().expect(0)

    assert len(positions) >= 7
    assert_same_model(jobs.out, unbroken(1))
    torch.testing.assert_close(newest_checkpoint(jobs.out), newest_checkpoint(unbroken(1)), rtol=0, atol=0)
    assert pq.read_table(jobs.out / "labels.parquet") == pq.read_table(unbroken(1) / "labels.parquet")
    assert [line.losses for line in RunFolder(jobs.out).read_metrics()] == [
        line.losses for line in RunFolder(unbroken(1)).read_metrics()
    ]
    assert not list(jobs.out.rglob("*.partial"))


@pytest.mark.parametrize("dying", [0, 1])
def test_when_a_rank_dies_the_other_exits_and_the_job_resumes(jobs, unbroken, dying):
    job = jobs.start(Before(STEP, 11, Raise(SIGKILL), dying), ranks=2, settings=OFTEN)
    assert "lost a peer" in job.expect(*(-SIGKILL if rank == dying else PEER_LOST for rank in range(2)))
    assert "Resuming after 1 epochs and 3 steps" in jobs.start(ranks=2).expect(0)
    assert_same_model(jobs.out, unbroken(2))


def test_ranks_that_cannot_connect_do_not_exit_as_if_they_had_lost_a_peer(jobs, monkeypatch):
    def misconfigured(meet=processes.loopback_store):
        store, variables = meet()
        return store, variables | {"GLOO_SOCKET_IFNAME": "missing0"}

    monkeypatch.setattr(processes, "loopback_store", misconfigured)
    assert "cannot communicate" in jobs.start(ranks=2).expect(76)


def shorten_the_timeout(*_):
    """Once every group is seen to have the set time. So short a time would not cover a slow start."""
    groups = torch.distributed.distributed_c10d
    for group in groups._world.pg_map:
        assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=500)
        groups._set_pg_timeout(timedelta(seconds=3), group)


def test_a_silent_peer_is_given_up_after_the_set_time(jobs):
    """As when a node loses power: no connection is closed."""
    faults = Before(STEP, 3, shorten_the_timeout, 0), Before(STEP, 3, Raise(SIGSTOP), 1)
    job = jobs.start(*faults, ranks=2, settings={"runtime.timeout_seconds": 500})
    assert job.exit_code(0) == PEER_LOST, job.output()
    assert "lost a peer" in job.output(0)


def test_resuming_on_more_then_fewer_ranks_sees_each_sample_once(jobs, tmp_path):
    log = StepLog(tmp_path / "steps")
    for ranks, stop_at in ((1, 1), (3, 4)):
        jobs.start(Before(STEP, None, log), Before(STEP, stop_at, Raise(SIGTERM)), ranks=ranks).expect(
            STOPPED
        )
        assert not checkpoint_names(jobs.out)[-1].endswith(("0000", "0007")), "not inside an epoch"
    jobs.start(Before(STEP, None, log), ranks=2).expect(0)

    assert [log.rows(epoch) for epoch in range(3)] == [list(range(100))] * 3
    observations = newest_checkpoint(jobs.out)["table.observations"][:100]
    assert observations.unique().numel() == 1


@pytest.mark.parametrize("suffix", ["safetensors", "json"])
def test_a_truncated_checkpoint_falls_back_to_the_one_before(jobs, unbroken, suffix):
    jobs.start(Before(STEP, 12, Raise(SIGKILL)), settings=OFTEN).expect(-SIGKILL)
    newest = checkpoint_names(jobs.out)[-1]
    file = jobs.out / "checkpoints" / f"{newest}.{suffix}"
    os.truncate(file, file.stat().st_size // 2)

    output = jobs.start().expect(0)
    assert f"{newest} is damaged. Falling back" in output
    assert "Resuming after 1 epochs and 1 steps" in output
    assert_same_model(jobs.out, unbroken(1))


def test_with_every_checkpoint_damaged_the_run_does_not_silently_start_afresh(jobs):
    jobs.start(Before(STEP, 6, Raise(SIGKILL)), settings=OFTEN).expect(-SIGKILL)
    for file in jobs.out.glob("checkpoints/*.safetensors"):
        os.truncate(file, 10)
    before = contents(jobs.out)
    assert "Every checkpoint" in jobs.start(settings=OFTEN).expect(REFUSED)
    assert contents(jobs.out) == before


@pytest.fixture
def small_disk(tmp_path):
    require_root("mount")
    disk = tmp_path / "disk"
    disk.mkdir()
    run_checked("mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", disk)
    yield disk
    run_checked("umount", "--lazy", disk)


@pytest.mark.servers
def test_a_full_disk_is_a_clear_error_and_the_run_carries_on_later(jobs, unbroken, small_disk, tmp_path):
    out, gate = small_disk / "run", Gate(tmp_path / "gate")
    job = jobs.start(Before(STEP, 10, gate, 0), ranks=2, settings=OFTEN, out=out)
    gate.wait(job)
    before = contents(out)
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 20_000))
    gate.open()

    job.expect(STORAGE_FAILED)
    for rank in range(2):
        assert ".safetensors: No space left on device" in job.output(rank)
        assert "Traceback" not in job.output(rank)
    assert contents(out) == before
    (small_disk / "filler").unlink()
    assert "Resuming after 1 epochs and 1 steps" in jobs.start(ranks=2, out=out).expect(0)
    assert_same_model(out, unbroken(2))


def damage(folder, rows):
    """Overwrite part of some training images. Returns their keys."""
    dataset = Dataset(folder)
    samples = dataset.samples("train")[rows]
    for shard, offset in zip(samples.shard, samples.offset, strict=True):
        with dataset.shard_path(shard).open("r+b") as file:
            file.seek(offset)
            file.write(bytes(200))
    return dataset.keys.take(samples.id).to_pylist()


def test_a_damaged_image_is_named_left_out_and_counted(jobs, shapes, tmp_path):
    data, log = shutil.copytree(shapes, tmp_path / "data"), StepLog(tmp_path / "steps")
    (key,) = damage(data, [17])
    output = jobs.start(Before(STEP, None, log), data=data, ranks=2).expect(0)

    assert f"Damaged image, left out: {key} in {data / 'train-000000.tar'}" in output
    assert [log.rows(epoch) for epoch in range(3)] == [[row for row in range(100) if row != 17]] * 3
    assert newest_checkpoint(jobs.out)["table.observations"][17] == 0
    assert RunFolder(jobs.out).read_summary().damaged_images == 1


def test_too_many_damaged_images_stop_the_run_until_the_shards_are_restored(jobs, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    damage(data, list(range(5, 45, 4)))
    settings = {"data.max_damaged_share": 0.03, "checkpoint.every_steps": 2}
    assert "more than data.max_damaged_share" in jobs.start(data=data, settings=settings).expect(REFUSED)
    shutil.copytree(shapes, data, dirs_exist_ok=True)
    jobs.start(data=data, settings=settings).expect(0)


def poison(engine, *_):
    """Make the first layer give NaN in the next forward pass."""
    layer = next(module for module in engine.method.network.modules() if isinstance(module, torch.nn.Conv2d))

    def once(module, inputs, output):
        handle.remove()
        return output * torch.nan

    handle = layer.register_forward_hook(once)


@dataclass
class SaveWeights:
    file: os.PathLike

    def __call__(self, engine, *_):
        torch.save(engine.method.network.state_dict(), self.file)


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(jobs, tmp_path):
    notes = [
        Before(STEP, step, SaveWeights(tmp_path / f"{rank}-{step}"), rank)
        for rank in (0, 1)
        for step in (10, 11)
    ]
    output = jobs.start(Before(STEP, 10, poison, 1), *notes, ranks=2).expect(0)

    for rank in (0, 1):
        before, after = (torch.load(tmp_path / f"{rank}-{step}") for step in (10, 11))
        assert all(torch.equal(before[name], after[name]) for name in before if "num_batches" not in name)
    assert "1 non-finite steps skipped" in output
    assert [line.skipped_steps for line in RunFolder(jobs.out).read_metrics()] == [0, 1, 0]
    assert not any(tensor.isnan().any() for tensor in newest_checkpoint(jobs.out).values())
    assert all(tensor.isfinite().all() for tensor in weights(jobs.out).values())


def test_a_lasting_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(jobs, unbroken):
    job = jobs.start(Before(STEP, range(11, 99), poison, 1), ranks=2, settings=OFTEN)
    assert job.expect(REFUSED).count("The loss was not finite") == 2
    assert checkpoint_names(jobs.out)[-1] == "epoch-0001-step-0000003"
    jobs.start(ranks=2).expect(0)
    assert_same_model(jobs.out, unbroken(2))


def test_a_second_job_is_refused_but_a_killed_one_needs_no_clean_up(jobs, unbroken, tmp_path):
    gate = Gate(tmp_path / "gate")
    first = jobs.start(Before(STEP, 10, gate))
    gate.wait(first)
    before = contents(jobs.out)
    assert "Another job is writing" in jobs.start().expect(FOLDER_BUSY)
    assert contents(jobs.out) == before

    first.kill()
    jobs.start().expect(0)
    assert_same_model(jobs.out, unbroken(1))


@pytest.mark.parametrize("is_finished", [False, True])
def test_other_settings_or_data_in_one_folder_are_refused(jobs, unbroken, tmp_path, is_finished):
    if is_finished:
        shutil.copytree(unbroken(1), jobs.out)
    else:
        jobs.start(Before(STEP, 3, Raise(SIGTERM))).expect(STOPPED)
    other_data = pack(write_shapes(tmp_path / "other", train=96), tmp_path / "packed").folder
    before = contents(jobs.out)

    assert jobs.start(settings={"seed": 1}, ranks=2).expect(REFUSED).count("seed was 0, now 1") == 2
    assert "other data or labels" in jobs.start(data=other_data).expect(REFUSED)
    assert contents(jobs.out) == before
