"""The S3 and GCS clients against a stand-in on loopback that refuses, or says nothing."""

import http.server
import json
import os
import threading
import time

import fsspec.config
import pytest

from tests.servers import library
from winnow.data_pipelines import storage
from winnow.data_pipelines.errors import StorageError, WinnowError
from winnow.data_pipelines.storage import locate, read_file, write_file, write_if_unchanged


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_expect_100(self):
        return self.server.answer(self) is None or super().handle_expect_100()

    def respond(self):
        self.server.requests.append(f"{self.command} {self.path}")
        if (answer := self.server.answer(self)) is None:
            self.close_connection = True
            self.server.done.wait()
            return
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body = answer
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_POST = respond


@pytest.fixture
def bucket(monkeypatch):
    """Set its `answer` to a function from a request to a status and a body, or to None for silence."""
    clients = library("s3fs").S3FileSystem, library("gcsfs").GCSFileSystem
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.done, server.answer = [], threading.Event(), lambda request: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = {
            **dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), url),
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "GCSFS_NO_TELEMETRY"), "true"),
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": url})
        monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
        for client in clients:
            client.clear_instance_cache()
        yield server
        server.done.set()
        server.shutdown()
        for client in clients:
            client.clear_instance_cache()


def gcs_error(status):
    return status, json.dumps({"error": {"code": status, "message": "No."}})


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_an_upload_that_nobody_reads_comes_to_an_end(bucket, monkeypatch, scheme):
    file = locate(f"{scheme}://bucket/checkpoint")
    monkeypatch.setattr(storage, "_SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(storage, "_SLOWEST_UPLOAD", 10**8)
    started = time.monotonic()
    with pytest.raises(StorageError, match=r"did not answer .*Timeout"):
        write_file(file, bytes(20_000_000))  # more than the sockets' buffers hold
    assert 2 * 0.3 < time.monotonic() - started < 15


def test_gcsfs_does_not_repeat_a_silent_request_by_itself(bucket, monkeypatch):
    monkeypatch.setattr(storage, "_SILENCE_SECONDS", 0.1)
    file = locate("gs://bucket/shard")
    with pytest.raises(StorageError, match="did not answer"):
        storage.with_retries(file, lambda: file.fs.cat_file(file.path, start=0, end=10))
    assert len(bucket.requests) <= 2


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("ask", [read_file, storage.exists, lambda file: write_file(file, b"")])
def test_a_refusal_by_gcs_is_not_taken_for_an_outage(bucket, status, ask):
    bucket.answer = lambda request: gcs_error(status)
    with pytest.raises(WinnowError, match=r"(?s)was refused .* credentials") as refusal:
        ask(locate("gs://bucket/file"))
    assert refusal.value.exit_code == 2


@pytest.mark.parametrize(("version", "condition"), [(None, 0), ("7", 7)])
def test_gcs_is_told_which_version_a_write_replaces(bucket, version, condition):
    newer = json.dumps({"name": "file", "bucket": "bucket", "size": "1", "generation": "8", "items": []})
    bucket.answer = lambda request: gcs_error(412) if request.command == "POST" else (200, newer)
    write_if_unchanged(locate("gs://bucket/file"), b"late", version)
    (upload,) = [request for request in bucket.requests if request.startswith("POST")]
    assert f"ifGenerationMatch={condition}" in upload


def test_a_server_that_knows_no_conditions_still_takes_the_write(bucket):
    unknown = 501, "<Error><Code>NotImplemented</Code><Message>No.</Message></Error>"
    bucket.answer = lambda request: unknown if "If-None-Match" in request.headers else (200, "")
    write_if_unchanged(locate("s3://bucket/file"), b"claim", None)
    assert bucket.requests == ["PUT /bucket/file"] * 2
