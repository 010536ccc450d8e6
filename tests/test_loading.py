import io
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tests.servers import library
from tests.tiny import CPU, crops_by_pillow, smooth_photographs
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.loading.augment import STRONG_DRAWS, strong_augment
from winnow.data_pipelines.loading.decoders import make_decoder
from winnow.data_pipelines.loading.decoders import torchcodec as torchcodec_decoder
from winnow.data_pipelines.loading.loader import Loader
from winnow.data_pipelines.loading.order import shuffled_plan
from winnow.data_pipelines.loading.reader import ShardReader
from winnow.data_pipelines.loading.views import CENTRAL, Framing
from winnow.data_pipelines.randomness import keyed_rng


@pytest.mark.parametrize("name", ["dali", "torchcodec", "pillow"])
@pytest.mark.parametrize("size", [48, 160])
def test_decoders_show_what_pillow_shows(name, size):
    library({"dali": "nvidia.dali", "torchcodec": "torchcodec", "pillow": "PIL"}[name])
    images, boxes = smooth_photographs()
    decoded = make_decoder(name, CPU, 2)(images, boxes, size)
    assert (decoded.float() - crops_by_pillow(images, boxes, size)).abs().mean(dim=(2, 3, 4)).max() < 1


def test_pillows_threads_take_one_core_each_and_leave_other_threads_alone(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    decoder = make_decoder("pillow", CPU, 2)
    decoder(*smooth_photographs(), 8)
    assert decoder._pool.submit(torch.get_num_threads).result() == 1
    decoder._pool.shutdown()  # or its second thread may still be starting
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_a_gpu_decodes_with_torchcodec_unless_it_was_built_for_another_torch(monkeypatch, caplog):
    library("torchcodec")
    monkeypatch.setattr("winnow.data_pipelines.loading.decoders.find_spec", lambda _: None)  # no DALI
    gpu = torch.device("cuda", 0)
    assert [make_decoder(None, device, 1).name for device in (gpu, CPU)] == ["torchcodec", "pillow"]
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    assert make_decoder(None, gpu, 1).name == "pillow"
    assert "Decoding on the CPU" in caplog.text
    with pytest.raises(WinnowError, match="the package index that torch came from"):
        make_decoder("torchcodec", gpu, 1)


def test_a_batched_crop_that_is_split_shows_what_pillow_shows(monkeypatch):
    monkeypatch.setattr(torchcodec_decoder, "_CANVAS_PIXELS", 1)
    images, boxes = smooth_photographs()
    cropped = make_decoder("torchcodec", CPU, 1)(images, boxes, 48)
    assert (cropped.float() - crops_by_pillow(images, boxes, 48)).abs().mean(dim=(2, 3, 4)).max() < 1


def test_boxes_stay_inside_any_image_and_evaluation_takes_the_centre():
    rng = np.random.default_rng(0)
    width, height = rng.integers(1, 50, (2, 5000))
    top, left, side, flipped = Framing(8, 0.9, 0.5, True).boxes(width, height, rng.random((1, 5000, 4)))[0].T
    assert (side >= 1).all() and (top >= 0).all() and (left >= 0).all()
    assert (top + side <= height).all() and (left + side <= width).all()
    assert flipped.mean() == pytest.approx(0.5, abs=0.03)
    assert Framing(8, 0.875).boxes(np.array([400]), np.array([256]), CENTRAL).tolist() == [[[16, 88, 224, 0]]]


def test_strong_augmentation_follows_its_draws_alone():
    images, draws = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8), torch.rand(4, STRONG_DRAWS)
    augmented = strong_augment(images, draws)
    assert torch.allclose(augmented[2:], strong_augment(images[2:], draws[2:]), atol=1e-2)
    assert augmented.min() >= 0 and augmented.max() <= 255
    assert (augmented - images).abs().mean() > 10


def test_the_reader_gives_each_samples_own_bytes_in_any_order(shapes, shapes_folder):
    dataset = Dataset(shapes)
    samples = dataset.samples()[np.random.default_rng(0).integers(122, size=200)]
    for key, image in zip(
        dataset.keys.take(samples.id).to_pylist(), ShardReader(dataset).read(samples), strict=True
    ):
        assert np.array_equal(Image.open(io.BytesIO(image)), Image.open(shapes_folder / key))


def test_a_loader_started_late_gives_the_same_batches(shapes):
    dataset = Dataset(shapes)
    loader = Loader(dataset, make_decoder(None, CPU, 1), CPU)
    plan = shuffled_plan(100, 2, 1, keyed_rng(0))
    whole, late = (
        list(loader.batches(dataset.samples("train"), plan, Framing(16, 1), start=s)) for s in (0, 30)
    )
    assert (len(whole), len(late)) == (50, 20)
    assert all(torch.equal(a.views, b.views) for a, b in zip(whole[30:], late, strict=True))


@pytest.mark.parametrize("change", [lambda content: content[:-512], lambda content: content[::-1], None])
def test_a_shard_that_no_longer_matches_is_refused_by_name(shapes, tmp_path, change):
    dataset = Dataset(shutil.copytree(str(shapes), tmp_path / "copy"))
    shard = dataset.shard_path(0)
    shard.write_bytes(change(shard.read_bytes())) if change else shard.unlink()
    with pytest.raises(WinnowError, match=shard.name):
        ShardReader(dataset).check_shards(dataset.samples())


@pytest.mark.parametrize("name", ["dali", "torchcodec", "pillow", "batched"])
@pytest.mark.parametrize("size", [24, 168])
def test_bicubic_crops_show_what_pillow_shows(name, size):
    encoded = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(60, 200, (32, 32, 3), dtype=np.uint8)).save(
        encoded, "PNG"
    )
    images, boxes = [encoded.getbuffer()], np.array([[[0, 0, 32, 0]]], dtype=np.int32)
    if name == "batched":
        pixels = torch.tensor(np.asarray(Image.open(encoded))).permute(2, 0, 1)
        crops = torchcodec_decoder.crop_together([pixels], torch.from_numpy(boxes), size, True)
    else:
        crops = make_decoder(name, CPU, 1)(images, boxes, size, True)
    bilinear, bicubic = (
        (crops.float() - crops_by_pillow(images, boxes, size, kind)).abs().mean() for kind in (False, True)
    )
    assert bicubic < 1 and bilinear > 3
