"""What a rank takes from its machine: cores, ports and GPUs."""

import ipaddress
import os

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.tiny import ONE_RANK
from winnow.data_pipelines.cores import usable_cores
from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.runtime.gpus import warn_once_of_unusable_gpus
from winnow.trainer.runtime.ranks import Ranks


def test_cores_stay_within_the_quota_of_a_container(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert usable_cores() == 1


def test_a_gpu_on_a_large_host_gets_few_decoding_threads(monkeypatch):
    monkeypatch.setattr("winnow.trainer.runtime.ranks.usable_cores", lambda: 224)
    assert Ranks(0, 1, 0, 1, torch.device("cuda", 0)).decoding_threads == 8
    assert ONE_RANK.decoding_threads == 224


def test_a_lone_rank_listens_only_on_loopback(monkeypatch):
    def listeners():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    # Were this name used, gloo would fail, and open nothing on an outward address.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "outward0")
    before = listeners()
    with ONE_RANK.joined(10):
        torch.distributed.new_subgroups(group_size=1)  # as gradient clipping does
        assert all(ipaddress.ip_address(each.ip).is_loopback for each in listeners() - before)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "outward0"


@pytest.mark.parametrize(
    ("message", "collectives_before", "exit_code"),
    [
        ("ncclSystemError: System call (e.g. socket, malloc) or external library call failed", 0, 76),
        ("ncclRemoteError: A call failed possibly due to a network error", 0, 76),
        ("ncclSystemError: System call (e.g. socket, malloc) or external library call failed", 2, 76),
        ("ncclUnhandledCudaError: Call to CUDA function failed", 2, 76),
        ("ncclRemoteError: A call failed possibly due to a network error", 2, 75),
    ],
)
def test_only_a_peer_that_was_reached_can_be_lost(message, collectives_before, exit_code, monkeypatch):
    sound = list(range(collectives_before))

    def all_reduce(tensor):
        if not sound:
            raise dist.DistBackendError(message)
        sound.pop()
        tensor *= 2

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    ranks = Ranks(0, 2, 0, 1, ONE_RANK.device)
    with pytest.raises(WinnowError, match=message[:15]) as raised, ranks.joined(10):
        for _ in range(3):
            ranks.sum(torch.ones(1))
    assert raised.value.exit_code == exit_code


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch for CUDA")
def test_a_gpu_whose_driver_is_too_old_is_named_once_and_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML lists it
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as under the `deepspeed` command
    warn_once_of_unusable_gpus.cache_clear()
    assert not Ranks.current().on_gpu
    with Ranks.current().joined(10):
        assert not torch.cuda.is_available()
    assert caplog.text.count("update the driver") == 1
