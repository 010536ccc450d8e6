"""`import winnow`, inside someone else's program."""

import inspect
import sys

import pytest
import yaml

import winnow
from tests.tiny import ROOT, TINY, launcher, run
from winnow.trainer.cli import COMMANDS

HOST = """
import logging, os, signal, sys, torch, s3fs, huggingface_hub.utils.logging, winnow

def snapshot():
    groups = torch.distributed.distributed_c10d
    return {
        "random": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
        "timeouts": (groups.default_pg_timeout, groups.default_pg_nccl_timeout),
        "group": torch.distributed.group.WORLD,
        "hooks": (sys.excepthook, signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)),
        "loggers": [logging.getLogger(name).level for name in ("", "huggingface_hub")],
        "launcher": {name: os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")},
        "s3": s3fs.S3FileSystem.retries,
        "large blocks are mapped": maps_large_blocks(),
    }

def maps_large_blocks():
    block = torch.empty(2**26)
    heap = [line.split()[0].split("-") for line in open("/proc/self/maps") if "[heap]" in line]
    return not any(int(start, 16) <= block.data_ptr() < int(end, 16) for start, end in heap)

data, images, out, settings = *sys.argv[1:4], eval(sys.argv[4])
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
before = snapshot()
for name in ("first", "second"):
    summary = winnow.train(data, f"{out}/{name}", settings=settings)
if summary:
    assert len(winnow.predict(f"{out}/second", images)) == 22
    winnow.export(f"{out}/second")
    winnow.data_pipelines.storage.locate("s3://bucket/key")
changed = [name for name, value in snapshot().items() if value != before[name]]
assert not changed, changed
if torch.distributed.is_initialized():
    total = torch.ones(())
    torch.distributed.all_reduce(total)
    assert total == 2 and bool(summary) == (torch.distributed.get_rank() == 0)
"""


def test_there_is_a_typed_function_for_each_command():
    for name in COMMANDS:
        assert inspect.signature(getattr(winnow, name)).return_annotation is not inspect.Signature.empty
    assert (ROOT / "winnow/py.typed").exists()
    stub = (ROOT / "winnow/__init__.py").read_text()
    assert [name for name in winnow.__all__ if f"import {name} as {name}" not in stub] == []


def test_manifests_come_from_python_too():
    manifests = yaml.safe_load_all(winnow.k8s("winnow:1", "packed", "runs/first", nodes=2))
    assert [each["spec"].get("completions") for each in manifests] == [None, 2]


def test_a_users_own_modules_do_not_collide(tmp_path):
    for name in ("trainer", "data_pipelines"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    script = "import sys, winnow; assert 'torch' not in sys.modules; winnow.pack, winnow.report"
    result = run([sys.executable, "-c", script], cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "in the caller's process group"])
def test_the_host_process_is_left_as_it_was(ranks, shapes, shapes_folder, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    arguments = [shapes, shapes_folder / "test", tmp_path, TINY | {"epochs": 1}]
    result = run([*launcher(ranks), "-c", HOST, *map(str, arguments)])
    assert result.returncode == 0, result.stderr[-3000:]
