"""A real Kubernetes API server and Job controller. The tests play the scheduler and the kubelets."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack, contextmanager

import psutil

from tests.processes import PATIENCE, free_ports, kill_tree, wait_for
from tests.servers import certificate, fetch, program, require_root, run_checked, serving
from tests.tiny import BIN

_LONG_AGO = "2020-01-01T00:00:00Z"  # a pod that ended then is replaced with no back-off


class Cluster:
    def __init__(self, config, namespace="default"):
        self.config, self.namespace = config, namespace
        self._flags = [
            f"--kubeconfig={config}",
            f"--cache-dir={config.parent}/cache",
            f"--namespace={namespace}",
        ]

    def kubectl(self, *arguments, input=None):
        return run_checked("kubectl", *self._flags, *arguments, input=input)

    def is_ready(self):
        command = [program("kubectl"), *self._flags, "get", "--raw=/readyz"]
        return subprocess.run(command, capture_output=True).returncode == 0

    def restricted_namespace(self, name):
        """One that admits only pods that meet the strictest Pod Security Standard."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.kubectl("create", "-f", "-", input=json.dumps(namespace))
        return Cluster(self.config, name)

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def start_pods(self, count):
        """Wait for the Job's next pods, and mark them as running. Returns them by index."""

        def pending():
            pods = [pod for pod in self.get("pods") if pod["status"]["phase"] == "Pending"]
            return len(pods) == count and sorted(pods, key=lambda pod: pod["metadata"]["name"])

        pods = wait_for(pending, "new pods")
        for pod in pods:
            self._post(pod, "binding", {"apiVersion": "v1", "kind": "Binding", "target": {"name": "node"}})
            self._set_status(pod, {"phase": "Running"})
        return pods

    def evict(self, pod):
        self._post(pod, "eviction", {"apiVersion": "policy/v1", "kind": "Eviction"})

    def report_exit(self, pod, code, container="containers"):
        (spec,) = pod["spec"][container]
        status = {
            "name": spec["name"],
            "image": spec["image"],
            "imageID": "",
            "ready": False,
            "restartCount": 0,
        }
        status["state"] = {"terminated": {"exitCode": code, "finishedAt": _LONG_AGO}}
        phase = "Failed" if code else "Succeeded"
        self._set_status(pod, {"phase": phase, f"{container.removesuffix('s')}Statuses": [status]})

    def job_status(self):
        (job,) = self.get("jobs")
        return job["status"]

    def wait_for_outcome(self):
        def outcome():
            conditions = self.job_status().get("conditions", [])
            return [
                (each["type"], each["reason"])
                for each in conditions
                if each["type"] in ("Complete", "Failed")
            ]

        return wait_for(outcome, "the Job to end")[0]

    def _post(self, pod, action, body):
        name = pod["metadata"]["name"]
        url = f"/api/v1/namespaces/{self.namespace}/pods/{name}/{action}"
        self.kubectl(
            "create", f"--raw={url}", "-f", "-", input=json.dumps(body | {"metadata": {"name": name}})
        )

    def _set_status(self, pod, status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", f"--patch={patch}")


@contextmanager
def control_plane(folder):
    *etcd_ports, port = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{port}" for port in etcd_ports)
    public, private = certificate(folder)
    (folder / "tokens.csv").write_text("dummy,tests,1,system:masters\n")
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {
                "name": "a",
                "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(public)},
            }
        ],
        "users": [{"name": "a", "user": {"token": "dummy"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    cluster = Cluster(folder / "kubeconfig")
    cluster.config.write_text(json.dumps(config))
    etcd = [
        *(
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
        ),
        *(f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}"),
    ]
    api_server = [
        *(f"--etcd-servers={clients}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--tls-cert-file={public}", f"--tls-private-key-file={private}", "--token-auth-file=tokens.csv"),
        *(f"--service-account-key-file={private}", f"--service-account-signing-key-file={private}"),
        *("--service-account-issuer=tests", "--disable-admission-plugins=ServiceAccount"),
    ]
    controller = [
        f"--kubeconfig={cluster.config}",
        "--controllers=job",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    with (
        serving("etcd", *etcd, folder=folder, is_ready=lambda: fetch(f"{clients}/health")),
        serving("kube-apiserver", *api_server, folder=folder, is_ready=cluster.is_ready),
        serving("kube-controller-manager", *controller, folder=folder, is_ready=lambda: True),
    ):
        yield cluster


def command_line(pod, container):
    """The command and the environment, with $(NAME) and $$ expanded by Kubernetes' rules."""
    environment = {}
    for variable in container["env"]:
        if "valueFrom" in variable:
            section, key = re.fullmatch(
                r"metadata\.(\w+)\['(.+)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"]
            ).groups()
            environment[variable["name"]] = pod["metadata"][section][key]
        else:
            environment[variable["name"]] = variable["value"]

    def expand(match):
        return "$" if match[0] == "$$" else environment.get(match[1], match[0])

    words = container["command"] + container["args"]
    return [re.sub(r"\$\$|\$\(([^)]*)\)", expand, word) for word in words], environment


class TwoHosts(ExitStack):
    """Two network namespaces joined by a cable, with a shared volume. They reach nothing else."""

    ADDRESSES = ("10.0.0.1", "10.0.0.2")

    def __init__(self, folder):
        super().__init__()
        require_root("net")
        self._folder, self.volume = folder, folder / "volume"
        self.volume.mkdir()
        self.volume.chmod(0o777)

    def __enter__(self):
        self._holders = []
        for _ in self.ADDRESSES:
            command = [program("unshare"), "--net", "sh", "-c", "echo && exec cat"]
            holder = self.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            holder.stdout.readline()
            self._holders.append(holder.pid)
        ip = program("ip")
        self.run(0, ip, *f"link add name eth0 type veth peer name eth0 netns {self._holders[1]}".split())
        for host, address in enumerate(self.ADDRESSES):
            self.run(
                host,
                ip,
                "-batch",
                "-",
                input=f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n",
            )
        return self

    def run(self, host, *command, **options):
        return run_checked("nsenter", f"--target={self._holders[host]}", "--net", *command, **options)

    def start(self, pods, host, kind="containers"):
        """Start a pod's container on a host: its name, mounts, user, command and environment."""
        pod = pods[host]
        (container,), user = pod["spec"][kind], pod["spec"]["securityContext"]["runAsUser"]
        hosts = self._folder / "hosts"
        names = [(each["spec"]["hostname"], each["spec"]["subdomain"]) for each in pods]
        lines = [
            f"{address} {name}.{domain} {name}"
            for address, (name, domain) in zip(self.ADDRESSES, names, strict=True)
        ]
        hosts.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        set_up = [
            f"hostname {names[host][0]}",
            f"mount --bind {shlex.quote(str(hosts))} /etc/hosts",
            f"mount -t tmpfs tmpfs {os.path.dirname(mounts['volume'])}",  # noqa: PTH120
            f"mount --mkdir --bind {shlex.quote(str(self.volume))} {mounts['volume']}",
            f"cd {container['workingDir']}",
            'exec "$@"',
        ]
        # The checkout stands in for the image, so the user may read it wherever it is.
        as_user = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        as_user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        command, environment = command_line(pod, container)
        # The real /tmp may hold that checkout, so the pod's scratch files go to the volume.
        scratch = dict.fromkeys(("HOME", "TMPDIR"), mounts["volume"])
        image = {"PATH": f"{BIN}:/usr/bin:/bin", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        log = self._folder / f"{pod['metadata']['name']}.log"
        with log.open("a") as output:
            process = psutil.Popen(
                [
                    *(program("nsenter"), f"--target={self._holders[host]}", "--net"),
                    *(program("unshare"), "--uts", "--mount", "sh", "-c", " && ".join(set_up), "sh"),
                    *(program("setpriv"), *as_user, *command),
                ],
                env=image | environment | scratch,
                stdout=output,
                stderr=output,
            )
        self.callback(kill_tree, process)
        return Container(process, log)


class Container:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def expect(self, code):
        assert self.process.wait(PATIENCE) == code, self.log.read_text()
        return code
