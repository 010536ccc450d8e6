"""The exporter, the dashboard and the alerts."""

import json
import re
import socket
import time
import urllib.parse
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.method_runs import train_case
from tests.processes import STEP, Before, Gate, free_ports, wait_for
from tests.servers import fetch, run_checked, serving
from tests.tiny import ROOT
from winnow.trainer.cluster.alerts import alert_rules
from winnow.trainer.cluster.dashboard import dashboard
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.telemetry import step_clock
from winnow.trainer.telemetry.prometheus import RunCollector
from winnow.trainer.telemetry.status import LiveStatus
from winnow.trainer.telemetry.step_clock import StepClock
from winnow.trainer.training.engine import Engine
from winnow.trainer.training.epoch_feed import EpochFeed


def samples(page, name):
    """By the value of their one label, or by None."""
    return {
        next(iter(sample.labels.values()), None): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == f"winnow_{name}"
    }


def slow_down(*_):
    time.sleep(0.3)


def test_the_exporter_counts_each_image_once_and_shows_a_straggler(jobs, tmp_path):
    (port,), gate = free_ports(1), Gate(tmp_path / "gate")
    job = jobs.start(
        Before("winnow.trainer.models.network:Network.forward", None, slow_down, 1),
        Before(STEP, 8, gate, 0),
        ranks=2,
        settings={"metrics.port": port},
    )
    gate.wait(job)
    page = fetch(f"http://127.0.0.1:{port}/metrics")

    assert sum(samples(page, "images_total").values()) == 100
    assert samples(page, "steps_total") == {None: 7}
    assert set(samples(page, "accuracy_ratio")) == {"test"}
    own, whole = samples(page, "own_compute_seconds_total"), samples(page, "compute_seconds_total")
    assert own["1"] > 6 * 0.3
    assert whole["0"] - own["0"] > whole["1"] - own["1"], "rank 0 is the one that waits"
    listeners = [
        [each.laddr.ip for each in psutil.Process(rank.pid).net_connections() if each.laddr.port == port]
        for rank in job.ranks
    ]
    assert set(listeners[0]) == {"127.0.0.1"}
    assert not listeners[1]


def test_a_busy_port_does_not_end_the_run(jobs):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        output = jobs.start(settings={"metrics.port": port, "epochs": 2}).expect(0)
    assert f"No metrics: cannot listen on 127.0.0.1:{port}" in output


def test_a_node_reports_its_own_ranks_and_text_stays_text():
    term = 'a"} 1\nwinnow_steps_total{x="\\'
    registry = CollectorRegistry()
    second_node = Ranks(rank=2, world_size=4, local_rank=0, local_size=2, device=torch.device("cpu"))
    registry.register(RunCollector(LiveStatus(losses={term: 2.0}), second_node))
    page = generate_latest(registry).decode()
    assert samples(page, "loss") == {term: 2.0}
    assert samples(page, "steps_total") == {None: 0}
    assert set(samples(page, "images_total")) == {"2", "3"}


@pytest.mark.parametrize(("step_seconds", "idle_seconds"), [(5, 2), (2, 2), (1, 2 + 6 * 1)])
def test_only_an_idle_device_waits_for_data(shapes, tmp_path, monkeypatch, step_seconds, idle_seconds):
    """In simulated time: each of 7 batches takes the host 2 s, while the device works through its queue."""
    host = busy_until = 0

    def slow_batches(*arguments, batches=EpochFeed.batches):
        nonlocal host
        for images in batches(*arguments):
            host += 2
            yield images

    def queued_step(*arguments, step=Engine.step):
        nonlocal busy_until
        busy_until = max(host, busy_until) + step_seconds
        return step(*arguments)

    monkeypatch.setattr(EpochFeed, "batches", slow_batches)
    monkeypatch.setattr(Engine, "step", queued_step)
    monkeypatch.setattr(step_clock, "time", SimpleNamespace(perf_counter=lambda: max(host, busy_until)))
    (counters,) = train_case(shapes, tmp_path, "ce", {"epochs": 1}).live.ranks.values()
    assert (counters.wait_seconds, counters.compute_seconds) == (idle_seconds, 6 * step_seconds)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_timing_a_rank_never_waits_for_its_gpu():
    network = torch.nn.Linear(512, 512).cuda()
    clock, inputs, seconds = StepClock(network), torch.ones(512, 512, device="cuda"), 0.0
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            clock.ask_for_data()
            seconds += clock.start_step()[2]
            network(inputs).sum().backward()
            clock.end_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert seconds + clock.start_step()[2] > 0


@pytest.mark.servers
def test_promtool_passes_the_rules_and_their_unit_tests():
    cases = yaml.safe_load((ROOT / "k8s" / "alerts.test.yaml").read_text())["tests"]
    fired = {test["alertname"] for case in cases for test in case["alert_rule_test"] if test["exp_alerts"]}
    assert fired == {rule["alert"] for rule in alert_rules()["groups"][0]["rules"]}
    run_checked("promtool", "check", "rules", ROOT / "k8s" / "alerts.yaml")
    run_checked("promtool", "test", "rules", ROOT / "k8s" / "alerts.test.yaml")


@pytest.mark.servers
def test_prometheus_scrapes_a_run_and_answers_every_query(jobs, tmp_path):
    exporter, web = (f"127.0.0.1:{port}" for port in free_ports(2))
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(ROOT / "k8s" / "alerts.yaml")],
        "scrape_configs": [{"job_name": "shapes", "static_configs": [{"targets": [exporter]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))

    def answer(query):
        query = query.replace("$job", "shapes").replace("$__rate_interval", "10m")
        page = fetch(f"http://{web}/api/v1/query?{urllib.parse.urlencode({'query': query})}")
        assert page, query
        return [float(series["value"][1]) for series in json.loads(page)["data"]["result"]]

    arguments = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={web}"
    with serving("prometheus", *arguments, folder=tmp_path, is_ready=lambda: fetch(f"http://{web}/-/ready")):
        gates = {step: Gate(tmp_path / f"gate-{step}") for step in (8, 15)}
        holds = (Before(STEP, step, gate, 0) for step, gate in gates.items())
        job = jobs.start(*holds, ranks=2, settings={"metrics.port": exporter.partition(":")[2]})
        gates[8].wait(job)
        wait_for(lambda: answer("winnow_steps_total") == [7], "the first scrape")
        gates[8].open()
        gates[15].wait(job)
        wait_for(lambda: answer("winnow_steps_total") == [14], "a later scrape")

        run_checked("promtool", "check", "metrics", input=fetch(f"http://{exporter}/metrics"))
        for panel in dashboard()["panels"]:
            for target in panel["targets"]:
                values = answer(target["expr"])
                assert values, target
                assert all(0 <= value < float("inf") for value in values), (target, values)
        # The unit tests feed the rules made-up series, so check that these exist.
        for name in set(re.findall(r"winnow_\w+", json.dumps([alert_rules(), dashboard()]))):
            assert answer(name), name
