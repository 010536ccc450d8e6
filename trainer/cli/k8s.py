"""Print Kubernetes manifests that train, or pack, on a cluster.

examples:
  winnow k8s --config clothing1m_snscl.json --image REGISTRY/winnow --gpus 8 | kubectl apply -f -
  winnow k8s --pack data/clothing1m --out s3://bucket/clothing1m --image REGISTRY/winnow --secret s3-keys
"""

import argparse

from winnow.trainer.cli.pack import add_pack_options, given_options
from winnow.trainer.cli.settings import key_and_value
from winnow.trainer.cli.train import add_recipe_arguments

_OPTIONS = (
    *("image", "data", "out", "config", "method", "labels", "nodes", "gpus", "jobset", "pack", "name"),
    *("group_column", "start_from"),
    *("unlabelled", "cpus", "memory", "volume", "secret", "service_account", "retries"),
)
# Keyword: its flag, and an example.
_PAIRS = {
    "resources": ("--resource", "a device for each pod, such as rdma/rdma_shared_device_a=1"),
    "annotations": ("--annotation", "of each pod, such as k8s.v1.cni.cncf.io/networks=rdma"),
    "env": ("--env", "an environment variable, such as NCCL_DEBUG=INFO"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--image", required=True, help="a container image built from Winnow's Dockerfile")
    parser.add_argument("--nodes", type=int, default=1, metavar="N", help="pods (default: %(default)s)")
    parser.add_argument(
        "--gpus",
        type=int,
        default=1,
        metavar="N",
        help="for each node; 0 trains on CPUs (default: %(default)s)",
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--jobset", action="store_true", help="a JobSet, in place of a Job and a Service")
    kind.add_argument(
        "--pack", metavar="SOURCE", help="a Job that packs SOURCE into --out, and does not train"
    )
    add_pack_options(parser)
    parser.add_argument("--name", help="of the Job (default: the last part of --out, and a digest of it all)")
    parser.add_argument("--cpus", metavar="N", help="cores for each node (default: 6 a GPU; 8 to pack)")
    parser.add_argument("--memory", metavar="SIZE", help="for each node (default: 24Gi a GPU; 8Gi to pack)")
    parser.add_argument(
        "--volume",
        metavar="CLAIM",
        help="the PersistentVolumeClaim that relative paths are on (default: winnow)",
    )
    parser.add_argument("--secret", metavar="NAME", help="a Secret whose keys become environment variables")
    parser.add_argument("--service-account", metavar="NAME", help="for access to a bucket without keys")
    parser.add_argument(
        "--retries",
        type=int,
        default=3,
        metavar="N",
        help="after crashes; evictions are free (default: %(default)s)",
    )
    for keyword, (flag, example) in _PAIRS.items():
        parser.add_argument(
            flag,
            dest=keyword,
            metavar="KEY=VALUE",
            type=key_and_value,
            action="append",
            default=[],
            help=f"{example}; may be repeated",
        )


def render(arguments: argparse.Namespace) -> str:
    from winnow.trainer.cluster.submission import k8s

    options = {name: getattr(arguments, name) for name in _OPTIONS}
    options |= {name: dict(getattr(arguments, name)) for name in _PAIRS}
    for_packing = {name: value for name, value in given_options(arguments).items() if name not in options}
    return k8s(**options, settings=dict(arguments.settings), pack_options=for_packing)


def run(arguments: argparse.Namespace) -> None:
    print(render(arguments), end="")
