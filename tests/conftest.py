import os

# Nothing may listen or call beyond loopback. The hub's client reads its variable when it is imported.
os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="true", ORT_DISABLE_TELEMETRY="1")

import pytest
import torch

import winnow
from tests.processes import Jobs
from tests.tiny import TINY, write_shapes
from winnow.data_pipelines.packing.pack import pack

# Tests run beside the processes that they start. Threads that spin for each other would only slow both.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shapes_folder(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def shapes(shapes_folder, tmp_path_factory):
    """A packed data set of four easy classes: 100 training and 22 test images."""
    return pack(shapes_folder, tmp_path_factory.mktemp("packed") / "shapes").folder


@pytest.fixture(scope="session")
def colour_run(shapes, tmp_path_factory):
    """A finished run whose model tells the classes of `shapes` apart."""
    folder = tmp_path_factory.mktemp("colour_run")
    winnow.train(shapes, folder, method="ce", settings=TINY | {"epochs": 6, "noise.rate": 0.0})
    return folder


@pytest.fixture
def jobs(shapes, tmp_path):
    """Starts training on `shapes` in processes of its own."""
    with Jobs(shapes, tmp_path) as jobs:
        yield jobs


@pytest.fixture(scope="session")
def unbroken(shapes, tmp_path_factory):
    """The folder of such a run that nothing disturbed, by its number of ranks."""
    runs = {}

    def run_on(ranks):
        if ranks not in runs:
            with Jobs(shapes, tmp_path_factory.mktemp("unbroken")) as jobs:
                jobs.start(ranks=ranks).expect(0)
            runs[ranks] = jobs.out
        return runs[ranks]

    return run_on
