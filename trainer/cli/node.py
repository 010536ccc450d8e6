"""What a training pod runs: torchrun, but with an exit code that says why its ranks ended."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence

from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from winnow.data_pipelines.errors import StorageError
from winnow.trainer.cluster.pods import GRACE_SECONDS
from winnow.trainer.runtime.gpus import usable_gpus, why_gpus_are_unusable
from winnow.trainer.runtime.stopping import CannotCommunicate, PeerLost, Stopped

# A replacement for a spot node can take hours, and waiting for it must not count as a failure.
_RENDEZVOUS_SECONDS = 7 * 24 * 3600
# It uses a retry, because the next pod may land on a sound node.
GPUS_MISSING = 69


def exit_code(rank_codes: Iterable[int]) -> int:
    """The cause among the ranks' codes, not its consequences. A negative code is a signal."""
    codes = [128 - code if code < 0 else code for code in rank_codes]
    return min(codes, key=lambda code: (code in (PeerLost.exit_code, Stopped.exit_code), code))


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for option in ("--nodes", "--gpus", "--node"):
        parser.add_argument(option, type=int, required=True)
    parser.add_argument("--leader", metavar="HOST:PORT", required=True)
    options, train_arguments = parser.parse_known_args(arguments)

    if options.gpus and (usable := usable_gpus()) < options.gpus:
        reason = why_gpus_are_unusable() or "Check the node's driver and NVIDIA's device plugin."
        print(
            f"winnow: The pod asked for {options.gpus} GPUs and can use {usable}. {reason}", file=sys.stderr
        )
        return GPUS_MISSING

    # torchrun would kill ranks 30 s after a SIGTERM, perhaps inside their checkpoint.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(GRACE_SECONDS))
    launch = torchrun.parse_args(
        [
            f"--nnodes={options.nodes}",
            f"--nproc-per-node={max(1, options.gpus)}",
            f"--node-rank={options.node}",
            f"--rdzv-endpoint={options.leader}",
            f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}",
            *("--module", "winnow"),
        ]
    )
    # torchrun reads each argument as a template.
    launch.training_script_args = ["train", *(argument.replace("$", "$$") for argument in train_arguments)]
    try:
        torchrun.run(launch)
    except ChildFailedError as error:
        return exit_code(failure.exitcode for failure in error.failures.values())
    except SignalException:
        return Stopped.exit_code
    except DistError as error:
        if options.node == 0:
            print(f"winnow: The leader cannot open its meeting place. ({error})", file=sys.stderr)
            return CannotCommunicate.exit_code
        print(f"winnow: Node {options.node} lost the leader. ({error})", file=sys.stderr)
        return PeerLost.exit_code
    return 0 if options.node == 0 or has_finished(train_arguments) else PeerLost.exit_code


def has_finished(train_arguments: list[str]) -> bool:
    """A pod that succeeded never starts again, yet a leader that dies in its last writes needs its peers."""
    from winnow.data_pipelines.storage import exists
    from winnow.trainer.cli import build_parser
    from winnow.trainer.cli.train import given_settings
    from winnow.trainer.recipes.loading import load_recipe
    from winnow.trainer.runs.folder import RunFolder

    parsed = build_parser().parse_args(["train", *train_arguments])
    try:
        return exists(RunFolder(str(load_recipe(parsed.config, given_settings(parsed)).out)).summary)
    except StorageError:
        return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
