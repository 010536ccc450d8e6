"""Environment variables for the libraries that take a setting in no other way."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_LOOPBACK_INDEX = 1


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set variables for the length of a `with` block. The caller's are put back afterwards."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def listening_on_loopback() -> AbstractContextManager[None]:
    """gloo and NCCL listen on the host's outward address, even in a process that has no peers."""
    name = socket.if_indextoname(_LOOPBACK_INDEX)
    return environment(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
