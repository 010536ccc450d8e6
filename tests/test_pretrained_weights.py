"""When published weights are needed, and what a failed download means."""

import http.server
import threading
from pathlib import Path
from signal import SIGTERM

import pytest

from tests.processes import STEP, Before, Raise, assert_same_model
from tests.tiny import TINY, with_weights
from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.config import ModelSettings
from winnow.trainer.models.network import build_network


def test_a_resumed_run_needs_none(jobs, unbroken, tmp_path):
    jobs.start(Before(STEP, 10, Raise(SIGTERM))).expect(143)
    Path(with_weights(TINY["model.name"], tmp_path)["model.weights"]).unlink()
    assert "Resuming after" in jobs.start().expect(0)
    assert_same_model(jobs.out, unbroken(1))


def test_a_runs_model_is_checked_when_it_is_given_as_weights(colour_run, tmp_path):
    file, content = tmp_path / "model.safetensors", (colour_run / "model.safetensors").read_bytes()
    settings = ModelSettings(name=TINY["model.name"], weights=str(file))
    file.write_bytes(content)
    assert build_network(settings, 4, 32).classifier.out_features == 4
    file.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    with pytest.raises(WinnowError, match=r"model\.weights: .*model\.safetensors is damaged"):
        build_network(settings, 4, 32)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(self.server.status)
        self.end_headers()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's own attempts
        yield server
        server.shutdown()


def exit_code(name):
    with pytest.raises(WinnowError, match="Could not load the weights") as failure:
        build_network(ModelSettings(name=name), 2, 32)
    return failure.value.exit_code


@pytest.mark.parametrize(("status", "code"), [(503, 74), (429, 74), (401, 2), (403, 2), (404, 2)])
def test_a_job_tries_again_after_an_outage_of_the_hub_but_not_after_a_refusal(hub, status, code):
    hub.status = status
    assert exit_code("test_resnet") == code


def test_nor_if_there_is_nothing_to_download(hub):
    assert exit_code("seven_layer_cnn") == 2


def test_nor_if_downloads_are_switched_off(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert exit_code("test_resnet") == 2
