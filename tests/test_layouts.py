"""Downloads as they unpack. Each image's colour tells its class, so a misread shows."""

import io
import json
import os
import shlex
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.miniatures import picture, rejected, shown_class, stored, write
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.packing.pack import pack
from winnow.trainer.cli import main

PETS = ["cat", "dog", "eel"]
TRAIN, TEST = range(9), range(9, 12)


def pet(number):
    return PETS[number % 3]


def images(pattern, numbers=TRAIN, renumber=0):
    return {pattern.format(n=n - renumber, pet=pet(n), c=n % 3): picture(n % 3, n) for n in numbers}


def lines(header, row, numbers=TRAIN, renumber=0):
    rows = [
        row.format(n=n - renumber, pet=pet(n), c=n % 3, s="train" if n in TRAIN else "test") for n in numbers
    ]
    return "\n".join([header] * bool(header) + rows)


def beside(pattern, text, numbers=TRAIN):
    return {pattern.format(n=n, pet=pet(n)): text.format(pet=pet(n), n=n) for n in numbers}


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, numbers in sheets.items():
        page = book.create_sheet(title)
        for row in (["Our labels"], [], ["ID", "Class"], *([float(n), pet(n)] for n in numbers)):
            page.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def hub_parquet(numbers, name="0.jpg", label=lambda n: 2 - n % 3):
    features = {"label": {"_type": "ClassLabel", "names": PETS[::-1]}}
    cells = [{"bytes": picture(n % 3, n), "path": name} for n in numbers]
    table = pa.table({"img": cells, "label": list(map(label, numbers))})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), buffer := io.BytesIO())
    return buffer.getvalue()


def saved_to_disk(numbers):
    table = pq.read_table(io.BytesIO(hub_parquet(numbers)))
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)
    return buffer.getvalue()


def unpack(tmp_path, files):
    for name, content in files.items():
        write(tmp_path / "in" / name, content.encode() if isinstance(content, str) else content)
    return tmp_path / "in"


def assert_read(dataset, train=9, test=0):
    assert dataset.manifest.samples == {"train": train} | ({"test": test} if test else {})
    for label, content in stored(dataset).values():
        assert label in (PETS[shown_class(content)], str(shown_class(content)))


