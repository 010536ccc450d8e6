import csv
import io
import shutil
import tarfile

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.tiny import COLOURS, TINY
from winnow import WinnowError, pack, predict, train
from winnow.trainer.cli import main
from winnow.trainer.models.weights import load_delivered_model
from winnow.trainer.runs.folder import RunFolder, write_json

FILES = ["blue/0.jpg", "green/1.jpg", "red/2.jpg"]
LABELS = ["blue", "green", "red"]


@pytest.fixture
def photos(shapes_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shapes_folder / "test", tmp_path / "photos"))
    return tmp_path / "photos"


def labels(predictions):
    return {key: label for key, label, _ in predictions}


def test_paths_and_images_in_memory(colour_run, photos):
    assert labels(predict(colour_run, "red/2.jpg")) == {"2.jpg": "red"}
    assert labels(predict(colour_run, [*FILES, "gone.jpg"])) == dict(zip(FILES, LABELS, strict=True))
    in_folders = labels(predict(colour_run, ["red/", photos / "blue"]))
    assert (len(in_folders), in_folders["red/2.jpg"], in_folders[f"{photos}/blue/0.jpg"]) == (
        11,
        "red",
        "blue",
    )
    red, blue = Image.open("red/2.jpg"), np.asarray(Image.open("blue/0.jpg"))
    assert labels(predict(colour_run, red)) == {"0": "red"}
    assert labels(predict(colour_run, blue)) == labels(predict(colour_run, blue[None])) == {"0": "blue"}
    assert labels(predict(colour_run, [red, blue])) == {"0": "red", "1": "blue"}
    for listed in (pd.DataFrame({"path": FILES}), pd.Series(FILES), np.array(FILES)):
        assert list(labels(predict(colour_run, listed)).values()) == LABELS
    assert predict(colour_run, datasets.Dataset.from_dict({"image": [red]}))[0][1] == "red"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "./blue/0.jpg\ngreen/1.jpg\nred/a b, c.jpg\n"),
        ("paths.csv", 'path\nblue/0.jpg\ngreen/1.jpg\n"red/a b, c.jpg"\n'),
        ("ids.csv", "id,width,height\n0,5,5\n1,5,5\n2,5,5\n"),
        ("blanks.csv", "file,label\nblue/0.jpg,\ngreen/1.jpg,tree\nred/2.jpg,\n"),
    ],
)
def test_tables_need_no_labels(colour_run, photos, name, text, caplog):
    shutil.copy("red/2.jpg", "red/a b, c.jpg")
    (photos / name).write_text(text)
    assert list(labels(predict(colour_run, name)).values()) == LABELS
    assert not caplog.records


def test_ids_that_recur_in_train_mean_the_test_images(colour_run, photos, tmp_path):
    for split, file in (("train", "blue/0.jpg"), ("test", "red/2.jpg")):
        (tmp_path / "kaggle" / split).mkdir(parents=True)
        shutil.copy(file, tmp_path / "kaggle" / split / "7.jpg")
    (tmp_path / "kaggle/sample_submission.csv").write_text("id,label\n7,blue\n")
    assert labels(predict(colour_run, tmp_path / "kaggle/sample_submission.csv")) == {"test/7.jpg": "red"}


def test_shards_and_packed_data_agree_with_their_files(colour_run, photos, shapes, shapes_folder, tmp_path):
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards/0.tar", "w") as tar:
        for file in FILES:
            tar.add(file)
    assert predict(colour_run, tmp_path / "shards") == predict(colour_run, FILES)
    assert labels(predict(colour_run, shapes)) == labels(predict(colour_run, shapes_folder))
    twice = pack(photos, tmp_path / "twice", test=photos)
    assert {"train/red/2.jpg", "test/red/2.jpg"} < labels(predict(colour_run, twice.folder)).keys()
    with pytest.raises(WinnowError, match="packed at 16 px"):
        predict(colour_run, pack(photos, tmp_path / "small", short_side=16).folder)


def test_it_prints_nothing_but_the_top_k(colour_run, photos, capsys):
    shutil.copy("red/2.jpg", "=red.jpg")
    assert main(["predict", str(colour_run), "=red.jpg", "gone.jpg", "--top-k", "9"]) == 0
    printed = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    chances = [float(row["probability"]) for row in rows]
    assert [row["key"] for row in rows] == ["'=red.jpg"] * 4 and rows[0]["label"] == "red"
    assert chances == sorted(chances, reverse=True) and sum(chances) == pytest.approx(1, abs=1e-4)
    assert "gone.jpg" in printed.err
    assert main(["predict", str(colour_run), "=red.jpg", "--top-k", "0"]) == 2


def test_it_replaces_its_own_file_until_that_is_edited(colour_run, photos, tmp_path):
    out = tmp_path / "out.csv"
    predict(colour_run, "red", out)
    predict(colour_run, "blue", out)
    edited = out.read_bytes().replace(b",blue,", b",gray,", 1)
    assert b"gray" in edited
    out.write_bytes(edited)
    for file in (out, shutil.copy(out, tmp_path / "copy.csv")):
        with pytest.raises(WinnowError, match="changes that Winnow did not make"):
            predict(colour_run, "blue", file)
        assert file.read_bytes() == edited


def test_a_run_records_its_pixel_scale(tmp_path):
    for number in range(4):
        (folder := tmp_path / "deep" / ("dim", "bright")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((40, 40), 1000 + 900 * (number % 2), np.uint16)).save(
            folder / f"{number}.png"
        )
    train(tmp_path / "deep", tmp_path / "run", method="ce", settings=TINY | {"epochs": 1, "batch_size": 2})
    assert RunFolder(tmp_path / "run").read_info().pixel_scale == (1000, 1900)


def test_deep_images_are_shown_on_the_scale_of_the_training_set(colour_run, tmp_path):
    run = RunFolder(shutil.copytree(colour_run, tmp_path / "run"))
    write_json(run.info, run.read_info().model_copy(update={"pixel_scale": (1000, 2020)}))
    for name in COLOURS:
        (tmp_path / "deep" / name).mkdir(parents=True)
        Image.fromarray(np.full((40, 40), 1800, np.uint16)).save(tmp_path / "deep" / name / "0.png")
    plain = predict(run.path, np.full((40, 40), 200, np.uint8))
    assert predict(run.path, tmp_path / "deep/red")[0][1:] == plain[0][1:]
    assert predict(colour_run, tmp_path / "deep/red")[0][1:] != plain[0][1:]
    with pytest.raises(WinnowError, match="another pixel scale"):
        predict(run.path, pack(tmp_path / "deep", tmp_path / "packed", labels_from="folders").folder)


def test_a_flipped_bit_in_the_model_is_named(colour_run, tmp_path):
    run = RunFolder(shutil.copytree(colour_run, tmp_path / "run"))
    sound = run.model.read_bytes()
    marks = [sound.index(mark) for mark in (b"__metadata__", b"checksum", b"winnow-xxh3", b"F32")]
    for place in [*marks, *np.random.default_rng(0).integers(len(sound), size=8)]:
        damaged = bytearray(sound)
        damaged[place] ^= 1
        run.model.write_bytes(damaged)
        with pytest.raises(WinnowError, match=r"model\.safetensors is missing or damaged"):
            load_delivered_model(run)
