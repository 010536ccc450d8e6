"""Data sets and run folders on a real S3 server, and on the web."""

import functools
import http.server
import os
import subprocess
import sys
import threading
import time
from signal import SIGKILL

import pytest
import torch

from tests.processes import STEP, Assign, Before, Gate, Raise, wait_for
from tests.s3 import BUCKET, s3_server
from tests.tiny import ROOT, weights
from winnow.data_pipelines import storage
from winnow.data_pipelines.errors import StorageError, WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading import reader as reader_module
from winnow.data_pipelines.loading.reader import ShardReader
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.storage import (
    exists,
    list_names,
    locate,
    object_version,
    read_file,
    write_file,
    write_if_unchanged,
)
from winnow.trainer.cli import main
from winnow.trainer.models.weights import load_delivered_model
from winnow.trainer.runs import lease
from winnow.trainer.runs.folder import RunFolder

QUICK_LEASE = Assign("winnow.trainer.runs.lease", "_BEAT_SECONDS", 0.1)
UNCACHED = Assign("winnow.data_pipelines.loading.reader", "_MAX_KEPT_BYTES", 0)
OFTEN = {"checkpoint.every_steps": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def relay(server):
    yield server.relay
    server.relay.is_away, server.relay.delay = False, 0.0


@pytest.fixture(scope="module")
def remote(server, shapes_folder):
    return str(pack(shapes_folder, f"s3://{BUCKET}/shapes").folder)


@pytest.fixture
def out(server, tmp_path):
    return f"s3://{BUCKET}/{tmp_path.name}/run"


def images(folder):
    dataset = Dataset(folder)
    return [bytes(image) for image in ShardReader(dataset).read(dataset.samples())]


def assert_delivered(out, local_run):
    delivered = load_delivered_model(RunFolder(out)).state_dict()
    torch.testing.assert_close(dict(delivered), weights(local_run), rtol=0, atol=0)


@pytest.mark.servers
@pytest.mark.parametrize(("name", "value"), [("_MAX_KEPT_BYTES", 0), ("_PAGE", 5000)])
def test_a_bucket_gives_the_same_bytes_as_a_disk(remote, shapes, monkeypatch, name, value):
    monkeypatch.setattr(reader_module, name, value)
    assert images(remote) == images(shapes)


@pytest.mark.servers
def test_a_small_set_is_fetched_only_once(remote, relay):
    dataset = Dataset(remote)
    reader, samples = ShardReader(dataset), dataset.samples("train")
    before = relay.requests
    for row in range(0, 100, 7):
        assert None not in reader.read(samples[row : row + 1])
    assert relay.requests - before == 1


@pytest.mark.servers
def test_a_data_set_is_read_over_https(server, remote, shapes):
    script = (
        "import sys; from winnow import Dataset;"
        "from winnow.data_pipelines.loading.reader import ShardReader;"
        "data = Dataset(sys.argv[1]); reader = ShardReader(data); reader.check_shards(data.samples());"
        "sys.stdout.buffer.write(b''.join(reader.read(data.samples())))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, f"{server.https_url}/{BUCKET}/shapes"],
        env=os.environ | {"SSL_CERT_FILE": str(server.certificate)},
        capture_output=True,
        cwd=ROOT,
    )
    assert result.stdout == b"".join(images(shapes)), result.stderr.decode()


@pytest.mark.servers
@pytest.mark.parametrize("ask", [exists, read_file, list_names])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_lasting_outage_is_an_error_and_never_a_missing_file(remote, relay, monkeypatch, ask, scheme):
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0.1)
    folder = locate(remote if scheme == "s3" else f"{relay.url}/{BUCKET}/shapes")
    assert exists(folder / "dataset.json")
    assert not exists(folder / "nothing.json")
    relay.is_away = True
    with pytest.raises(StorageError, match=r"shapes/dataset\.json did not answer"):
        ask(folder / "dataset.json")


@pytest.mark.servers
@pytest.mark.parametrize("secret", ["wrong", None])
def test_bad_or_missing_keys_are_reported_at_once(remote, monkeypatch, secret):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, secret) if secret else monkeypatch.delenv(name)
    forget_clients = locate(remote).fs.clear_instance_cache
    forget_clients()
    try:
        with pytest.raises(WinnowError, match=r"dataset\.json was refused .* credentials"):
            Dataset(remote)
    finally:
        forget_clients()


