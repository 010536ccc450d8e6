"""What every Winnow pod has: its image, user, storage and resources."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from winnow.data_pipelines.errors import WinnowError

Manifest = dict[str, Any]

APP_LABEL = "app.kubernetes.io/name"
RUN_LABEL = "app.kubernetes.io/instance"
VOLUME_PATH = "/mnt/winnow"
# A replacement pod then neither downloads nor compiles again.
CACHES_ON_VOLUME = {
    "HF_HUB_CACHE": f"{VOLUME_PATH}/.cache/huggingface",
    "TORCHINDUCTOR_CACHE_DIR": f"{VOLUME_PATH}/.cache/inductor",
}
GRACE_SECONDS = 120
USER_ID = 10001  # as in the Dockerfile
# A JobSet adds its own parts to a name, and a pod's name ends up at most 63 characters long.
MAX_NAME_LENGTH = 40

_QUANTITY = r"(?=.*[1-9])\d+(\.\d+)?"
_OBJECT_NAME = r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
_NAME_ADVICE = "lower-case letters, digits, dots and dashes"
# Option: its pattern, and what to type instead.
_FORMATS = {
    "name": (
        rf"[a-z]([-a-z0-9]{{0,{MAX_NAME_LENGTH - 2}}}[a-z0-9])?",
        f"up to {MAX_NAME_LENGTH} lower-case letters, digits and dashes, starting with a letter",
    ),
    "image": (r"\S+", "an image reference such as registry.example.com/winnow:0.1"),
    "cpus": (f"{_QUANTITY}m?", "a number of cores, such as 16"),
    "memory": (f"{_QUANTITY}[MGT]i?", "a size with its unit, such as 64Gi"),
    "volume": (_OBJECT_NAME, _NAME_ADVICE),
    "secret": (_OBJECT_NAME, _NAME_ADVICE),
    "service_account": (_OBJECT_NAME, _NAME_ADVICE),
}
_KEY = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
# The same, for the options that take NAME=VALUE.
_PAIR_FORMATS = {
    "resource": (
        rf"(?!nvidia\.com/gpu=)({_OBJECT_NAME}/{_KEY}=[1-9]\d*|hugepages-\w+={_QUANTITY}[MGT]i?)",
        "a device other than the GPUs of --gpus, and its number, such as rdma/rdma_shared_device_a=1",
    ),
    "annotation": (
        rf"({_OBJECT_NAME}/)?{_KEY}=(?s:.*)",
        "a key and its text, such as k8s.v1.cni.cncf.io/networks=rdma",
    ),
    "env": (
        r"(?!JOB_COMPLETION_INDEX=)[A-Za-z_]\w*=(?s:.*)",
        "a variable other than the pod's index, and its text, such as NCCL_DEBUG=INFO",
    ),
}


@dataclass(frozen=True)
class Pod:
    name: str
    image: str
    cpus: str
    memory: str
    gpus: int = 0
    volume: str | None = None  # a PersistentVolumeClaim
    secret: str | None = None  # its keys become environment variables
    service_account: str | None = None
    resources: Mapping[str, str] = field(default_factory=dict)  # devices beside the GPUs
    annotations: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        given = [(option, getattr(self, option)) for option in _FORMATS]
        for option, pairs in (
            ("resource", self.resources),
            ("annotation", self.annotations),
            ("env", self.env),
        ):
            given += [(option, f"{name}={value}") for name, value in pairs.items()]
        for option, value in given:
            pattern, advice = (_FORMATS | _PAIR_FORMATS)[option]
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise WinnowError(f"--{option.replace('_', '-')} takes {advice}, not {value!r}.")

    @property
    def labels(self) -> dict[str, str]:
        return {APP_LABEL: "winnow", RUN_LABEL: self.name}

    def resource(self, api_version: str, kind: str, spec: Manifest) -> Manifest:
        metadata = {"name": self.name, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}

    def container(self, name: str, command: Sequence[str], user_arguments: Sequence[str]) -> Manifest:
        """Kubernetes expands $(NAME) in `command`. It leaves `user_arguments` as they are."""
        mounts = {"shm": "/dev/shm", "tmp": "/tmp"} | ({"volume": VOLUME_PATH} if self.volume else {})
        environment = {"HOME": "/tmp", "USER": "winnow", "PYTHONUNBUFFERED": "1", **self.env}
        devices = {**({"nvidia.com/gpu": self.gpus} if self.gpus else {}), **self.resources}
        return {
            "name": name,
            "image": self.image,
            "command": list(command),
            "args": [_unexpanded(argument) for argument in user_arguments],
            "workingDir": VOLUME_PATH if self.volume else "/tmp",
            "env": [{"name": key, "value": _unexpanded(value)} for key, value in environment.items()],
            **({"envFrom": [{"secretRef": {"name": self.secret}}]} if self.secret else {}),
            "resources": {
                "requests": {"cpu": self.cpus, "memory": self.memory},
                # No CPU limit: throttled decoding would starve the GPUs.
                "limits": {"memory": self.memory, **devices},
            },
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": volume, "mountPath": path} for volume, path in mounts.items()],
        }

    def template(self, **fields: Any) -> Manifest:
        volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, {"name": "tmp", "emptyDir": {}}]
        if self.volume:
            volumes.append({"name": "volume", "persistentVolumeClaim": {"claimName": self.volume}})
        spec = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            # Process 1 ignores a SIGTERM that it has no handler for, as while it waits for the other nodes.
            "shareProcessNamespace": True,
            "automountServiceAccountToken": False,
            **({"serviceAccountName": self.service_account} if self.service_account else {}),
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": USER_ID,
                "runAsGroup": USER_ID,
                "fsGroup": USER_ID,
                "fsGroupChangePolicy": "OnRootMismatch",  # or each start would visit a million images
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **fields,
            "volumes": volumes,
        }
        if self.gpus:
            spec["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
        annotations = {"annotations": dict(self.annotations)} if self.annotations else {}
        return {"metadata": {"labels": self.labels, **annotations}, "spec": spec}


def _unexpanded(text: str) -> str:
    return text.replace("$", "$$")
