import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.miniatures import class_folders, picture, rejected, shown_class, stored, write
from tests.servers import library
from winnow.data_pipelines import storage
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.packing import pack as packing
from winnow.data_pipelines.packing.pack import pack

# Without a `__main__` guard, as users' scripts are.
SCRIPT = """
import os, signal, sys
from winnow.data_pipelines.packing import pack as packing

source, out, last_shard = sys.argv[1:]
write_file = packing.write_file

def write_or_die(path, content):
    print(path.name, flush=True)
    write_file(path, content)
    if path.name == last_shard:
        os.kill(os.getpid(), signal.SIGKILL)

packing.write_file = write_or_die
packing.SHARD_SAMPLES = 8
packing.pack(source, out)
assert "torch" not in sys.modules
"""


def start_pack(source, out, dies_after=""):
    command = [sys.executable, "-c", SCRIPT, source, out, dies_after]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1])


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_SAMPLES", 8)
    return class_folders(tmp_path / "photos")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_shards_are_shuffled_and_do_not_depend_on_the_workers(tmp_path, source):
    dataset = pack(source, tmp_path / "one", workers=1)
    pack(source, tmp_path / "three", workers=3)
    assert contents(tmp_path / "one") == contents(tmp_path / "three")
    samples = dataset.samples()
    assert np.count_nonzero(np.diff(samples.label)) > 10
    assert np.array_equal(np.lexsort((samples.offset, samples.shard)), samples.id)
    assert all(content == (source / key).read_bytes() for key, (_, content) in stored(dataset).items())


@pytest.mark.filterwarnings("ignore")
def test_webdataset_and_dali_open_our_shards(tmp_path, source):
    dataset = pack(source, tmp_path / "out")
    shards = [str(tmp_path / "out" / shard.name) for shard in dataset.manifest.shards]
    labels = dataset.samples().label.tolist()
    read = list(library("webdataset").WebDataset(shards, shardshuffle=False))
    assert (
        [shown_class(sample["jpg"]) for sample in read] == [int(sample["cls"]) for sample in read] == labels
    )

    dali = library("nvidia.dali")
    with dali.Pipeline(len(labels), 1, device_id=None) as pipeline:
        pipeline.set_outputs(*dali.fn.readers.webdataset(paths=shards, ext=["jpg", "cls"]))
    images, classes = ([np.array(item).tobytes() for item in output] for output in pipeline.run())
    assert list(map(shown_class, images)) == list(map(int, classes)) == labels


@pytest.mark.parametrize(("short_side", "recorded", "size"), [(20, 20, (24, 20)), (40, None, (48, 40))])
def test_the_short_side_is_recorded_only_if_it_shrank_something(tmp_path, source, short_side, recorded, size):
    dataset = pack(source, tmp_path / "out", short_side=short_side)
    assert dataset.manifest.short_side == recorded
    assert set(zip(dataset.samples().width, dataset.samples().height, strict=True)) == {size}


def test_packing_again_reads_no_image(tmp_path, source, monkeypatch):
    first = pack(source, tmp_path / "out")
    monkeypatch.setattr("winnow.data_pipelines.packing.shard_writer._read", None)
    assert pack(source, tmp_path / "out").manifest == first.manifest


def test_a_copy_of_the_source_is_the_same_source(tmp_path, source):
    write(source / "cat/bad.jpg", b"not an image")
    first = pack(source, tmp_path / "out")
    copy = shutil.copytree(source, tmp_path / "copy")
    os.utime(copy / "cat/0.jpg", (0, 0))
    assert pack(copy, tmp_path / "out").manifest == first.manifest


def edit_keeping_size(source):
    image = source / "cat/0.jpg"
    image.write_bytes(image.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    os.utime(image, (0, 0))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda source: write(source / "cat/new.jpg", picture(0)), {}),
        (lambda source: (source / "cat/0.jpg").unlink(), {}),
        (lambda source: (source / "cat/0.jpg").rename(source / "dog/0.jpg"), {}),
        (edit_keeping_size, {}),
        (lambda source: None, {"short_side": 32}),
    ],
)
def test_a_changed_source_is_refused(tmp_path, source, change, options):
    pack(source, tmp_path / "out")
    before = contents(tmp_path / "out")
    change(source)
    with pytest.raises(WinnowError, match="Nothing was overwritten"):
        pack(source, tmp_path / "out", **options)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["thesis.txt", "train-000000.tar", "dataset.json"])
