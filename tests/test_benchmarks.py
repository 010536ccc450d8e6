"""The benchmarks' harness: what it reuses, and what it writes into the manual."""

import copy
import os

import pytest
import timm
import torch

from benchmarks import __main__ as command
from benchmarks import bench as harness
from benchmarks.bench import Bench
from benchmarks.last_stage import LastStage
from benchmarks.processes import Finished, run_python
from benchmarks.suites import all_tables
from benchmarks.tables import Table, has_region, write_regions

REGION = "<!-- benchmark: {} -->\n{}\n<!-- /benchmark -->\n"


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The commands that the harness starts, for a stand-in product in `tmp_path`."""
    started = []

    def run_winnow(*arguments):
        started.append(arguments)
        arguments[-1].mkdir(exist_ok=True)
        return Finished(1.0, 2.0, 3.0, "")

    for file in ("product/recipes/recipe.json", "photos/cat/1.jpg"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("first")
    monkeypatch.setattr(harness, "PRODUCT", tmp_path / "product")
    monkeypatch.setattr(harness, "run_winnow", run_winnow)
    monkeypatch.setattr(harness, "library_versions", lambda: {"torch": "1"})
    monkeypatch.setattr(harness, "describe_machine", lambda: "a CPU")
    return started


def train(folder, **settings):
    return Bench(folder / "work").train(folder / "photos", {"seed": 0, "epochs": 1} | settings)


@pytest.mark.parametrize("change", ["source", "data", "setting", "library", "machine"])
def test_a_run_is_reused_until_something_changes(change, calls, tmp_path, monkeypatch):
    first = train(tmp_path)
    assert train(tmp_path) == first
    assert (len(calls), first.cpu_seconds) == (1, 2.0)
    if change == "source":
        (tmp_path / "product/recipes/recipe.json").write_text("other")
    elif change == "data":
        (tmp_path / "photos/cat").rename(tmp_path / "photos/dog")
    elif change == "library":
        monkeypatch.setattr(harness, "library_versions", lambda: {"torch": "2"})
    elif change == "machine":
        monkeypatch.setattr(harness, "describe_machine", lambda: "a GPU")
    assert train(tmp_path, seed=int(change == "setting")).path != first.path
    assert len(calls) == 2


def test_an_unfinished_run_resumes_and_claims_no_time(calls, tmp_path):
    first = train(tmp_path)
    (first.path.parent / "finished.json").unlink()
    resumed = train(tmp_path)
    assert (resumed.path, resumed.cpu_seconds) == (first.path, None)
    assert calls[0] == calls[1]


def test_one_benchmark_cannot_mix_two_versions_of_the_source(calls, tmp_path):
    bench = Bench(tmp_path / "work")
    bench.train(tmp_path / "photos", {})
    (tmp_path / "product/new.py").touch()
    with pytest.raises(SystemExit, match="source has changed"):
        bench.train(tmp_path / "photos", {"seed": 1})


def test_a_measurement_is_reused_for_the_same_inputs(calls, tmp_path):
    bench, file, seen = Bench(tmp_path / "work"), tmp_path / "photos/cat/1.jpg", []

    def read(path):
        seen.append(path)
        return {"text": path.read_text()}

    assert bench.measured(read, file) == bench.measured(read, file) == {"text": "first"}
    file.write_text("other")
    assert bench.measured(read, file) == {"text": "other"}
    assert len(seen) == 2


def test_a_real_command_is_run_once(shapes_folder, tmp_path):
    packed = Bench(tmp_path).winnow("pack", shapes_folder)
    assert (packed.path / "dataset.json").exists()
    assert packed.cpu_seconds > 0
    assert Bench(tmp_path).winnow("pack", shapes_folder) == packed


@pytest.mark.skipif(harness.CORES < 2, reason="needs two cores")
def test_jobs_get_cores_of_their_own(tmp_path):
    script = "import os, time; time.sleep(0.1); print(*os.sched_getaffinity(0))"
    outputs = Bench(tmp_path, jobs=2).each(lambda _: run_python("-c", script).output, range(2))
    first, second = (set(output.split()) for output in outputs)
    assert len(first) == len(second) == harness.CORES // 2
    assert not first & second
    assert len(os.sched_getaffinity(0)) == harness.CORES


def test_the_cheap_last_stage_computes_what_timm_does():
    torch.manual_seed(0)
    resnet, images = timm.create_model("resnet18", zero_init_last=False).eval(), torch.randn(2, 2, 3, 64, 64)
    cheap = LastStage(copy.deepcopy(resnet))
    for batch in (images[0], images[1], images[0]):
        logits = cheap(batch), resnet(batch)
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    sum(logits).sum().backward()
    slopes = torch.stack([matrix.grad.T for matrix in cheap.trained[0][0].conv1.matrices], dim=2)
    torch.testing.assert_close(slopes, resnet.layer4[0].conv1.weight.grad.flatten(2), atol=1e-4, rtol=1e-4)


def test_peak_memory_is_the_commands_own():
    """This process holds torch, which is larger than either bound."""
    finished = run_python("-c", "import time; held = b'x' * 50_000_000; time.sleep(0.3)")
    assert 50 < finished.peak_megabytes < 100


def test_a_failed_command_shows_its_output():
    with pytest.raises(SystemExit, match=r"(?s)no such data.*code 1"):
        run_python("-c", "raise SystemExit('no ' + 'such data')")


@pytest.fixture
def page(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(f"Before\n{REGION.format('a.one', 'old')}Between\n{REGION.format('a.two', 'old')}")
    tables = dict.fromkeys(("a.one", "a.two", "b.one"), lambda _: Table(["Run", "F1"], [[r"\1", 0.5]], "Hm."))
    monkeypatch.setattr(command, "PAGES", [page])
    monkeypatch.setattr(command, "all_tables", lambda: tables)
    monkeypatch.setattr(command, "describe_machine", lambda: "a CPU")
    return page


def test_write_replaces_only_the_named_region(page):
    before = page.read_text()
    assert command.main(["a"]) == 0
    assert page.read_text() == before
    table = "| Run | F1 |\n| --- | --- |\n| \\1 | 0.5 |\n\nHm.\n"
    source = "From `python -m benchmarks a.one --data DATA` on a CPU."
    for _ in range(2):
        assert command.main(["a.one", "--write", "--data", "private/place"]) == 0
        assert page.read_text() == before.replace("old", table + source, 1)


@pytest.mark.parametrize("arguments", [["a", "--write", "--quick"], ["a", "b", "--write"], ["a.three"]])
def test_a_mistake_is_refused_before_anything_is_written(page, arguments):
    before = page.read_text()
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert page.read_text() == before


def test_a_region_that_was_left_open_swallows_nothing(page):
    text = f"<!-- benchmark: a.one -->\nProse\n{REGION.format('a.two', 'old')}"
    page.write_text(text)
    write_regions([page], "a.one", "new")
    assert page.read_text() == text


def test_every_table_has_a_place_in_the_manual():
    assert [name for name in all_tables() if not has_region(command.PAGES, name)] == []
