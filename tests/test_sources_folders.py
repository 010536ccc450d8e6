import logging
import os

import pytest

from tests.miniatures import class_folders, picture, rejected, stored, write
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.sources.folders import list_images


def test_a_scraped_folder(tmp_path, caplog, monkeypatch):
    source = tmp_path / "photos"
    names = ["a.JPG", "a.jpg?v=12", "no extension", "1,2 3.4.jpeg", "猫.png", "page.html", "deep/er/b.jpg"]
    for name in names:
        write(source / "cat" / name, picture(0, format="PNG"))
    write(source / "cat" / os.fsdecode(b"caf\xe9.jpg"), picture(0))
    for junk in (".DS_Store", "cat/._a.JPG", "cat/Thumbs.db", "__MACOSX/cat/a.jpg", ".git/a.jpg"):
        write(source / junk, picture(0))
    bad = {"cat/empty.jpg": b"", "cat/cut.jpg": picture(0)[:-200], "cat/404.jpg": b"<html>"}
    bad |= {"README": b"Hello", "scripts/fetch.py": b"import os"}
    for name, content in bad.items():
        write(source / name, content)
    (source / "dog").symlink_to(write(tmp_path / "elsewhere/d.jpg", picture(1)).parent)
    (source / "cat/link.jpg").symlink_to(source / "cat/a.JPG")
    (source / "cat/broken.jpg").symlink_to(source / "nothing")
    (source / "cat/self.jpg").symlink_to(source / "cat/self.jpg")
    (source / "cat/up").symlink_to(source)
    os.mkfifo(source / "cat/pipe")

    monkeypatch.setattr(logging.getLogger("winnow"), "handlers", [caplog.handler])
    dataset = pack(source, tmp_path / "out")
    assert dataset.manifest.classes == ["cat", "dog"]
    assert set(stored(dataset)) == {
        "dog/d.jpg",
        *(f"cat/{name}" for name in [*names, "link.jpg", "caf\\xe9.jpg"]),
    }
    assert set(rejected(dataset)) == {*bad, "cat/broken.jpg", "cat/self.jpg"}
    assert "Rejected inputs: 7" in caplog.text


def test_split_folders(tmp_path):
    for name, count in {"Train": 9, "valid": 3, "test": 4, "trusted": 5, "old": 1}.items():
        class_folders(tmp_path / "photos" / name, count=count)
    write(tmp_path / "photos/Train/stray.jpg", picture(0))
    dataset = pack(tmp_path / "photos", tmp_path / "out")
    assert dataset.manifest.samples == {"train": 9, "val": 3, "test": 4, "trusted": 5}
    assert dataset.manifest.root == str(tmp_path / "photos")
    assert "Train/cat/0.jpg" in stored(dataset, "train")
    assert set(rejected(dataset)) == {"old/cat/0.jpg", "Train/stray.jpg"}


def test_a_split_given_by_itself_replaces_the_sources_own(tmp_path):
    class_folders(tmp_path / "photos/train", count=6)
    class_folders(tmp_path / "photos/test", count=6)
    other = class_folders(tmp_path / "other", count=2)
    dataset = pack(tmp_path / "photos", tmp_path / "out", test=other, trusted=other)
    assert dataset.manifest.samples == {"train": 6, "test": 2, "trusted": 2}


def test_train_may_be_a_vehicle(tmp_path):
    source = class_folders(tmp_path / "photos", ("bus", "car", "train"), 6)
    write(source / "train/steam/9.jpg", picture(2))
    assert pack(source, tmp_path / "out").manifest.classes == ["bus", "car", "train"]


def test_output_inside_the_source_is_no_class(tmp_path):
    source = class_folders(tmp_path, count=6)
    first = pack(source, source / "run/dataset").manifest
    for name in ("config.json", "run.json", "report.html"):
        write(source / "run" / name, b"{}")
    write(source / "run/plot.png", picture(0))
    write(source / "predictions.csv", b"key,label")
    assert pack(source, source / "run/dataset").manifest == first
    assert pack(source, source / "second").manifest.fingerprint == first.fingerprint
    assert first.classes == ["cat", "dog", "eel"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "photos does not exist.*subfolder of images for each class"),
        (["1.jpg", "2.jpg"], "no usable labelled images.*not in a class folder"),
        (["all/1.jpg", "all/dog/2.jpg"], "only one class, 'all'"),
        (["Cat/1.jpg", "cat/2.jpg"], "differ only in case"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/c/1.jpg"], "the class 'c' .*test/c/1.jpg"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, files, message):
    for name in files:
        write(tmp_path / "photos" / name, picture(0))
    with pytest.raises(WinnowError, match=message):
        pack(tmp_path / "photos", tmp_path / "out")


def test_list_images(tmp_path):
    files = {name: write(tmp_path / name, picture(0)) for name in ("a.jpg", "b/c")}
    write(tmp_path / "b/.DS_Store", b"")
    assert dict(list_images(tmp_path)) == files
    assert dict(list_images(tmp_path / "b/c")) == {"c": files["b/c"]}
    with pytest.raises(WinnowError, match="does not exist"):
        list_images(tmp_path / "nothing")
