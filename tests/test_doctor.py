"""`winnow doctor`."""

import os
import sys

import pytest
import torch

import winnow
from tests.tiny import run
from winnow.trainer.commands import doctor

OLD_DRIVER = """
import sys, torch
torch.cuda._device_count_nvml = lambda: 1
torch._C._cuda_getDeviceCount = lambda: 0
from winnow.trainer.cli import main
sys.exit(main(["doctor"]))
"""


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.setitem(doctor._TRIAL, "model.name", "test_resnet")
    return lambda: {check.name: check for check in winnow.doctor()}


def install_nvidia_smi(script, folder, monkeypatch):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_a_sound_machine_passes_and_keeps_no_files(checks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = checks()
    assert [check for check in found.values() if not check.passed] == []
    assert {"driver", "GPUs", "decoder", "precision", "compiler", "NCCL", "training"} < set(found)
    assert found["training"].found.startswith("2 short epochs")
    assert not list(tmp_path.iterdir())


def test_each_broken_part_gets_its_cause_and_its_remedy(checks, tmp_path, monkeypatch):
    def black(images, boxes, size):
        return torch.zeros(1, 1, size, size, 3, dtype=torch.uint8)

    black.name = "black"
    install_nvidia_smi("echo Driver/library version mismatch; exit 18", tmp_path, monkeypatch)
    monkeypatch.setattr(doctor, "make_decoder", lambda *_: black)
    monkeypatch.setattr(doctor, "train", lambda *_, **__: 1 / 0)
    failed = {name: check for name, check in checks().items() if not check.passed}
    assert set(failed) == {"driver", "decoder", "training"}
    assert "version mismatch" in failed["driver"].found
    assert "wrong pixels" in failed["decoder"].found and "data.decoder=pillow" in failed["decoder"].advice
    assert "ZeroDivisionError" in failed["training"].found


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch for CUDA")
def test_an_old_driver_is_named_and_training_goes_on_without_it(tmp_path, monkeypatch):
    """In a new process, because DeepSpeed chooses its device when it is imported."""
    install_nvidia_smi("echo 535.104.05", tmp_path, monkeypatch)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as under the `deepspeed` command
    result = run([sys.executable, "-c", OLD_DRIVER])
    assert result.stderr.endswith("These checks failed: GPUs.\n"), result.stdout + result.stderr
    assert result.returncode == 2
    assert all(text in result.stdout for text in ("535.104.05", "update the driver", "resnet10t on cpu"))