@pytest.mark.servers
def test_the_run_carries_on_when_storage_is_away_for_ten_seconds(
    jobs, unbroken, remote, out, relay, tmp_path
):
    """The outage meets a checkpoint write and, ahead of it, the reads of the next steps."""
    gate, short_reads = (
        Gate(tmp_path / "gate"),
        Assign("winnow.data_pipelines.loading.loader", "_WINDOW_BYTES", 1),
    )
    faults = Before(STEP, 10, gate, 0), UNCACHED, short_reads
    job = jobs.start(*faults, ranks=2, data=remote, out=out, settings={"checkpoint.every_steps": 11})
    gate.wait(job)
    relay.is_away = True
    gate.open()
    dropped = relay.dropped
    time.sleep(10)  # the fault itself
    wait_for(lambda: relay.dropped > dropped, "a request to fail")
    relay.is_away = False

    job.expect(0)
    assert_delivered(out, unbroken(2))
    assert {"report.html", "labels.parquet"} < set(list_names(locate(out)))
    assert ".lease" not in list_names(locate(out))
    assert len(list_names(RunFolder(out).checkpoints)) == 4


@pytest.mark.servers
def test_storage_that_stays_away_stops_the_run_with_its_checkpoint_intact(
    jobs, unbroken, remote, out, relay, tmp_path
):
    gate = Gate(tmp_path / "gate")
    impatient = Before(STEP, 10, Assign("winnow.data_pipelines.storage", "RETRY_SECONDS", 0.5))
    job = jobs.start(Before(STEP, 10, gate), impatient, QUICK_LEASE, out=out, settings=OFTEN)
    gate.wait(job)
    relay.is_away = True
    gate.open()
    assert "did not answer" in job.expect(StorageError.exit_code)

    relay.is_away = False
    resumed = jobs.start(QUICK_LEASE, data=f"{relay.url}/{BUCKET}/shapes", out=out)
    assert "Resuming after 1 epochs and 1 steps" in resumed.expect(0)
    assert_delivered(out, unbroken(1))


@pytest.mark.servers
def test_a_second_job_is_refused_but_a_killed_one_needs_no_clean_up(jobs, unbroken, out, tmp_path):
    gate = Gate(tmp_path / "gate")
    first = jobs.start(Before(STEP, 10, gate), Before(STEP, 11, Raise(SIGKILL)), out=out)
    gate.wait(first)
    assert "Another job is writing" in jobs.start(out=out).expect(73)
    gate.open()
    first.expect(-SIGKILL)
    jobs.start(QUICK_LEASE, out=out).expect(0)
    assert_delivered(out, unbroken(1))


@pytest.mark.servers
def test_a_job_that_was_replaced_while_silent_writes_nothing_more(jobs, out, tmp_path):
    gate = Gate(tmp_path / "gate")
    silent = Before(
        "winnow.trainer.training.job:load_data", 1, Assign("winnow.trainer.runs.lease", "_BEAT_SECONDS", 1000)
    )
    first = jobs.start(Before(STEP, 3, gate), QUICK_LEASE, silent, out=out)
    gate.wait(first)
    jobs.start(QUICK_LEASE, out=out).expect(0)
    run = RunFolder(out)
    before = list_names(run.checkpoints), read_file(run.metrics)
    gate.open()
    assert "Another job is writing" in first.expect(73)
    assert (list_names(run.checkpoints), read_file(run.metrics)) == before


@pytest.mark.servers
def test_a_conditional_write_replaces_only_the_version_that_it_names(out):
    file = locate(out) / "file"
    write_if_unchanged(file, b"of a missing version", '"0"')
    write_if_unchanged(file, b"first", None)
    write_if_unchanged(file, b"also first", None)
    assert read_file(file) == b"first"
    first = object_version(file)
    write_if_unchanged(file, b"second", first)
    write_if_unchanged(file, b"also second", first)
    assert read_file(file) == b"second"


@pytest.mark.servers
@pytest.mark.parametrize("late", [1, 2], ids=["claim", "renewal"])
def test_a_late_write_does_not_undo_the_claim_of_another_job(out, monkeypatch, late):
    folder, writes = locate(out), []

    def overtaken(file, *arguments):
        if len(writes) + 1 == late:
            write_file(file, b"another job")
        write_if_unchanged(file, *arguments)
        writes.append(file)

    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "write_if_unchanged", overtaken)
    with pytest.raises(lease.FolderBusy), lease.lease(folder):
        wait_for(lambda: len(writes) >= late, "the late write")
        lease.confirm_lease(folder)
    assert read_file(writes[0]) == b"another job"


@pytest.fixture
def plain_web_server(shapes):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=shapes)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_server_without_range_requests_is_named(plain_web_server):
    dataset = Dataset(plain_web_server)
    with pytest.raises(WinnowError, match="ignores range requests"):
        ShardReader(dataset).check_shards(dataset.samples("train"))


def test_nothing_is_written_to_a_web_address(plain_web_server, shapes, capsys):
    with pytest.raises(WinnowError, match="can only be read"):
        write_file(locate(plain_web_server) / "file", b"")
    assert main(["train", "--data", str(shapes), "--out", f"{plain_web_server}/run"]) == 2
    assert "can only be read" in capsys.readouterr().err
