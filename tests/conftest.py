import os

import pytest
import torch

from data_pipelines.pack import pack
from tests.tiny import write_shapes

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
