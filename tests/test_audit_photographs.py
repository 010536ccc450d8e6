"""The default audit on real photographs. It downloads the backbone, and needs the benchmarks' data sets."""

import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageEnhance

from tests.tiny import BIN, run
from winnow.trainer.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(
    "WINNOW_DATA" not in os.environ, reason="WINNOW_DATA names no folder of data sets"
)


def photographs(name, data="grocery81"):
    return sorted(Path(os.environ["WINNOW_DATA"], data, "train", name).iterdir())


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Takes the files of each class. Gives the summary, and the suggestion for each flagged file's name."""
    monkeypatch.delenv("HF_HUB_OFFLINE")

    def audit(classes):
        for name, files in classes.items():
            (tmp_path / "source" / name).mkdir(parents=True)
            for file in files:
                shutil.copy(file, tmp_path / "source" / name)
        result = run([BIN / "winnow", "audit", "--data", tmp_path / "source", "--out", tmp_path / "run"])
        assert result.returncode == 0, result.stderr
        rows = pq.read_table(tmp_path / "run/labels.parquet").to_pylist()
        flagged = {Path(row["key"]).name: row for row in rows if row["verdict"] != "clean"}
        return RunFolder(tmp_path / "run").read_summary(), flagged

    return audit


def test_ten_milk_cartons_filed_under_banana(audit):
    milk, bananas, kiwis = map(photographs, ("Arla-Standard-Milk", "Banana", "Kiwi"))
    _, flagged = audit({"milk": milk[:20], "banana": bananas[:20] + milk[20:30], "kiwi": kiwis[:20]})
    assert {name: row["suggested_label"] for name, row in flagged.items()} == {
        file.name: "milk" for file in milk[20:30]
    }


def test_wrong_labels_that_have_copies(audit, tmp_path):
    def with_copies(file):
        with Image.open(file) as photo:
            ImageEnhance.Brightness(photo).enhance(0.85).save(darker := tmp_path / f"darker-{file.name}")
            photo.resize((120, 120)).crop((4, 2, 118, 116)).save(cropped := tmp_path / f"cropped-{file.name}")
        return [file, darker, cropped]

    names = ("Banana", "Carrots", "Kiwi", "Oatly-Oat-Milk")
    files = [[copy for file in photographs(name)[:16] for copy in with_copies(file)] for name in names]
    summary, flagged = audit(
        {name: files[number][6:] + files[number - 1][:6] for number, name in enumerate(names)}
    )
    assert flagged.keys() == {file.name for each in files for file in each[:6]}
    assert summary.copies.groups == 64 and summary.copies.images >= 0.95 * 192


def test_two_names_for_kiwis(audit):
    kiwis = photographs("Kiwi")
    others = {name: photographs(name)[:25] for name in ("Banana", "Carrots", "Vine-Tomato")}
    summary, flagged = audit({"kiwi": kiwis[::2], "kiwifruit": kiwis[1::2], **others})
    assert summary.same_classes == [["kiwi", "kiwifruit"]] and not flagged


def test_a_keyboard_among_dishes(audit):
    dishes = {name: photographs(name, "food10") for name in ("bibimbap", "baklava", "beignets")}
    (keyboard,) = (file for file in dishes["bibimbap"] if file.name == "2594394.jpg")
    _, flagged = audit(
        {name: {*files[:30], *([keyboard] if name == "bibimbap" else [])} for name, files in dishes.items()}
    )
    assert flagged[keyboard.name]["verdict"] == "out_of_distribution"
