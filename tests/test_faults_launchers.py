"""The real launchers start a run, and their death leaves no orphan."""

import os
import signal

import psutil
import pytest

from tests.loopback import loopback_store
from tests.processes import PATIENCE, assert_same_model, checkpoint_names, kill_tree, wait_for
from tests.servers import program, require_root
from tests.tiny import BIN, TINY, train_command, with_weights
from winnow.trainer.runtime.stopping import is_alive


@pytest.fixture
def launch(shapes, tmp_path):
    started = []
    _store, environment = loopback_store()
    environment["PATH"] = f"{BIN}:{os.environ['PATH']}"

    def start(name, ranks, settings=None):
        if name == "deepspeed":
            meeting = "--master_addr=127.0.0.1", f"--master_port={environment['MASTER_PORT']}"
            launcher = [BIN / name, f"--num_accelerators={ranks}", *meeting]
        else:
            # torchrun always listens on every address, so it gets a network of its own.
            require_root("net")
            alone = [
                program("unshare"),
                "--net",
                "sh",
                "-c",
                f'{program("ip")} link set lo up && exec "$@"',
                "sh",
            ]
            launcher = [*alone, BIN / name, f"--nproc-per-node={ranks}", "--master-port=29500"]
        settings = (
            with_weights(TINY["model.name"], tmp_path) | {"data.held_out_share": 0.0} | (settings or {})
        )
        command = [*launcher, *train_command(shapes, tmp_path / "run", "auto", settings)[1:]]
        with (tmp_path / "log").open("w") as log:
            started.append(psutil.Popen(command, stdout=log, stderr=log, env=os.environ | environment))
        return started

    yield start
    for process in started:
        kill_tree(process)


def test_deepspeed_trains_on_two_cpu_ranks(launch, unbroken, tmp_path):
    (launcher,) = launch("deepspeed", 2)
    assert launcher.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert "2 x cpu" in (tmp_path / "log").read_text()
    assert_same_model(tmp_path / "run", unbroken(2))


@pytest.mark.parametrize(
    ("name", "ranks"), [pytest.param("torchrun", 2, marks=pytest.mark.servers), ("deepspeed", 1)]
)
def test_a_killed_launcher_leaves_a_checkpoint_and_no_orphan(launch, tmp_path, name, ranks):
    started, run, log = launch(name, ranks, {"epochs": 10_000}), tmp_path / "run", tmp_path / "log"
    launcher = started[0]

    def is_training():
        assert launcher.poll() is None, log.read_text()
        return checkpoint_names(run)

    wait_for(is_training, "the first checkpoint")
    descendants = launcher.children(recursive=True)
    started += descendants
    assert len(descendants) >= 2
    launcher.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, descendants)), "the orphans to exit")

    assert log.read_text().count("Stopped on request") == ranks, log.read_text()
    assert not (run / "summary.json").exists()