def test_other_peoples_files_are_refused(tmp_path, source, name):
    write(tmp_path / "out" / name, b"{}")
    with pytest.raises(WinnowError, match=name):
        pack(source, tmp_path / "out")
    assert contents(tmp_path / "out") == {name: b"{}"}


def test_a_packed_data_set_is_no_source(tmp_path, source):
    pack(source, tmp_path / "out")
    with pytest.raises(WinnowError, match="packed already"):
        pack(tmp_path / "out", tmp_path / "again")


def test_a_killed_pack_resumes_after_its_last_whole_shard(tmp_path, source):
    out = tmp_path / "out"
    with start_pack(source, out, dies_after="train-000002.tar") as killed:
        assert killed.wait() == -signal.SIGKILL
    with pytest.raises(WinnowError, match="not a packed data set"):
        Dataset(out)
    written = start_pack(source, out).communicate()[0].split()
    assert written == ["train-000002.tar", "train-000003.tar", "dataset.json"]
    pack(source, tmp_path / "unbroken")
    assert contents(out) == contents(tmp_path / "unbroken")


def test_a_killed_pack_of_a_source_that_then_changed_starts_afresh(tmp_path, source):
    start_pack(source, tmp_path / "out", dies_after="train-000003.tar").communicate()
    shutil.rmtree(source / "cat")
    pack(source, tmp_path / "out")
    pack(source, tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_one_of_several_ranks_packs(tmp_path, source):
    ranks = [start_pack(source, tmp_path / "out") for _ in range(3)]
    written = sorted(len(rank.communicate()[0].split()) for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert written == [0, 0, 5]


def test_a_pack_with_no_decodable_image_fails_and_can_be_retried(tmp_path, source):
    for image in source.rglob("*.jpg"):
        image.write_bytes(image.read_bytes()[:-100])
    with pytest.raises(WinnowError, match=r"no usable labelled images.*truncated"):
        pack(source, tmp_path / "out")
    assert not (tmp_path / "out/dataset.json").exists()
    assert pack(class_folders(source), tmp_path / "out").manifest.samples == {"train": 30}


def test_an_object_store_takes_the_output(tmp_path, source, monkeypatch):
    monkeypatch.setitem(storage._CLIENTS, "memory", "fsspec")
    url = f"memory://{tmp_path.name}/out"
    remote, local = pack(source, url), pack(source, tmp_path / "out")
    assert remote.manifest == local.manifest == pack(source, url).manifest
    assert stored(remote) == stored(local)
    assert not (remote.folder / ".packing").exists()


def test_a_large_file_of_another_kind_is_not_read(tmp_path, source):
    os.truncate(write(source / "cat/holiday.mp4", b""), 2**40)
    assert rejected(pack(source, tmp_path / "out")) == {"cat/holiday.mp4": "not an image"}


def test_the_command(tmp_path, source):
    write(source / "cat/empty.jpg", b"")
    command = [sys.executable, "-m", "winnow", "pack", source, "--test", source, "--out", tmp_path / "out"]
    printed = subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[1]
    )
    assert "30 train, 30 test images of 3 classes" in printed.stdout
    assert "Rejected inputs: 2" in printed.stdout


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    files=st.dictionaries(
        st.text("aB1 .,?=é猫'\"", max_size=6),
        st.tuples(st.integers(0, 2), st.sampled_from(["JPEG", "PNG", "BMP", None]), st.integers(1, 60)),
        max_size=12,
    ),
    shard_bytes=st.integers(1, 9000),
    short_side=st.sampled_from([0, 1, 16]),
)
def test_every_file_is_read_back_or_rejected(tmp_path_factory, files, shard_bytes, short_side):
    folder = tmp_path_factory.mktemp("any")
    source = class_folders(folder / "photos", "012", 3)
    good, bad = {f"{label}/{label}.jpg" for label in range(3)}, set()
    for name, (label, format, width) in files.items():
        key = f"{label}/x{name}"
        write(source / key, picture(label, size=(width, 30), format=format) if format else b"junk")
        (good if format else bad).add(key)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "SHARD_BYTES", shard_bytes)
        dataset = pack(source, folder / "out", short_side=short_side)
    images = stored(dataset)
    assert (set(images), set(rejected(dataset))) == (good, bad)
    assert all(int(key[0]) == int(label) == shown_class(content) for key, (label, content) in images.items())
