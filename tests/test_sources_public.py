import os
import pickle
import shutil
from functools import partial

import pytest

from tests import miniatures
from tests.miniatures import TEST, TRAIN, rejected, shown_class, stored
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import TRUTH_OTHER, TRUTH_UNKNOWN
from winnow.data_pipelines.packing.pack import pack

USUAL = {"train": TRAIN, "test": TEST}
CLOTHING = {**USUAL, "val": 6, "trusted": 12}


@pytest.mark.parametrize(
    ("build", "counts", "second_class"),
    [
        (miniatures.clothing1m, CLOTHING, "Shirt"),
        (partial(miniatures.clothing1m, images="."), CLOTHING, "Shirt"),
        (miniatures.food101n, USUAL, "baklava"),
        (lambda folder: miniatures.food101n(folder) / "Food-101N_release", USUAL, "baklava"),
        (miniatures.webfg, USUAL, "Blue Jay"),
        (miniatures.cub, USUAL, "002.Auklet"),
        (lambda folder: miniatures.cub(folder) / "CUB_200_2011", USUAL, "002.Auklet"),
        (miniatures.dogs, USUAL, "n02110958-pug"),
        (miniatures.cars, USUAL, "Ram C/V Cargo Van Minivan 2012"),
        (partial(miniatures.cars, devkit=True), USUAL, "Ram C/V Cargo Van Minivan 2012"),
        (miniatures.aircraft, USUAL, "Cessna 172"),
        (miniatures.cifar10, {"train": 30, "test": 10}, "automobile"),
        (miniatures.cifar100, {"train": 100, "test": 10}, "thing_1"),
    ],
)
def test_public_layouts_keep_their_splits_and_class_order(tmp_path, build, counts, second_class):
    source = build(tmp_path / "source")
    dataset = pack(source, tmp_path / "out")
    classes = dataset.manifest.classes
    assert dataset.manifest.samples == counts
    assert classes[1] == second_class
    assert not rejected(dataset)
    images = stored(dataset)
    assert len(images) == sum(counts.values())
    assert all(shown_class(content) == classes.index(label) % 3 for label, content in images.values())
    if root := dataset.manifest.root:
        assert root == str(source)
        assert all((source / key).is_file() for key in images)
    assert pack(source, tmp_path / "out").manifest == dataset.manifest


def test_verified_food_labels_become_the_truth(tmp_path):
    train = pack(miniatures.food101n(tmp_path / "source"), tmp_path / "out").samples("train")
    assert (train.truth == train.label).sum() == 8
    assert (train.truth == TRUTH_OTHER).sum() == 3
    assert (train.truth == TRUTH_UNKNOWN).sum() == TRAIN - 11


def test_food101_may_lie_elsewhere(tmp_path):
    source = miniatures.food101n(tmp_path / "source")
    elsewhere = shutil.move(source / "food-101", tmp_path / "elsewhere")
    miniatures.write_lines(elsewhere / "meta/train.txt", ["baklava/not_a_test_image"])
    dataset = pack(source, tmp_path / "out", test=elsewhere)
    assert dataset.manifest.samples == USUAL


@pytest.mark.parametrize("name", ["images", "noisy_train_key_list.txt", "category_names_eng.txt"])
def test_a_missing_part_is_named(tmp_path, name):
    source = miniatures.clothing1m(tmp_path / "source")
    (source / name).rename(tmp_path / "gone")
    with pytest.raises(WinnowError, match=f"{source / name} is missing"):
        pack(source, tmp_path / "out")


def test_a_cut_label_file_is_named(tmp_path):
    source = miniatures.clothing1m(tmp_path / "source")
    miniatures.write_lines(source / "noisy_label_kv.txt", ["images/0/00/0,77.jpg 0"])
    with pytest.raises(WinnowError, match=r"noisy_label_kv\.txt is not as published"):
        pack(source, tmp_path / "out")


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = miniatures.cifar10(tmp_path / "source")
    (source / "cifar-10-batches-py/data_batch_2").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(WinnowError, match=r"data_batch_2.*asks to run"):
        pack(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()
