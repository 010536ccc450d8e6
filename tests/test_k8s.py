"""`winnow k8s`, without a cluster."""

import json
import os
import re
import tomllib
from itertools import chain
from unittest.mock import Mock

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cluster import command_line
from tests.tiny import ROOT
from winnow.trainer.cli import build_parser, main, node
from winnow.trainer.cli.k8s_examples import generated_files
from winnow.trainer.cli.node import exit_code, has_finished
from winnow.trainer.cli.train import given_settings
from winnow.trainer.cluster.alerts import operator_objects
from winnow.trainer.cluster.pods import USER_ID
from winnow.trainer.recipes.loading import load_recipe

PLACES = "--data=data", "--out=run"


@pytest.fixture
def printed(capsys):
    def manifests(*arguments):
        assert main(["k8s", "--image=winnow", *arguments]) == 0
        return {each["kind"]: each for each in yaml.safe_load_all(capsys.readouterr().out)}

    return manifests


def pod_spec(manifests):
    return manifests["Job"]["spec"]["template"]["spec"]


def recipe_in_pod(manifests):
    spec = pod_spec(manifests)
    assert spec["initContainers"][0]["args"] == spec["containers"][0]["args"]
    parsed = build_parser().parse_args(command_line({}, spec["initContainers"][0])[0][1:])
    return load_recipe(parsed.config, given_settings(parsed))


def test_the_examples_match_their_source():
    files = {
        path.name: path.read_text() for path in (ROOT / "k8s").iterdir() if path.name != "alerts.test.yaml"
    }
    assert files == generated_files(), "Run: python -m winnow.trainer.cli.k8s_examples k8s"


def test_a_shipped_recipe_needs_only_an_image_and_a_size(printed):
    manifests = printed("--config=clothing1m_snscl.json", "--nodes=3", "--gpus=8")
    job, spec = manifests["Job"], pod_spec(manifests)
    (train,) = spec["containers"]
    assert job["metadata"]["name"] == "clothing1m-snscl-e1ea91"
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == 3
    assert {"--nodes=3", "--gpus=8"} < set(train["command"])
    assert train["resources"]["limits"]["nvidia.com/gpu"] == 8
    assert train["resources"]["requests"] == {"cpu": "48", "memory": "192Gi"}
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in spec["volumes"]
    assert {"name": "volume", "persistentVolumeClaim": {"claimName": "winnow"}} in spec["volumes"]
    expected = load_recipe("clothing1m_snscl.json", {"metrics.host": "0.0.0.0"})
    assert recipe_in_pod(manifests).model_dump() == expected.model_dump()


def test_the_pod_monitor_finds_the_exporter(printed):
    manifests = printed(*PLACES, "--set=metrics.port=9000", "--name=run")
    labels, monitor = (
        manifests["Job"]["spec"]["template"]["metadata"]["labels"],
        operator_objects()[0]["spec"],
    )
    assert monitor["selector"]["matchLabels"].items() < labels.items()
    assert labels[monitor["jobLabel"]] == "run"
    port_name = monitor["podMetricsEndpoints"][0]["port"]
    assert pod_spec(manifests)["containers"][0]["ports"] == [{"name": port_name, "containerPort": 9000}]
    assert "ports" not in pod_spec(printed(*PLACES, "--set=metrics.port=null"))["containers"][0]


def test_a_recipe_from_this_machine_travels_whole(printed, tmp_path):
    (tmp_path / "base.json").write_text(json.dumps({"extends": "food101n_snscl.json", "seed": 7}))
    (tmp_path / "mine.json").write_text(json.dumps({"extends": "base.json", "metrics": {"port": None}}))
    manifests = printed(f"--config={tmp_path / 'mine.json'}", "--set=optimizer.lr=1e-5", "--out=123")
    settings = {"optimizer.lr": 1e-5, "out": "123", "metrics.host": "0.0.0.0"}
    assert str(tmp_path) not in json.dumps(manifests)
    assert recipe_in_pod(manifests).model_dump() == load_recipe(tmp_path / "mine.json", settings).model_dump()