BOTH = range(12)
KAGGLE = images("train/{n}.jpg") | images("test/{n}.jpg", TEST, renumber=9)
FOLDERS = images("{pet}/{n}.jpg")
JSON_ROW = '{{"file_name": "{n}.jpg", "label": "{pet}"}}'
LAYOUTS = {
    "ids": (
        KAGGLE | {"labels.csv": lines("id,breed", "{n},{pet}"), "sample_submission.csv": "id,breed\n0,dog"},
        0,
    ),
    "ids for each split": (
        KAGGLE
        | {
            "train.csv": lines("image_id,label", "{n},{c}"),
            "test.csv": lines("image_id,label", "{n},{c}", TEST, renumber=9),
            "classes.txt": "0 cat\n1 dog\n2 eel",
        },
        3,
    ),
    "test ids without labels": (
        KAGGLE | {"train.csv": lines("Id,Category", "{n}.jpg,{pet}"), "test.csv": "Id\n0.jpg\n1.jpg"},
        0,
    ),
    "ids in parts": (
        images("ham_part_1/i{n}.jpg", range(4))
        | images("ham_part_2/i{n}.png", range(4, 9))
        | {"meta/all.csv": lines("image_id,dx", "i{n},{pet}")},
        0,
    ),
    "splits from the paths": (
        images("train/{n}.jpg")
        | images("test/{n}.jpg", TEST)
        | {"a.csv": lines("file,label", "{s}/{n}.jpg,{pet}", BOTH)},
        3,
    ),
    "subset": (
        images("{n}.jpg", BOTH) | {"a.tsv": lines("path\tlabel\tSubset", "{n}.jpg\t{pet}\t{s}", BOTH)},
        3,
    ),
    "metadata.jsonl": (
        KAGGLE
        | {"train/metadata.jsonl": lines("", JSON_ROW), "test/metadata.jsonl": lines("", JSON_ROW, TEST, 9)},
        3,
    ),
    "json": (images("img/{n}.jpg") | {"labels.json": json.dumps(beside("{n}.jpg", "{pet}"))}, 0),
    "hub parquet": (
        {
            "data/train-00000-of-00002.parquet": hub_parquet(range(4)),
            "data/train-00001-of-00002.parquet": hub_parquet(range(4, 9), name=None),
            "data/test-00000-of-00001.parquet": hub_parquet(TEST),
        },
        3,
    ),
    "hub parquet with a hidden test set": (
        {"train.parquet": hub_parquet(TRAIN), "test.parquet": hub_parquet(TEST, label=lambda n: -1)},
        0,
    ),
    "saved by datasets": (
        {
            "dataset_dict.json": '{"splits": ["train", "test"]}',
            "train/data-00000-of-00001.arrow": saved_to_disk(TRAIN),
            "test/data-00000-of-00001.arrow": saved_to_disk(TEST),
        },
        3,
    ),
    "lists": (
        images("images/my {n},1.jpg", BOTH)
        | {
            "lists/train.txt": lines("", "my {n},1.jpg {c}"),
            "lists/test.txt": lines("", "my {n},1.jpg {c}", TEST),
        },
        3,
    ),
    "ids that lost their zeros": (images("img/00{n}.JPG") | {"a.csv": lines("Scan,label", "{n},{pet}")}, 0),
    "inside a top folder": (images("pets/train/{pet}/{n}.jpg") | images("pets/test/{pet}/{n}.jpg", TEST), 3),
    "split folders and their table": (
        images("train/{pet}/{n}.jpg")
        | images("test/{pet}/{n}.jpg", TEST)
        | {
            "a.csv": lines("filepaths,labels,data set", "{s}/{pet}/{n}.jpg,{pet},{s}", BOTH)
            + "\na\0/b.jpg,cat,test"
        },
        3,
    ),
    "class folders with boxes": (FOLDERS | beside("{pet}/{n}.xml", "<name>{pet}</name>"), 0),
    "workbook": (images("scans/{n}.jpg") | {"labels.xlsx": workbook(Labels=TRAIN)}, 0),
    "a sheet for each split": (
        images("scans/{n}.jpg", BOTH) | {"a.xlsx": workbook(Train=TRAIN, Test=TEST)},
        3,
    ),
    "text beside": (
        images("train/{n}.jpg")
        | images("test/{n}.jpg", TEST)
        | beside("train/{n}.txt", "{pet}\n")
        | beside("test/{n}.txt", "{pet}", TEST),
        3,
    ),
    "json beside, in shards": (
        images("00000/{n}.jpg", range(4))
        | images("00001/{n}.jpg", range(4, 9))
        | beside("00000/{n}.jpg.json", '{{"label": "{pet}", "key": "k"}}', range(4))
        | beside("00001/{n}.json", '{{"label": "{pet}"}}', range(4, 9)),
        0,
    ),
    "webvision": (
        images("google/q000{n}/a.jpg")
        | images("val_images_256/v{n}.jpg", TEST)
        | {
            "info/train_filelist_google.txt": lines("", "google/q000{n}/a.jpg {c}"),
            "info/train_filelist_flickr.txt": "flickr/q0001/a.jpg 0",
            "info/val_filelist.txt": lines("", "v{n}.jpg {c}", TEST),
            "info/synsets.txt": "\n".join(PETS),
        },
        3,
    ),
    "animal-10n": (
        images("animals/training/{c}_img_{n}.jpg") | images("animals/testing/{c}_img_{n}.jpg", TEST),
        3,
    ),
    "class folders with captions": (FOLDERS | beside("{pet}/{n}.txt", "photo number {n}"), 0),
    "class folders with notes": (
        FOLDERS
        | {
            "labels.txt": "\n".join(PETS),
            "budget.csv": "für,€".encode("cp1252"),
            "README.txt": "Version 2 of the set",
            "credits.csv": lines("file,author,license", "{pet}/{n}.jpg,Ann,CC {c}"),
            "predictions.csv": lines("key,label", "{pet}/{n}.jpg,cat"),
        },
        0,
    ),
    "class folders split by lists": (
        images("{pet}/{n}.jpg", BOTH)
        | {"train.txt": lines("", "{pet}/{n}.jpg {c}"), "test.txt": lines("", "{pet}/{n}.jpg {c}", TEST)},
        3,
    ),
    "classes inside a top folder": (images("PetImages/{pet}/{n}.jpg") | {"readme.txt": "Pets"}, 0),
    "labels beside descriptions": (
        images("input/i{n}.jpg")
        | {
            "train_truth.csv": lines("image,label", "i{n},{pet}"),
            "train_meta.csv": lines("image,age,site", "i{n},5{c},arm"),
        },
        0,
    ),
    "class numbers among measurements": (
        images("Train/{pet}/{n}.png")
        | images("Test/{n}.png", TEST)
        | {
            "Train.csv": lines("Roi.X1,ClassId,Path", "1,{c},Train/{pet}/{n}.png"),
            "Test.csv": lines("Roi.X1,ClassId,Path", "1,{c},Test/{n}.png", TEST),
        },
        3,
    ),
    "class folders and a table of test images": (
        images("Train/{pet}/{n}.jpg")
        | images("Test/{n}.jpg", TEST)
        | {"Test.csv": lines("Path,Class", "Test/{n}.jpg,{pet}", TEST)},
        3,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_download_is_read(tmp_path, name, caplog):
    files, test = LAYOUTS[name]
    dataset = pack(unpack(tmp_path, files), tmp_path / "out")
    assert_read(dataset, test=test)
    assert len(set(dataset.keys.to_pylist())) == 9 + test
    assert pack(tmp_path / "in", tmp_path / "out").manifest == dataset.manifest
    assert "as it was packed" not in caplog.text


@pytest.mark.parametrize(
    ("name", "table", "key"),
    [("ids", "labels.csv", "train/0.jpg"), ("ids in parts", "meta/all.csv", "ham_part_1/i0.jpg")],
)
def test_a_table_finds_its_images(tmp_path, name, table, key):
    dataset = pack(unpack(tmp_path, LAYOUTS[name][0]) / table, tmp_path / "out")
    assert_read(dataset)
    assert key in stored(dataset) and dataset.manifest.root == str(tmp_path / "in")


def test_keys_start_at_the_source_though_it_has_a_top_folder(tmp_path):
    dataset = pack(unpack(tmp_path, images("pets/{pet}/{n}.jpg") | images("{n}.jpg", [9])), tmp_path / "out")
    assert "pets/cat/0.jpg" in stored(dataset) and dataset.manifest.root == str(tmp_path / "in")
    assert rejected(dataset) == {"9.jpg": "not in pets/"}


def test_images_without_a_label_are_listed(tmp_path):
    dataset = pack(unpack(tmp_path, LAYOUTS["ids"][0]), tmp_path / "out")
    assert rejected(dataset) == {f"test/{n}.jpg": "has no label in labels.csv" for n in range(3)}


def test_class_names_keep_their_order(tmp_path):
    source = unpack(tmp_path, {"train.parquet": hub_parquet(TRAIN)}) / "train.parquet"
    assert pack(source, tmp_path / "out").manifest.classes == PETS[::-1]


SWAPPED = lines("path,label", "{pet}/{n}.jpg,{pet}").replace("0.jpg,cat", "0.jpg,dog")
REFUSED = {
    "splits": (KAGGLE, "look like splits", None),
    "splits by other names": (
        images("seg_train/{n}.jpg") | images("testImages/{n}.jpg"),
        "look like splits",
        None,
    ),
    "a test folder among classes": (FOLDERS | images("test/{n}.jpg", TEST), "test/ look like splits", None),
    "shards": (
        images("000{c}/{n}.jpg"),
        "numbered shards.*--labels-from folders",
        {"labels_from": "folders"},
    ),
    "train and eval": (images("train/{n}.jpg") | images("eval/{n}.jpg", TEST), "look like splits", None),
    "webvision without its lists": (
        images("google/q000{n}/a.jpg") | images("val_images_256/{n}.jpg", TEST),
        "val_images_256/ look like splits",
        None,
    ),
    "queries": (images("q000{c}/{n}.jpg"), "numbered shards", None),
    "hashes": (images("{c}f/{n}.jpg"), "numbered shards", None),
    "loose images with two possible labels": (
        FOLDERS
        | images("{n}.jpg", range(9, 15))
        | {"more.csv": lines("path,a,b", "{n}.jpg,{c},{pet}", range(9, 15))},
        "not clear which column is the label",
        {"labels_from": "folders"},
    ),
    "parts": (images("part_{c}/{n}.jpg"), "numbered shards", None),
    "a nested copy": (FOLDERS | images("pets/{pet}/{n}.jpg"), "pets/ holds a copy of its siblings", None),
    "a flat copy": (FOLDERS | images("all/x{n}.jpg"), "all/ holds a copy of its siblings", None),
    "an unread file": (
        FOLDERS | {"annotations.xml": "<a/>"},
        "annotations.xml seems to hold labels",
        {"labels_from": "folders"},
    ),
    "a table in another encoding": (
        FOLDERS | {"info.csv": SWAPPED.encode("utf-16")},
        "info.csv.*UTF-8",
        None,
    ),
    "a list of training images": (
        FOLDERS | {"train.txt": lines("", "{pet}/{n}.jpg")},
        "train.txt seems",
        None,
    ),
    "a broken test table": (
        LAYOUTS["ids for each split"][0] | {"test.csv": 'id,label\n0,"0\n1,1\n'},
        "test.csv, row 2.*quote",
        None,
    ),
    "a table of other images": (
        FOLDERS | {"labels.csv": "id,kind\nx,a\ny,a"},
        "labels.csv seems.*id, kind",
        None,
    ),
    "a conflict": (
        FOLDERS | {"labels.csv": SWAPPED},
        "labels cat/0.jpg as 'dog'.*--labels-from folders",
        {"labels_from": "folders"},
    ),
    "folders that are no classes": (
        images("google/{n}.jpg", range(4))
        | images("bing/{n}.jpg", range(4, 9))
        | beside("google/{n}.cls", "{pet}", range(4))
        | beside("bing/{n}.cls", "{pet}", range(4, 9)),
        "--labels-from files",
        {"labels_from": "files"},
    ),
    "two places": (
        images("masks/{n}.png") | images("photos/{n}.jpg") | {"a.csv": lines("id,label", "{n},{pet}")},
        "fit several files.*--images",
        {"images": "in/photos"},
    ),
    "paths of another machine": (
        images("img/{n}.jpg") | {"a.csv": lines("path,label", "C:\\Users\\me\\img\\{n}.jpg,{pet}")},
        "--images DIR",
        {"images": "in/img"},
    ),
    "rival columns": (
        images("img/{n}.jpg") | {"a.csv": lines("id,dx,sex", "{n},{pet},{c}")},
        "id, dx, sex.*--label-column",
        {"label_column": "dx"},
    ),
    "rival tables": (
        images("img/{n}.jpg", BOTH)
        | {
            "train.csv": lines("id,label", "{n},{pet}"),
            "holdout.csv": lines("file,label", "{n}.jpg,{pet}", TEST),
        },
        "train.csv and .*holdout.csv belong together",
        None,
    ),
    "a holdout beside the labels": (
        images("img/{n}.jpg", BOTH)
        | {
            "labels.csv": lines("id,label", "{n},{pet}"),
            "holdout.csv": lines("file,label", "{n}.jpg,{pet}", TEST),
        },
        "holdout.csv belong together.*such as .*labels.csv",
        None,
    ),
    "a list of test images": (
        FOLDERS | {"test.txt": lines("", "{pet}/{n}.jpg", range(3))},
        "test.txt: it holds cat/0.jpg out of training",
        {"labels_from": "folders"},
    ),
    "a table of splits alone": (
        FOLDERS | {"a.csv": lines("id,set", "{n},train").replace("4,train", "4,val")},
        "a.csv: it holds dog/4.jpg out of training",
        {"labels_from": "folders"},
    ),
    "splits inside some classes": (
        images("{pet}/train/{n}.jpg", range(7)) | images("{pet}/test/{n}.jpg", range(7, 9)),
        "dog/ holds splits",
        {"labels_from": "folders"},
    ),
    "images and their masks": (images("image/{n}.jpg") | images("mask/{n}.png"), "not classes", None),
    "longer split names": (
        images("{n}.jpg", BOTH) | {"a.csv": lines("path,label,part", "{n}.jpg,{pet},{s}_set", BOTH)},
        "--split-column 'part'",
        None,
    ),
    "xml beside": (FOLDERS | beside("{pet}/{n}.xml", "<name>owl</name>"), "0.xml seems to hold labels", None),
    "numbered splits": (
        images("{n}.jpg") | {"a.csv": lines("path,label,partition", "{n}.jpg,{pet},{c}")},
        "--split-column 'partition'",
        None,
    ),
    "a test column of 0 and 1": (
        images("{n}.jpg") | {"a.csv": "path,label,test\n0.jpg,cat,0\n1.jpg,dog,0\n3.jpg,cat,1"},
        "--split-column 'test'",
        None,
    ),
    "a class's column named like a label": (
        images("{n}.jpg") | {"a.csv": "path,target,walmart,aldi\n0.jpg,1,0,0\n1.jpg,0,1,0\n2.jpg,0,0,1"},
        "'target' may be the label",
        None,
    ),
    "other split names": (
        images("{n}.jpg", BOTH)
        | {"a.csv": lines("path,label,phase", "{n}.jpg,{pet},{s}", BOTH).replace("test", "dev")},
        "--split-column 'phase'",
        None,
    ),
    "labels in names": (images("{pet}.{n}.jpg"), "--labels-from names", {"labels_from": "names"}),
    "boxes": (images("{n}.jpg") | beside("{n}.txt", "0 0.5 0.{n} 0.1 0.1"), "several lines or numbers", None),
    "lists of labels": (
        images("{n}.jpg") | {"a.jsonl": lines("", '{{"file": "{n}.jpg", "labels": [1], "by": "{c}"}}')},
        "holds lists",
        None,
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_doubtful_download_is_refused_with_advice_that_works(tmp_path, name, monkeypatch):
    files, message, advice = REFUSED[name]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WinnowError, match=message):
        pack(unpack(tmp_path, files), "out")
    if advice:
        assert pack("in", "out", **advice).manifest.samples == {"train": 9}


SPLIT_FOLDERS = images("train/{pet}/{n}.jpg")
HELD_OUT = {
    "a solution": SPLIT_FOLDERS
    | images("test/{pet}/{n}.jpg", [9])
    | images("test/{n}.jpg", [10, 11])
    | {"solution.csv": lines("path,label", "test/{n}.jpg,{pet}", [10, 11])},
    "icons of the classes": SPLIT_FOLDERS
    | images("test/{n}.jpg", TEST)
    | images("meta/{n}.jpg", range(12, 15))
    | {"test.csv": lines("path,label", "test/{n}.jpg,{pet}", TEST)}
    | {"meta.csv": lines("path,label", "meta/{n}.jpg,{pet}", range(12, 15))},
    "longer folder names": images("train_images/{n}.jpg")
    | images("test_images/{n}.jpg", TEST)
    | {"a.csv": lines("path,label", "{s}_images/{n}.jpg,{pet}", BOTH)},
    "longer split names": images("{n}.jpg", BOTH)
    | {"a.csv": lines("path,label,split", "{n}.jpg,{pet},{s}_set", BOTH)},
    "test ids that recur in training": SPLIT_FOLDERS
    | images("test/{pet}/{n}.jpg", TEST, renumber=9)
    | {"test.csv": lines("id", "{n}", TEST, renumber=9)},
}


@pytest.mark.parametrize("name", HELD_OUT)
def test_only_the_training_images_are_trained_on(tmp_path, name):
    assert_read(pack(unpack(tmp_path, HELD_OUT[name]), tmp_path / "out"), test=3)


def test_splits_by_other_names_are_packed_as_advised(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    unpack(
        tmp_path,
        images("seg_train/seg_train/{pet}/{n}.jpg") | images("seg_test/seg_test/{pet}/{n}.jpg", TEST),
    )
    assert main(["pack", "in", "--out", "out"]) == 2
    assert main(shlex.split(capsys.readouterr().err.split("`")[1])[1:]) == 0
    assert_read(Dataset("DATASET"), test=3)


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "2"),
        ("01", "02", "10"),
        ("bus", "train"),
        ("private", "public"),
        ("valid", "invalid"),
        ("bullet_train", "test_tube", *"abc"),
    ],
)
def test_these_are_classes(tmp_path, names):
    source = unpack(tmp_path, {f"{name}/{n}.jpg": picture(0, n) for n, name in enumerate(names)})
    assert pack(source, tmp_path / "out").manifest.classes == sorted(names)


@pytest.mark.parametrize(("column", "cell"), [("part", "{s}"), ("is_test", "{s}")])
def test_a_split_column_can_be_named_or_set_aside(tmp_path, column, cell):
    text = lines("", "{n}.jpg,{pet}," + cell, BOTH)
    if column == "is_test":
        text = text.replace("train", "0").replace("test", "1")
    table = unpack(tmp_path, images("{n}.jpg", BOTH) | {"a.csv": f"path,label,{column}\n{text}"}) / "a.csv"
    assert_read(pack(table, tmp_path / "split", split_column=column), test=3)
    assert_read(pack(table, tmp_path / "whole", split_column=""), train=12)


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_match_however_they_are_composed(tmp_path, on_disk, in_table):
    files = images(unicodedata.normalize(on_disk, "été/né{n}.jpg"))
    table = unicodedata.normalize(in_table, lines("path,label", "été/né{n}.jpg,{pet}"))
    dataset = pack(unpack(tmp_path, files | {"a.csv": table}) / "a.csv", tmp_path / "out")
    assert stored(dataset).keys() == files.keys()


def test_other_columns_follow_their_images(tmp_path):
    files = images("img/{n}.jpg", BOTH) | {
        "train.csv": lines("id,label,site", '{n},{pet},"00{n}, north\nwing"'),
        "test.jsonl": lines("", '{{"id": {n}, "label": "{pet}", "age": {n}}}', TEST),
    }
    dataset = pack(unpack(tmp_path, files), tmp_path / "out")
    rows = dict(zip(dataset.keys.to_pylist(), dataset.columns().to_pylist(), strict=True))
    assert rows["img/4.jpg"] == {"id": "4", "site": "004, north\nwing", "age": None}
    assert rows["img/10.jpg"] == {"id": "10", "site": None, "age": 10}
    assert pack(unpack(tmp_path / "b", FOLDERS), tmp_path / "none").columns().shape == (9, 0)


def test_a_packed_source_stays_valid_when_doubt_arrives(tmp_path, caplog):
    first = pack(unpack(tmp_path, FOLDERS), tmp_path / "out").manifest
    assert pack(unpack(tmp_path, {"labels.csv": SWAPPED}), tmp_path / "out").manifest == first
    assert "as it was packed" in caplog.text
    with pytest.raises(WinnowError, match="Nothing was overwritten"):
        pack(tmp_path / "in", tmp_path / "out", labels_from="files")


@pytest.mark.parametrize(
    "lose", [lambda file: file.write_bytes(b"\0" * 99), lambda file: os.truncate(file, 700), os.remove]
)
@pytest.mark.parametrize("lost", [2, 3])
def test_a_class_that_loses_most_of_its_images_stops_the_pack(tmp_path, lose, lost):
    source = unpack(tmp_path, FOLDERS)
    for file in sorted(source.glob("eel/*"))[:lost]:
        lose(file)
    if lose is os.remove:
        source = write(source / "a.csv", lines("path,label", "{pet}/{n}.jpg,{pet}").encode())
    with pytest.raises(WinnowError, match=f"'eel' loses {lost} of its 3 training images, such as eel/"):
        pack(source, tmp_path / "out")
    assert_read(pack(source, tmp_path / "out", allow_losses=True), train=9 - lost)
