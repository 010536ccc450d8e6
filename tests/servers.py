"""Outside programs for the tests marked `servers`. `.ci/install-servers` installs them."""

import importlib
import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest

from tests.processes import wait_for
from tests.tiny import ROOT

_SEARCH_PATH = os.pathsep.join([str(ROOT / ".servers" / "bin"), os.environ["PATH"], "/usr/sbin", "/sbin"])


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def library(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return unavailable(f"{name} is missing: run make setup")


def program(name):
    return shutil.which(name, path=_SEARCH_PATH) or unavailable(f"{name} is missing: run .ci/install-servers")


def require_root(kind):
    """`kind` is `mount` or `net`. Root in a container often may not use either."""
    if subprocess.run([program("unshare"), f"--{kind}", "true"], capture_output=True).returncode:
        unavailable(f"needs root, with the right to make {kind} namespaces")


def run_checked(name, *arguments, **options):
    result = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def fetch(url):
    """The page, or None if the server does not give it (yet)."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
            return response.read().decode()
    except OSError:
        return None


def certificate(folder):
    """A self-signed one for the loopback address, and its key."""
    files = folder / "certificate.pem", folder / "key.pem"
    run_checked(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 2, "-subj", "/CN=127.0.0.1"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]),
    )
    return files


@contextmanager
def serving(name, *arguments, folder, is_ready):
    log = folder / f"{name}.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [program(name), *map(str, arguments)], stdout=output, stderr=output, cwd=folder
        )

    def has_started():
        assert server.poll() is None, log.read_text()[-3000:]
        return is_ready()

    try:
        wait_for(has_started, name)
        yield server
    finally:
        server.kill()
        server.wait()