@pytest.mark.parametrize(
    "text", ["$(HOME)", "$$(HOME) $", "a\n---\nkind: Pod", "-x; `id` #é", "{'a': \"b\"}"]
)
def test_text_stays_text(printed, text):
    manifests = printed(f"--data={text}", f"--out={text}")
    recipe = recipe_in_pod(manifests)
    assert set(manifests) == {"Job", "Service"}
    assert recipe.out == recipe.data.path == text

    (container,) = pod_spec(printed(f"--pack={text}", f"--out={text}"))["containers"]
    parsed = build_parser().parse_args(command_line({}, container)[0][1:])
    assert parsed.source == parsed.out == text


def test_each_run_folder_has_one_name_of_its_own(printed):
    def name(out, *flags):
        return printed("--data=data", f"--out={out}", *flags)["Job"]["metadata"]["name"]

    outs = ["runs/a/auto", "runs/b/auto", "runs/a/Auto", "s3://b/runs/a/auto", "x" * 50 + "1", "x" * 50 + "2"]
    names = [*map(name, outs), name(outs[0], "--volume=other")]
    assert len(set(names)) == len(names)
    assert {name("./runs//a/auto/"), name("/mnt/winnow/runs/a/auto", "--volume=winnow")} == {names[0]}


def test_pods_get_devices_annotations_and_variables(printed):
    pairs = (
        "--resource=rdma/hca=2",
        "--resource=hugepages-2Mi=4Gi",
        '--annotation=a.io/nets=[{"name": "x=y"}]',
    )
    manifests = printed(*PLACES, *pairs, "--env=A=1", "--env=B=$(A)", "--env=HF_HUB_CACHE=/tmp/hub")
    (train,) = pod_spec(manifests)["containers"]
    limits = {"memory": "24Gi", "nvidia.com/gpu": 1, "rdma/hca": "2", "hugepages-2Mi": "4Gi"}
    assert train["resources"]["limits"] == limits
    assert manifests["Job"]["spec"]["template"]["metadata"]["annotations"] == {
        "a.io/nets": '[{"name": "x=y"}]'
    }
    assert {"A": "1", "B": "$$(A)", "HF_HUB_CACHE": "/tmp/hub"}.items() < command_line({}, train)[1].items()


def test_caches_outlive_a_pod_that_writes_to_the_volume(printed):
    variables = command_line({}, pod_spec(printed(*PLACES))["containers"][0])[1]
    assert all(
        variables[name].startswith("/mnt/winnow/") for name in ("HF_HUB_CACHE", "TORCHINDUCTOR_CACHE_DIR")
    )
    assert "HF_HUB_CACHE" not in json.dumps(printed("--data=data", "--out=s3://b/run"))


def test_a_pod_without_its_gpus_fails_and_does_not_train_on_its_cpu(printed, capsys, monkeypatch):
    monkeypatch.setattr(node, "usable_gpus", lambda: 1)
    monkeypatch.setattr(node.torchrun, "run", lambda _: pytest.fail("It started its ranks."))
    (train,) = pod_spec(printed(*PLACES, "--gpus=2"))["containers"]
    arguments = [
        word.replace("$(JOB_COMPLETION_INDEX)", "0") for word in train["command"][3:] + train["args"]
    ]
    assert node.main(arguments) == 69
    assert "asked for 2 GPUs and can use 1" in capsys.readouterr().err


def test_buckets_need_no_volume(printed):
    spec = pod_spec(
        printed("--data=gs://b/data", "--out=s3://b/2027/", "--secret=keys", "--service-account=me")
    )
    assert "persistentVolumeClaim" not in json.dumps(spec)
    assert spec["subdomain"].startswith("winnow-2027-")
    assert "/mnt/winnow" not in json.dumps(spec)
    assert spec["serviceAccountName"] == "me"
    for container in spec["initContainers"] + spec["containers"]:
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]


