"""A real S3 server on loopback, behind a relay that can be slow or away."""

import json
import os
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tests.processes import free_ports
from tests.servers import certificate, fetch, serving
from winnow.data_pipelines.storage import locate

BUCKET = "winnow"


class Relay:
    def __init__(self, target):
        self.delay = 0.0  # added to each request
        self.is_away = False
        self.requests = self.dropped = 0
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                for ends in ((client, server), (server, client)):
                    threading.Thread(
                        target=self._pass_on, args=(*ends, ends[0] is client), daemon=True
                    ).start()

    def _pass_on(self, source, sink, from_client):
        with source, suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while content := source.recv(1024 * 1024):
                if self.is_away:
                    self.dropped += 1
                    break
                if from_client and content.startswith(
                    (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")
                ):
                    self.requests += 1
                    time.sleep(self.delay)
                sink.sendall(content)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@dataclass
class S3Server:
    relay: Relay
    https_url: str
    certificate: Path


@contextmanager
def s3_server(folder):
    """While this lasts, s3:// URLs lead to it and nowhere else. Anyone may read its one bucket."""
    ports = free_ports(9)
    s3_port, https_port = ports[0], ports[-1]
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    keys = {"accessKey": "dummy", "secretKey": "dummy-secret"}
    identities = [
        {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": [f"Read:{BUCKET}"]},
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    public, private = certificate(folder)
    arguments = [
        *(
            "server",
            "-s3",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ),
        *(f"{name}={port}" for name, port in zip([*names, "-s3.port.https"], ports, strict=True)),
        *(
            "-s3.port.iceberg=0",
            "-s3.config=identities.json",
            f"-s3.cert.file={public}",
            f"-s3.key.file={private}",
        ),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *("-volume.max=50", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=1024"),
        *("-master.raftHashicorp", "-master.electionTimeout=1s"),
    ]
    relay = Relay(s3_port)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))
    }
    client_settings = {
        "AWS_ENDPOINT_URL": relay.url,
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    status = f"http://127.0.0.1:{s3_port}/status"
    with (
        serving("weed", *arguments, folder=folder, is_ready=lambda: fetch(status) is not None),
        mock.patch.dict(os.environ, environment | client_settings, clear=True),
    ):
        files = locate(f"s3://{BUCKET}").fs
        try:
            files.mkdir(BUCKET)
            yield S3Server(relay, f"https://127.0.0.1:{https_port}", public)
        finally:
            files.clear_instance_cache()
            relay.close()
