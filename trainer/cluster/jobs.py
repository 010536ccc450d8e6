"""The Jobs that pack and train, and which of their failures count."""

from collections.abc import Sequence
from dataclasses import dataclass

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.cluster.pods import Manifest, Pod
from winnow.trainer.runtime.stopping import PeerLost, Stopped

_RENDEZVOUS_PORT = 29500
REPLICATED_JOB = "node"
# The alerts know a training pod by this name: kube-state-metrics exports no labels by default.
CHECK_CONTAINER = "winnow-check"


@dataclass(frozen=True)
class Training:
    pod: Pod
    arguments: Sequence[str]  # of `winnow train`
    nodes: int
    retries: int
    metrics_port: int | None


def indexed_job(training: Training) -> list[Manifest]:
    pod = training.pod
    # Pods must find each other before they are ready.
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": pod.labels}
    job = _training_spec(training, f"{pod.name}-0.{pod.name}", training.retries)
    return [pod.resource("v1", "Service", service), pod.resource("batch/v1", "Job", job)]


def job_set(training: Training) -> list[Manifest]:
    """The inner Job replaces evicted pods. A failure that counts restarts the whole group."""
    pod = training.pod
    job = _training_spec(training, f"{pod.name}-{REPLICATED_JOB}-0-0.{pod.name}", retries=0)
    bad_input = {"name": "badInput", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}
    spec = {
        "network": {"enableDNSHostnames": True, "subdomain": pod.name, "publishNotReadyAddresses": True},
        "failurePolicy": {"maxRestarts": training.retries, "rules": [bad_input]},
        "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": {"spec": job}}],
    }
    return [pod.resource("jobset.x-k8s.io/v1alpha2", "JobSet", spec)]


def packing_job(pod: Pod, source: str, out: str, flags: list[str], retries: int) -> list[Manifest]:
    container = pod.container("pack", ["winnow", "pack"], [f"--out={out}", *flags, "--", source])
    spec = {
        "backoffLimit": retries,
        "podFailurePolicy": _failure_policy(),
        "template": pod.template(containers=[container]),
    }
    return [pod.resource("batch/v1", "Job", spec)]


def _training_spec(training: Training, leader: str, retries: int) -> Manifest:
    pod = training.pod
    launcher = [
        *("python", "-m", "winnow.trainer.cli.node"),
        f"--nodes={training.nodes}",
        f"--gpus={pod.gpus}",
        "--node=$(JOB_COMPLETION_INDEX)",
        f"--leader={leader}:{_RENDEZVOUS_PORT}",
    ]
    train = pod.container("train", launcher, training.arguments)
    if training.metrics_port:
        train["ports"] = [{"name": "metrics", "containerPort": training.metrics_port}]
    check = pod.container(CHECK_CONTAINER, ["winnow", "train", "--check"], training.arguments)
    return {
        "completionMode": "Indexed",
        "completions": training.nodes,
        "parallelism": training.nodes,
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},  # the leader writes the results, last
        # When a node vanishes, NCCL aborts all of its peers. Counted for each pod apart, that is one retry.
        "backoffLimitPerIndex": retries,
        "maxFailedIndexes": 0,
        "podFailurePolicy": _failure_policy(),
        "template": pod.template(subdomain=pod.name, initContainers=[check], containers=[train]),
    }


def _failure_policy() -> Manifest:
    def on_exit(action: str, *errors: type[WinnowError]) -> Manifest:
        codes = sorted(int(error.exit_code) for error in errors)
        return {"action": action, "onExitCodes": {"operator": "In", "values": codes}}

    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        on_exit("FailJob", WinnowError),
        on_exit("Ignore", PeerLost, Stopped),  # how the peers of an evicted pod end
    ]
    return {"rules": rules}
