"""Mistakes and oddities that a first run meets."""

import json
import shutil
import tarfile
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tests.tiny import ONE_RANK, TINY
from winnow import WinnowError, pack, predict, train
from winnow.data_pipelines.loading.decoders.pillow import PillowDecoder
from winnow.data_pipelines.tables import escape_cell, unescape_cell

QUICK = TINY | {"epochs": 1, "warmup_epochs": 0}


def test_the_remedy_for_a_failed_start_works_in_the_same_folder(shapes, tmp_path):
    (tmp_path / "weights.safetensors").write_text("not weights")
    broken = {"model.pretrained": True, "model.weights": str(tmp_path / "weights.safetensors")}
    with pytest.raises(WinnowError, match=r"model\.pretrained=false"):
        train(shapes, tmp_path / "run", settings=QUICK | broken)
    assert train(shapes, tmp_path / "run", settings=QUICK).samples == 100


def test_a_dataset_json_of_ones_own_and_huge_photographs_are_no_obstacle(
    shapes_folder, tmp_path, monkeypatch
):
    source, run = shutil.copytree(shapes_folder, tmp_path / "photos"), tmp_path / "run"
    (source / "dataset.json").write_text('{"name": "mine"}')
    assert train(source, run, settings=QUICK).samples == 100

    sides = []

    class Watched(PillowDecoder):
        def __call__(self, images, boxes, *size):
            sides.append(boxes[..., 2].max())
            return super().__call__(images, boxes, *size)

    monkeypatch.setattr(
        "winnow.trainer.commands.predict.classifier.make_decoder", lambda _, *rest: Watched(*rest)
    )
    Image.new("RGB", (4000, 3000), "red").save(source / "huge.jpg")
    assert len(predict(run, source)) == 123
    assert max(sides) <= 256

    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"epochz": 1}))
    with pytest.raises(WinnowError, match=r"config\.json is missing or damaged"):
        train(source, run, settings=QUICK)


def test_the_shards_labels_follow_the_index_when_a_class_has_no_readable_image(tmp_path):
    for number in range(12):
        Image.new("RGB", (8, 8), (20 * number, 0, 0)).save(tmp_path / f"{number}.jpg")
    (tmp_path / "3.jpg").write_text("<html>")
    (tmp_path / "labels.csv").write_text("path,label\n" + "".join(f"{n}.jpg,{n}\n" for n in range(12)))
    dataset = pack(tmp_path / "labels.csv", tmp_path / "packed", allow_losses=True)
    with tarfile.open(dataset.shard_path(0).path) as shard:
        stored = [int(shard.extractfile(member).read()) for member in shard if member.name.endswith(".cls")]
    assert stored == dataset.samples().label.tolist() and sorted(stored) == list(range(11))


@pytest.mark.parametrize(
    ("text", "cell"), [("-1", "-1"), ("-0.5", "-0.5"), ("-1+1", "'-1+1"), ("'-1", "''-1")]
)
def test_a_negative_number_is_no_formula(text, cell):
    assert escape_cell(text) == cell and unescape_cell(cell) == text


def test_too_many_ranks_and_too_little_gpu_memory_get_a_remedy(monkeypatch):
    with pytest.raises(WinnowError, match=r"runtime\.device_batch_size"), ONE_RANK.joined(10):
        raise torch.OutOfMemoryError
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    crowded = replace(ONE_RANK, local_size=4, device=torch.device("cuda", 0))
    with pytest.raises(WinnowError, match="4 ranks were started on 2 GPUs"), crowded.joined(10):
        pass
