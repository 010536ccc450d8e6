import pytest

from tests.miniatures import picture, rejected, write, write_lines
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import UNLABELLED
from winnow.data_pipelines.packing.pack import pack


def table_of(folder, labels, test=()):
    rows = [(label, "train") for label in labels] + [(label, "test") for label in test]
    for number in range(len(rows)):
        write(folder / f"{number}.jpg", picture(0, number))
    lines = (f"{number}.jpg,{label},{split}" for number, (label, split) in enumerate(rows))
    return write_lines(folder / "labels.csv", ["path,label,split", *lines])


@pytest.mark.parametrize(
    ("labels", "asked", "classes", "unlabelled"),
    [
        ("-1 0 1 2", None, "0 1 2", "-1"),
        ("-1.0 0.0 1.0", None, "0.0 1.0", "-1.0"),
        ("-1 cat dog", None, "cat dog", "-1"),
        ("-1 1", None, "-1 1", None),
        ("-1 -2 0 1", None, "-1 -2 0 1", None),
        ("-1 0 1", "", "-1 0 1", None),
        ("Unsure cat dog", "unsure", "cat dog", "Unsure"),
    ],
)
def test_which_label_means_none(tmp_path, labels, asked, classes, unlabelled):
    dataset = pack(table_of(tmp_path, labels.split()), tmp_path / "out", unlabelled=asked)
    manifest = dataset.manifest
    assert (manifest.classes, manifest.unlabelled) == (classes.split(), unlabelled)
    assert manifest.format_version == (2 if unlabelled else 1)
    without = dataset.keys.filter(dataset.samples().label == UNLABELLED).to_pylist()
    assert without == (["0.jpg"] if unlabelled else [])


def test_an_unlabelled_test_image_is_left_out(tmp_path):
    dataset = pack(table_of(tmp_path, "ab?", test="a?"), tmp_path / "out", unlabelled="?")
    assert dataset.manifest.samples == {"train": 3, "test": 1}
    assert list(rejected(dataset)) == ["4.jpg"]


def test_a_misspelt_or_changed_name_is_refused(tmp_path):
    table = table_of(tmp_path, "abc")
    with pytest.raises(WinnowError, match=r"no image has that label.*a, b, c"):
        pack(table, tmp_path / "out", unlabelled="d")
    pack(table, tmp_path / "out", unlabelled="c")
    with pytest.raises(WinnowError, match="other options"):
        pack(table, tmp_path / "out")