def test_a_job_set_leads_its_nodes_to_its_own_first_pod(printed):
    (job_set,) = printed(*PLACES, "--jobset", "--name=run", "--retries=5", "--nodes=2").values()
    (group,) = job_set["spec"]["replicatedJobs"]
    job = group["template"]["spec"]
    leader = f"run-{group['name']}-0-0.{job_set['spec']['network']['subdomain']}"
    assert f"--leader={leader}:29500" in job["template"]["spec"]["containers"][0]["command"]
    assert (job["backoffLimitPerIndex"], job_set["spec"]["failurePolicy"]["maxRestarts"]) == (0, 5)


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--set=epoch=3", "Did you mean epochs"),
        ("--nodes=0", "--nodes must be at least 1"),
        ("--gpus=-1", "--gpus must be at least 0"),
        ("--name=My_Run", "--name takes"),
        (f"--name={'a' * 41}", "--name takes"),
        ("--memory=64", "with its unit"),
        ("--cpus=0", "--cpus takes"),
        ("--resource=rdma=1", "--resource takes"),
        ("--resource=rdma/hca=0.5", "--resource takes"),
        ("--resource=nvidia.com/gpu=2", "--resource takes"),
        ("--annotation=my note=x", "--annotation takes"),
        ("--env=1A=x", "--env takes"),
        ("--env=JOB_COMPLETION_INDEX=0", "--env takes"),
        ("--image=", "--image takes"),
        ("--out=/home/me/run", "cannot keep anything"),
        ("--out=../run", "cannot keep anything"),
        ("--out=https://example.com/run", "cannot keep anything"),
        ("--data=ftp://example.com/data", "use a local path"),
    ],
)
def test_bad_input_prints_no_manifest(capsys, flag, advice):
    assert main(["k8s", "--image=winnow", *PLACES, flag]) == 2
    output = capsys.readouterr()
    assert not output.out
    assert advice in output.err


@pytest.mark.parametrize("flags", [[], ["--pack=photos"]])
def test_a_missing_output_is_asked_for(capsys, flags):
    assert main(["k8s", "--image=winnow", *flags]) == 2
    assert "--out" in capsys.readouterr().err


def test_the_check_writes_nothing_and_tells_a_bad_recipe_by_its_exit_code(shapes, tmp_path):
    check = ["train", "--check", f"--out={tmp_path / 'run'}"]
    assert main([*check, f"--data={shapes}"]) == 0
    assert main([*check, f"--data={shapes}", "--set=epochs=-1"]) == 2
    assert main([*check, f"--data={tmp_path / 'nothing'}", "--config=clothing1m_snscl.json"]) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ranks", "pod"), [([75, 75], 75), ([143, -15], 143), ([75, 2], 2), ([-15, -9, 75], 137), ([143, 1], 1)]
)
def test_a_pod_exits_with_the_cause_and_not_its_consequences(ranks, pod):
    assert exit_code(ranks) == pod


@pytest.mark.parametrize(("index", "code"), [(0, 76), (1, 75)])
def test_a_leader_that_cannot_listen_uses_a_retry_and_its_peers_do_not(index, code, printed, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(node.torchrun, "run", Mock(side_effect=node.DistError("address already in use")))
    assert node.main(["--nodes=2", "--gpus=0", f"--node={index}", "--leader=127.0.0.1:1"]) == code
    rules = printed(*PLACES)["Job"]["spec"]["podFailurePolicy"]["rules"]
    assert any(code in rule.get("onExitCodes", {}).get("values", []) for rule in rules) == (code == 75)


def test_a_peer_succeeds_only_once_the_leader_has_written_the_summary(tmp_path):
    assert not has_finished([f"--out={tmp_path}"])
    (tmp_path / "summary.json").touch()
    assert has_finished([f"--out={tmp_path}"])


def test_the_dockerfile_agrees_with_the_project_and_the_manifests():
    dockerfile, allowed = (ROOT / "Dockerfile").read_text(), (ROOT / ".dockerignore").read_text().split()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    copied = [
        name for line in re.findall(r"^COPY (.+) \S+$", dockerfile, re.MULTILINE) for name in line.split()
    ]
    assert all((ROOT / name).exists() and f"!{name}" in allowed for name in copied)
    assert {"winnow", "trainer", "data_pipelines", project["readme"]} < set(copied)
    assert set(re.search(r"EXTRAS=(\S+)", dockerfile)[1].split(",")) < set(project["optional-dependencies"])
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in dockerfile


def test_the_images_lock_holds_a_fitting_version_of_each_dependency_and_no_address():
    dockerfile, lock = (ROOT / "Dockerfile").read_text(), (ROOT / "image-constraints.txt").read_text()
    assert "--constraint image-constraints.txt" in dockerfile
    locked = dict(line.split("==") for line in lock.splitlines() if not line.startswith("#"))
    assert "://" not in lock
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"EXTRAS=(\S+)", dockerfile)[1].split(",")
    needed = chain(project["dependencies"], *(project["optional-dependencies"][extra] for extra in extras))
    for requirement in map(Requirement, needed):
        version = locked.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"Run make lock, for {requirement}."
    assert f"USER {USER_ID}:{USER_ID}" in dockerfile
