"""What a CPU can prove of the step on a GPU."""

import json
import os
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from benchmarks.step_counts import compiling_on_a_cpu, graph_breaks, train_and_count
from tests.method_runs import train_case
from tests.tiny import ONE_RANK, newest_checkpoint
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runtime.compiling import lasting_kernel_cache
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.training import compile_mode as deciding


def test_a_step_compiles_once_launches_little_else_and_reduces_one_bf16_buffer(jobs):
    """Two ranks, over a padded batch, a changing rate and the end of warm-up."""
    settings = {"method": "ce+snscl", "audit.probe": False, "epochs": 2, "batch_size": 64}
    output = jobs.start(
        entry=train_and_count, ranks=2, settings=settings | {"runtime.precision": "bf16"}
    ).expect(0)
    counts = json.loads(re.search("step counts: (.*)", output)[1])
    assert (counts["graph_breaks"], counts["unfit"]) == (0, [])
    first, *later = counts["steps"]
    assert first["graphs"] and [step["graphs"] for step in later] == [0, 0, 0]
    trained = sum(t.numel() for name, t in newest_checkpoint(jobs.out).items() if "momentum_buffer" in name)
    for step in later:
        assert sum(step["operations"].values()) < 40, step["operations"]
        assert (step["operations"]["allreduce_"], step["bytes"]["allreduce"]) == (1, 2 * trained)


def test_the_default_method_compiles_once_with_accumulation_and_trains_the_same(shapes, tmp_path):
    settings = {"epochs": 2, "batch_size": 64, "runtime.device_batch_size": 32}
    eager = train_case(shapes, tmp_path / "eager", "auto", settings).state()
    with compiling_on_a_cpu() as graphs:
        compiled = train_case(shapes, tmp_path / "compiled", "auto", settings).state()
    assert (graphs.count, graph_breaks(), graphs.unfit) == (6, 0, [])  # a graph for each compiled function
    torch.testing.assert_close(compiled, eager)


def test_what_spoils_a_cuda_graph_is_noticed():
    with compiling_on_a_cpu() as graphs:
        torch.compile(lambda values: values.add_(1).sin())(torch.ones(2))
        torch.compile(lambda values: values.index_put((values > 0,), values.sum()))(torch.ones(2))
    assert "a change to input 0" in graphs.unfit[0] and "index_put" in graphs.unfit[1]


@pytest.fixture
def mode_for(monkeypatch):
    monkeypatch.setattr(deciding, "build_trial_kernel", Mock())
    monkeypatch.setattr(Ranks, "on_gpu", True)

    def mode(samples, settings=None, own_model=None):
        recipe = load_recipe(
            None, {"epochs": 10, "batch_size": 256, "data.image_size": 224} | (settings or {})
        )
        job = SimpleNamespace(recipe=recipe, ranks=ONE_RANK, table=range(samples), own_model=own_model)
        return deciding.compile_mode(job)

    return mode


def test_a_gpu_compiles_a_run_that_is_long_enough(mode_for, monkeypatch):
    assert [mode_for(samples) for samples in (20_000, 300_000)] == ["off", "default"]
    assert mode_for(300_000, {"data.start_size": 128}) == "off"  # each of three sizes is compiled
    assert mode_for(300_000, {"epochs": 0}) == "off"
    assert mode_for(300_000, own_model=object()) == "off"
    assert mode_for(300_000, {"runtime.compile": "off"}) == "off"
    assert mode_for(100, {"runtime.compile": "reduce-overhead"}) == "reduce-overhead"
    monkeypatch.setattr(Ranks, "on_gpu", False)
    assert mode_for(300_000) == mode_for(300_000, {"runtime.compile": "default"}) == "off"


def test_a_machine_that_cannot_compile_trains_all_the_same(mode_for, caplog):
    deciding.build_trial_kernel.side_effect = RuntimeError("Failed to find C compiler")
    assert mode_for(300_000) == "off"
    assert "Failed to find C compiler" in caplog.text


def test_kernels_are_kept_in_the_users_cache_unless_a_place_is_set(tmp_path, monkeypatch):
    def place(cache_home, chosen=None):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", chosen or default_cache_dir())  # as torch sets it
        with lasting_kernel_cache():
            return cache_dir()

    assert place(tmp_path) == str(tmp_path / "winnow/inductor")
    assert cache_dir() == default_cache_dir()
    assert place(tmp_path, str(tmp_path / "mine")) == str(tmp_path / "mine")
    assert place(os.devnull) == default_cache_dir()
