import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.miniatures import picture, rejected, stored, write, write_lines
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import TRUTH_NO_CLASS, TRUTH_UNKNOWN
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.storage import locate
from winnow.data_pipelines.tables import write_csv

CLEAN = "path,label\nimg/0.jpg,007\nimg/1.jpg,NA\nimg/2.jpg,é 1.50\nimg/3.jpg,007\n"
LABELS = {"img/0.jpg": "007", "img/1.jpg": "NA", "img/2.jpg": "é 1.50", "img/3.jpg": "007"}


@pytest.fixture
def table(tmp_path):
    for number in range(6):
        write(tmp_path / f"img/{number}.jpg", picture(number % 3, number))
    return lambda text, name="labels.csv": write(tmp_path / name, text.encode())


def labels_of(dataset, split=None):
    return {key: label for key, (label, _) in stored(dataset, split).items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("path,label", " File Name ,CLASS"),
        CLEAN.replace("path,label", "image,species"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Our labels, second round\nImage,,\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("img/", ".\\img\\"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN + CLEAN,
        CLEAN.partition("\n")[2],
        CLEAN.partition("\n")[2].replace(",", " "),
        CLEAN.replace("path,label", "filepaths,labels"),
        CLEAN.replace("path,label", "Foto,Art"),
        "path,007,NA,é 1.50\nimg/0.jpg,1,0,0\nimg/1.jpg,0,1.00e+00,0\nimg/2.jpg,0,0,TRUE\nimg/3.jpg,1,,\n",
        "path,label\n" + "\n".join(reversed(CLEAN.splitlines()[1:])),
        "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_data_set(tmp_path, table, text):
    clean = pack(table(CLEAN, "clean.csv"), tmp_path / "clean")
    assert read_labels(table(text)) == labels_of(clean) == LABELS
    assert pack(table(text), tmp_path / "out").manifest.fingerprint == clean.manifest.fingerprint


def test_absolute_paths_are_keys_as_they_are(tmp_path, table):
    dataset = pack(table(CLEAN.replace("img/", f"{tmp_path}/img/"), "elsewhere/labels.csv"), tmp_path / "out")
    assert labels_of(dataset) == {f"{tmp_path}/{key}": label for key, label in LABELS.items()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,a,b\nimg/0.jpg,x,y\n", "which column is the label.*path, a, b.*--label-column"),
        ("path,label,class\nimg/0.jpg,x,y\n", "which column is the label"),
        ("path,label,Label\nimg/0.jpg,x,y\n", "which column is the label"),
        (CLEAN + "img/1.jpg,007\n", "img/1.jpg is 'NA' in row 3 and '007' in row 6. Keep one"),
        (CLEAN + "img/4.jpg,na\n", "'NA' .*row 3.* and 'na' .*row 6.* differ only in case"),
        (CLEAN + "img/4,5.jpg,NA\n", "row 6: 3 cells under 2 column names. Put double quotes"),
        (CLEAN + 'img/4.jpg,"NA\nimg/5.jpg,NA\n', "row 6.*quote"),
        ("img/0.jpg 3 10 20\nimg/1.jpg 4 10 20\n", "no header.*path,label"),
        ("img/0.jpg a train\nimg/1.jpg b test\n", "no header.*path,label"),
        ("img/0.jpg,a,b\nimg/1.jpg,c,d\n", "which column is the label.*column 1, column 2, column 3"),
        ("id,name,label\n70,a,b\n", "no image was found for its column 'id'.*id, name, label.*--images"),
        ("what,why,how\na,b,c\n", "no column holds the images' paths. The columns are what, why, how"),
        (CLEAN + 'img/4.jpg,"NA\nimg/5.jpg,NA"\n', "row 6.*quote"),
        (CLEAN + 'img/4.jpg,"NA\nimg/5.jpg,NA', "row 6.*quote"),
        (CLEAN + '"img/4.jpg,NA\nimg/5.jpg",NA\n', "row 6.*quote"),
        ('path,label,note\nimg/0.jpg,a,"big\nimg/1.jpg,b,2"\nimg/2.jpg,b,\n', "row 2.*quote"),
        ('id,label\n0,"a\n1,b"\n2,b\n', "row 2.*quote"),
        (CLEAN + 'img/4.jpg,NA"\n', "stray quote"),
        (CLEAN + f"img/4.jpg,{'7' * 5000}\n", "row 6: the label has 5,000 characters"),
        ("path,a,b\nimg/0.jpg,1,0\nimg/1.jpg,0,1\nimg/2.jpg,1,1\n", "row 4 is marked a and b"),
        ("path,a,b,c\n0,1,0,0\n1,0,1,0\n2,0,0,1\n3,1,0,?\n", "row 5 has neither 0 nor 1 for 'c'"),
        ("path,label,part\nimg/0.jpg,a,train\nimg/1.jpg,b,test\n", "--split-column 'part'"),
        ("path,label,is_valid\nimg/0.jpg,a,True\nimg/1.jpg,b,False\n", "--split-column 'is_valid'"),
        ("", "is empty"),
        ("path,label\n", "no usable labelled images"),
        (CLEAN.replace("img/", "gone/"), "no usable labelled images.*file not found: .*/gone/0.jpg"),
        ("path,label,split\nimg/0.jpg,a,holdout\n", "row 2: the split is 'holdout'"),
        ("path,label,split\nimg/0.jpg,a,train\nimg/0.jpg,a,test\n", "'train' in row 2 and 'test' in row 3"),
        (
            "path,label,split\nimg/0.jpg,a,train\nimg/1.jpg,b,train\nimg/2.jpg,c,test\n",
            "No training image has the class 'c' .*row 4",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, table, text, message):
    with pytest.raises(WinnowError, match=message):
        pack(table(text), tmp_path / "out")
    assert not (tmp_path / "out/dataset.json").exists()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(WinnowError, match="not UTF-8"):
        read_labels(write(tmp_path / "labels.csv", CLEAN.encode(encoding)))


def test_unlabelled_and_missing_rows_are_reported(tmp_path, table):
    source = table(CLEAN + "img/4.jpg, \nimg/5.jpg\nimg/9.jpg,NA\n,NA\n")
    dataset = pack(source, tmp_path / "out")
    assert labels_of(dataset) == LABELS
    assert dataset.manifest.classes == ["007", "NA", "é 1.50"]
    assert rejected(dataset) == {
        "img/4.jpg": "no label: row 6",
        "img/5.jpg": "no label: row 7",
        "img/9.jpg": f"file not found: {tmp_path}/img/9.jpg",
        "": "no path: row 9",
    }
    assert read_labels(source) == LABELS | {"img/4.jpg": None, "img/5.jpg": None, "img/9.jpg": "NA"}


def test_truth_and_a_test_table_with_its_own_columns(tmp_path, table):
    train = table("path,clean,worst\nimg/0.jpg,a,a\nimg/1.jpg,a,b\nimg/2.jpg,other,b\nimg/3.jpg,,a\n")
    test = table("path,label\nimg/4.jpg,b\n", "test.csv")
    dataset = pack(train, tmp_path / "out", label_column="Worst", truth_column="clean", test=test)
    truths = dict(zip(dataset.keys.to_pylist(), dataset.samples().truth, strict=True))
    assert [truths[f"img/{number}.jpg"] for number in range(4)] == [0, 0, TRUTH_NO_CLASS, TRUTH_UNKNOWN]
    assert labels_of(dataset, "test") == {"img/4.jpg": "b"}
    with pytest.raises(WinnowError, match=r"no column 'best'.*path, clean, worst"):
        pack(train, tmp_path / "other", label_column="best")


def test_the_split_column_is_honoured(tmp_path, table):
    splits = ["test", "Train", "validation", "train ", "trusted"]
    text = "path,label,split\n" + "".join(f"img/{n}.jpg,{n // 3},{split}\n" for n, split in enumerate(splits))
    dataset = pack(table(text), tmp_path / "out")
    assert dataset.manifest.samples == {"train": 2, "val": 1, "test": 1, "trusted": 1}
    assert dataset.samples("train").id.tolist() == [0, 1]


def test_parquet_numbers_are_classes_in_numeric_order(tmp_path, table):
    columns = {"path": list(LABELS), "label": [10.0, 2.0, float("nan"), None], "tags": [[1]] * 4}
    pq.write_table(pa.table(columns), tmp_path / "labels.parquet")
    dataset = pack(tmp_path / "labels.parquet", tmp_path / "out")
    assert dataset.manifest.classes == ["2", "10"]
    assert set(rejected(dataset)) == {"img/2.jpg", "img/3.jpg"}


def test_an_exported_table_keeps_its_keys(tmp_path, table):
    rows = [("=a.jpg", tmp_path / "img/0.jpg", "-1"), ("b\\.jpg", tmp_path / "img/1.jpg", "'tis")]
    exported = tmp_path / "export/clean.csv"
    write_csv(locate(exported), ("key", "path", "label"), [*rows, ("c.jpg", tmp_path / "img/2.jpg", "")])
    expected = {"=a.jpg": "-1", "b\\.jpg": "'tis"}
    assert labels_of(pack(exported, tmp_path / "out")) == expected
    assert read_labels(exported) == expected | {"c.jpg": None}


def test_a_runs_label_table_needs_its_column_named(tmp_path):
    columns = {
        "key": ["a.jpg"],
        "given_label": ["cat"],
        "suggested_label": ["dog"],
        "verdict": ["mislabeled"],
    }
    pq.write_table(pa.table(columns), tmp_path / "labels.parquet")
    with pytest.raises(WinnowError, match=r"given_label, suggested_label.*winnow export"):
        read_labels(tmp_path / "labels.parquet")


def test_a_file_that_is_not_parquet_is_named(tmp_path):
    with pytest.raises(WinnowError, match="cannot be read as Parquet"):
        read_labels(write_lines(tmp_path / "labels.parquet", ["path,label"]))


cells = st.text('ab0 ,;|"\té猫', max_size=6).map(lambda text: f"x{text}x")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    labels=st.dictionaries(cells, cells | st.sampled_from(["007", "NA", "null", "1.0", ""]), max_size=8),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    start=st.sampled_from(["", "\ufeff", "A title\n\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    step=st.sampled_from([1, -1]),
)
def test_any_written_table_reads_back(tmp_path_factory, labels, separator, line_end, start, quoting, step):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows(row[::step] for row in [("path", "label"), *labels.items()])
    file = write(tmp_path_factory.getbasetemp() / "any.csv", (start + text.getvalue()).encode())
    assert read_labels(file) == {key: label or None for key, label in labels.items()}
