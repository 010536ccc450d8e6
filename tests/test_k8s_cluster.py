"""The manifests against a real API server and Job controller, and their pods really run."""

import json
import shutil
import sys

import pytest
import yaml

from tests.cluster import TwoHosts, command_line, control_plane
from tests.processes import checkpoint_names, wait_for
from tests.tiny import ROOT, TINY, flags
from winnow.trainer.cli import build_parser
from winnow.trainer.cli.k8s import render
from winnow.trainer.runs.folder import RunFolder

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def whole_cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(whole_cluster, tmp_path):
    return whole_cluster.restricted_namespace(tmp_path.name.replace("_", "-"))


def submit(cluster, *arguments):
    options = ["k8s", "--image=winnow", "--data=data", "--out=run", "--gpus=0", "--nodes=2", *arguments]
    cluster.kubectl("apply", "-f", "-", input=render(build_parser().parse_args(options)))


def test_the_api_server_accepts_every_example(cluster):
    dry_run = "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f"
    for name in ("clothing1m", "clothing1m-rdma", "clothing1m-pack", "food101n"):
        assert "job.batch" in cluster.kubectl(*dry_run, ROOT / "k8s" / f"{name}.yaml")
    # JobSet is an add-on, so only the Job inside it can be checked.
    job_set = yaml.safe_load((ROOT / "k8s" / "clothing1m-jobset.yaml").read_text())
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": job_set["metadata"]}
    cluster.kubectl(*dry_run, "-", input=json.dumps(job | job_set["spec"]["replicatedJobs"][0]["template"]))


def test_a_bad_recipe_fails_the_job_at_once(cluster):
    submit(cluster, "--name=n", "--secret=1e3", "--service-account=y")  # words that YAML would take for more
    pods = cluster.start_pods(2)
    for pod in pods:
        cluster.report_exit(pod, 2, "initContainers")
    assert cluster.wait_for_outcome() == ("Failed", "PodFailurePolicy")
    assert not [pod for pod in cluster.get("pods") if pod["status"]["phase"] == "Pending"]


def test_only_crashes_use_up_the_retries(cluster):
    submit(cluster, "--retries=1")
    evicted, peer = cluster.start_pods(2)
    cluster.evict(evicted)
    cluster.report_exit(evicted, 137)
    cluster.report_exit(peer, 75)

    crashed, peer = cluster.start_pods(2)
    assert "failed" not in cluster.job_status()
    cluster.report_exit(crashed, 1)
    cluster.report_exit(peer, 75)

    crashed, peer = cluster.start_pods(2)
    cluster.report_exit(peer, 0)
    cluster.report_exit(crashed, 1)
    assert cluster.wait_for_outcome() == ("Failed", "MaxFailedIndexesExceeded")


def test_a_lost_node_uses_one_retry_however_many_peers_it_takes_down(cluster):
    submit(cluster, "--retries=1", "--nodes=4")
    lost, *peers = cluster.start_pods(4)
    cluster.evict(lost)
    cluster.report_exit(lost, 137)
    for peer in peers:
        cluster.report_exit(peer, 134)  # NCCL's abort

    for pod in reversed(cluster.start_pods(4)):
        cluster.report_exit(pod, 0)
    assert cluster.wait_for_outcome()[0] == "Complete"


def test_two_hosts_train_through_an_eviction(cluster, shapes, tmp_path):
    out, epochs = "runs/$(HOME) $$ ${local_rank} é", 15
    settings = {key: value for key, value in TINY.items() if key != "metrics.port"} | {"epochs": epochs}
    submit(cluster, f"--out={out}", "--name=shapes", "--method=ce", "--retries=0", *flags(settings))
    pods = cluster.start_pods(2)
    (service,) = cluster.get("services")
    assert service["spec"]["selector"].items() <= pods[0]["metadata"]["labels"].items()
    leader = f"--leader={pods[0]['spec']['hostname']}.{service['metadata']['name']}:29500"
    assert leader in command_line(pods[1], pods[1]["spec"]["containers"][0])[0]

    with TwoHosts(tmp_path) as hosts:
        shutil.copytree(shapes, hosts.volume / "data")
        run = hosts.volume / out
        check = hosts.start(pods, 0, "initContainers")
        containers = [hosts.start(pods, host) for host in range(2)]

        def is_training():
            for container in containers:
                assert container.process.poll() is None, container.log.read_text()
            return checkpoint_names(run)

        wait_for(is_training, "the first checkpoint")
        # Frozen, the second rank holds the run in place for as long as these checks take.
        (rank,) = containers[1].process.children()
        rank.suspend()
        check.expect(0)
        assert rank.uids().real == 10001
        port = pods[0]["spec"]["containers"][0]["ports"][0]["containerPort"]
        scrape = (
            "import sys, http.client as c; h = c.HTTPConnection(sys.argv[1]); h.request('GET', '/metrics')"
        )
        page = hosts.run(
            1,
            sys.executable,
            "-c",
            f"{scrape}; print(h.getresponse().read())",
            f"{hosts.ADDRESSES[0]}:{port}",
        )
        assert 'winnow_images_total{rank="0"}' in page
        cluster.evict(pods[1])
        containers[1].process.terminate()
        rank.resume()
        for pod, container in zip(pods, containers, strict=True):
            cluster.report_exit(pod, container.expect(143))
        assert "Stopped on request" in containers[0].log.read_text()

        pods = cluster.start_pods(2)
        containers = [hosts.start(pods, host) for host in range(2)]
        for pod, container in reversed(list(zip(pods, containers, strict=True))):
            cluster.report_exit(pod, container.expect(0))

    assert "Resuming after" in containers[0].log.read_text()
    assert cluster.wait_for_outcome()[0] == "Complete"
    assert "failed" not in cluster.job_status()
    assert [line.epoch for line in RunFolder(run).read_metrics()] == list(range(1, epochs + 1))
    assert RunFolder(run).read_summary().samples == 100
