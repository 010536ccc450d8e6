"""Mistakes and damage get a plain message, and lose nothing."""

import os
import shlex
import shutil
import tomllib

import pytest
import yaml

from tests.fake_runs import make_run
from tests.miniatures import class_folders, picture, stored, write
from tests.tiny import ROOT, TINY
from winnow import export, predict, report, train
from winnow.data_pipelines.errors import EXTRA_PACKAGES, WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.cli import build_parser, main
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training.data import load_data

TWO = "path,label\ncat/0.jpg,a\ndog/1.jpg,b\n"


@pytest.fixture
def photos(tmp_path, caplog):
    caplog.set_level("INFO", "winnow")
    return class_folders(tmp_path / "photos", count=12)


@pytest.fixture
def run(photos, tmp_path):
    return make_run(tmp_path / "run", pack(photos, tmp_path / "packed"), noise=0)


def pack_table(photos, text):
    return pack(write(photos / "table.csv", text.encode()), photos.parent / "out")


def relabelled(data, table):
    recipe = load_recipe(settings={"data.path": str(data), "data.labels": str(table)})
    return load_data(Dataset(data), recipe).train


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("key,path,label\nk,cat/0.jpg,a\nk,dog/1.jpg,a\n", "'k' names .*0.jpg in row 2 and .*dog/1.jpg"),
        ("key,path,label\nj,cat/0.jpg,a\nk,cat/0.jpg,b\n", "'a' in row 2 and 'b' in row 3"),
        (TWO + "cat//0.jpg,b\n", "'a' in row 2 and 'b' in row 4"),
        (TWO + "HERE/cat/0.jpg,b\n", "'a' in row 2 and 'b' in row 4"),
        ("path,label\ncat/0.jpg,1\ndog/1.jpg,1.0\n", "are the same number"),
        ("path,label\ncat/0.jpg,a\ntable.csv,b\n", "class 'b' can be read"),
    ],
)
def test_a_table_that_contradicts_itself(photos, text, message):
    with pytest.raises(WinnowError, match=message):
        pack_table(photos, text.replace("HERE", str(photos)))


def test_ids_are_not_taken_for_labels(photos, caplog):
    files = list(photos.glob("*/*"))
    with pytest.raises(WinnowError, match="'id' was taken for the label"):
        pack_table(photos, "id,path\n" + "".join(f"{file.stem},{file}\n" for file in files))
    pack_table(photos, "kind,path\n" + "".join(f"{file.parent.name},{file}\n" for file in files))
    assert "column 'kind'" in caplog.text and "3 classes: cat, dog, eel" in caplog.text


def test_a_label_without_an_image_is_no_class(photos):
    dataset = pack_table(photos, TWO + "table.csv,aa\n")
    assert dataset.manifest.classes == ["a", "b"]
    assert {key: row[0] for key, row in stored(dataset).items()} == {"cat/0.jpg": "a", "dog/1.jpg": "b"}


def test_splits_with_other_names_are_no_classes(tmp_path):
    for name in ("seg_train", "seg_test"):
        class_folders(tmp_path / "in" / name, count=3)
    with pytest.raises(WinnowError, match=r"look like splits.*--test"):
        pack(tmp_path / "in", tmp_path / "out")


def test_a_stray_file_changes_nothing_and_a_new_image_is_named(photos, tmp_path):
    write(photos / "cat/old.txt", b"notes")
    first = pack(photos, tmp_path / "out").manifest
    write(photos / "cat/new.txt", b"notes")
    assert pack(photos, tmp_path / "out").manifest == first
    write(photos / "cat/new.jpg", picture(0))
    with pytest.raises(WinnowError, match=r"cat/new\.jpg is new"):
        pack(photos, tmp_path / "out")


@pytest.mark.parametrize("marks", [("run.json", "config.json"), (".lock", "dataset/shard")])
def test_a_run_inside_the_source_is_skipped(photos, tmp_path, marks):
    for name in (*marks, "plot.jpg"):
        write(photos / "audit" / name, picture(0))
    assert pack(photos, tmp_path / "out").manifest.classes == ["cat", "dog", "eel"]


@pytest.mark.parametrize("out", ["", "cat"])
def test_a_run_may_not_hide_the_images(photos, out):
    with pytest.raises(WinnowError, match="holds the data"):
        train(photos, photos / out, settings=TINY)


