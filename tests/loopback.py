"""Starts ranks as torchrun does, but listens only on loopback: loopback.py RANKS PYTHON_ARGUMENTS..."""

import os
import socket
import subprocess
import sys

import torch


def loopback_store():
    """A meeting place for ranks, and the variables that lead to it. Their own would listen everywhere."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }


def launch(count, arguments):
    _store, meeting = loopback_store()
    del meeting["CUDA_VISIBLE_DEVICES"]  # the GPU tests start their ranks here too
    shared = (
        os.environ | meeting | {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "NCCL_SOCKET_IFNAME": "lo"}
    )
    ranks = [
        subprocess.Popen([sys.executable, *arguments], env=shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(int(count)))
    ]
    try:
        return int(any(os.wait()[1] for _ in ranks))  # the first failure ends the job
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1], sys.argv[2:]))