def test_odd_file_names_survive_an_export(photos, tmp_path):
    for name in (os.fsdecode(b"caf\xe9.jpg"), "a\\b.jpg", "space.jpg "):
        write(photos / "cat" / name, picture(0))
    dataset = pack(photos, tmp_path / "packed")
    table = export(make_run(tmp_path / "run", dataset, noise=0))[0]
    assert stored(pack(table, tmp_path / "again")).keys() == stored(dataset).keys()
    keys_only = write(
        tmp_path / "keys.csv", b"key,label\ncat/caf\\xe9.jpg,\ncat/a\\b.jpg,\ncat/space.jpg ,\n"
    )
    assert len(relabelled(dataset.folder, keys_only)) == 12


def test_paths_of_a_moved_source_are_left_out(run, photos, caplog):
    photos.rename(photos.with_name("moved"))
    assert "path" not in read_parquet(export(run)[1]).column_names
    assert "no longer in" in caplog.text


def test_a_label_table_says_what_it_did(shapes, tmp_path, caplog):
    caplog.set_level("INFO", "winnow")
    rows = b"key,label\ntrain/blue/0.jpg,red\ntrain/blue/4.jpg,\ntest/blue/0.jpg,red\n"
    relabelled(shapes, write(tmp_path / "labels.csv", rows))
    assert "changes 1 training labels and drops 1" in caplog.text and "Ignored 1 " in caplog.text
    with pytest.raises(WinnowError, match="no rows"):
        relabelled(shapes, write(tmp_path / "labels.csv", b"key,label\n"))


def test_a_report_replaces_only_winnows_pages(run, tmp_path):
    page = report(run.path, tmp_path / "index.html")
    assert report(run.path, page) == page
    page.write_text("mine")
    with pytest.raises(WinnowError, match="not one of Winnow's pages"):
        report(run.path, page)
    assert page.read_text() == "mine"


@pytest.mark.parametrize("name", ["info", "summary", "config", "metrics", "features", "duplicates", "labels"])
def test_a_damaged_file_is_named(run, name):
    file = getattr(run, name)
    file.write_bytes(file.read_bytes()[:20] if file.exists() else b"PAR1")
    with pytest.raises(WinnowError, match=f"{file.name} is missing or damaged"):
        export(run) if name == "config" else report(run.path)


def test_predict_says_what_it_takes(run, photos, tmp_path):
    with pytest.raises(WinnowError, match="no column holds the images' paths"):
        predict(run.path, write(tmp_path / "table.csv", b"width,height,depth\n1,2,3\n"))
    with pytest.raises(WinnowError, match=r"end in \.csv"):
        predict(run.path, photos, tmp_path / "out.parquet")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pack photos --out run/run.json/packed", "where a folder is needed"),
        ("export run --labels run/run.json/a.csv", "where a folder is needed"),
        ("export run --decisions photos", "where a file is needed"),
        ("train --check --data nothing --out new", "does not exist"),
        ("train --check --data photos --labels nothing.csv --out new", "is not a file"),
        ("k8s --image i --pack photos --out new --set epochs=1", "Leave out --set"),
        ("k8s --image i --data photos --out new --short-side 0", "is for packing"),
    ],
)
def test_a_wrong_path_or_flag_exits_with_2(run, tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_a_packing_job_gets_packs_options(capsys):
    assert main(["k8s", "--image=i", "--pack=a.csv", "--out=b", "--label-column=c", "--short-side=0"]) == 0
    (container,) = yaml.safe_load(capsys.readouterr().out)["spec"]["template"]["spec"]["containers"]
    parsed = build_parser().parse_args([*container["command"][1:], *container["args"]])
    assert (parsed.source, parsed.label_column, parsed.short_side) == ("a.csv", "c", 0)


def test_install_hints_name_the_extras_packages():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert all(shlex.split(packages) == extras[extra] for extra, packages in EXTRA_PACKAGES.items())


def test_the_later_life_of_a_run(shapes, tmp_path):
    table = write(tmp_path / "labels.csv", b"key,label\ntrain/blue/0.jpg,\n")
    run = RunFolder(tmp_path / "run")

    def start():
        train(shapes, run.path, method="ce", labels=table, settings=TINY | {"epochs": 2})

    start()
    exported = read_labels(export(run, labels=tmp_path / "second.csv")[0])
    assert len(exported) == 100 and exported["train/blue/0.jpg"] is None

    results = {file: file.read_bytes() for file in (run.model, run.labels)}
    for file in results:
        file.unlink()
    with pytest.raises(WinnowError, match=r"Delete the run's summary\.json"):
        export(run, timm=tmp_path / "timm")
    run.summary.unlink()
    start()
    assert {file: file.read_bytes() for file in results} == results

    run.config.unlink()
    for remove in (lambda: None, lambda: shutil.rmtree(run.checkpoints)):
        remove()
        with pytest.raises(WinnowError, match=r"config\.json is gone"):
            start()
