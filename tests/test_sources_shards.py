import io
import json
import os
import tarfile

import pytest
from PIL import Image

from tests.miniatures import class_folders, encode, picture, pixels, rejected, shown_class, stored
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.packing.pack import pack


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def samples(numbers, stem="{}"):
    members = {}
    for number in numbers:
        members[f"{stem.format(number)}.jpg"] = picture(number % 3, number)
        members[f"{stem.format(number)}.cls"] = b"%d\n" % (number % 3)
    return members


def assert_labels_match(dataset, count):
    images = stored(dataset)
    assert len(images) == count
    assert all(shown_class(content) == int(label) for label, content in images.values())


@pytest.mark.parametrize("pattern", ["part-{00..02}.tar", "part-*.tar", ""])
def test_shards_are_indexed_where_they_are(tmp_path, pattern):
    long_name = "very/" * 40 + "long.name.{}"
    contents = [samples([0, 3, 6, 9], long_name), samples([1]), dict(sorted(samples([2, 5]).items()))]
    shards = [write_tar(tmp_path / f"shards/part-0{n}.tar", members) for n, members in enumerate(contents)]
    dataset = pack(f"{tmp_path}/shards/{pattern}", tmp_path / "out", short_side=16)
    assert [shard.name for shard in dataset.manifest.shards] == [str(shard) for shard in shards]
    assert not list((tmp_path / "out").glob("*.tar"))
    assert (dataset.manifest.short_side, dataset.manifest.root) == (None, None)
    assert_labels_match(dataset, 7)


def test_only_odd_members_are_copied(tmp_path):
    green = Image.fromarray(pixels(1))
    kept = {"a.png": encode(green, "PNG"), "b.webp": encode(green, "WEBP"), "c.input.JPEG": encode(green)}
    odd = {"d.gif": encode(green, "GIF"), "e.jpg": encode(green.convert("CMYK"))}
    odd["f.png"] = encode(green.convert("RGBA"), "PNG")
    members = {"a.txt": b"a caption", **kept, **odd, "g.jpg": b"<html>", "z.jpg": picture(0)}
    members |= {f"{stem}.cls": b"1" for stem in "abcdefgh"} | samples([0]) | {"._a.png": b"junk"}
    dataset = pack(write_tar(tmp_path / "one.tar", members), tmp_path / "out")
    assert_labels_match(dataset, 7)
    assert {key: stored(dataset)[key][1] for key in kept} == kept
    with tarfile.open(tmp_path / "out/train-000000.tar") as ours:
        assert len(ours.getnames()) == 2 * len(odd)
    reasons = {key: reason.partition(":")[0] for key, reason in rejected(dataset).items()}
    assert reasons == {
        "g.jpg": "HTML or XML, not an image",
        "h": "no image beside the label",
        "z.jpg": "no label in a .cls or .json member",
    }


def test_labels_from_json(tmp_path):
    members = {}
    for number in range(4):
        members[f"{number}.jpg"] = picture(0)
        record = {"label": number % 2, "kind": "ab"[number // 2], "real": "a"}
        members[f"{number}.json"] = json.dumps(record).encode()
    shard = write_tar(tmp_path / "one.tar", members)
    assert pack(shard, tmp_path / "usual").manifest.classes == ["0", "1"]
    chosen = pack(shard, tmp_path / "chosen", label_column="kind", truth_column="real").samples()
    assert (chosen.label.tolist(), chosen.truth.tolist()) == ([0, 0, 1, 1], [0] * 4)
    with pytest.raises(WinnowError, match="no label in the JSON field 'sort'"):
        pack(shard, tmp_path / "misspelt", label_column="sort")


def test_compressed_shards_are_repacked_and_nothing_is_extracted(tmp_path):
    shard = write_tar(tmp_path / "shards/one.tar.gz", samples(range(6), "../escaped{}"), "w:gz")
    dataset = pack(shard, tmp_path / "out")
    assert [shard.name for shard in dataset.manifest.shards] == ["train-000000.tar"]
    assert_labels_match(dataset, 6)
    assert not list(tmp_path.rglob("escaped*"))
    os.utime(shard, (0, 0))
    assert pack(shard, tmp_path / "out").manifest == dataset.manifest


def test_shard_names_give_the_splits_and_repeated_names_stay_apart(tmp_path):
    for name in ("pets-train-0", "pets-train-1", "pets-validation-0", "test/0"):
        write_tar(tmp_path / f"shards/{name}.tar", samples(range(3)))
    dataset = pack(tmp_path / "shards", tmp_path / "out")
    assert dataset.manifest.samples == {"train": 6, "val": 3, "test": 3}
    assert_labels_match(dataset, 12)


@pytest.mark.parametrize(("mode", "length"), [("w", 10), ("w", 700), ("w", 3072), ("w:gz", 1500)])
def test_a_cut_shard_is_named(tmp_path, mode, length):
    shard = write_tar(tmp_path / "one.tar", samples(range(6)), mode)
    os.truncate(shard, length)
    with pytest.raises(WinnowError, match=r"one\.tar is cut short"):
        pack(shard, tmp_path / "out")


def test_a_gap_in_the_pattern_is_named(tmp_path):
    write_tar(tmp_path / "0.tar", samples(range(3)))
    with pytest.raises(WinnowError, match=r"1\.tar does not exist"):
        pack(f"{tmp_path}/{{0..1}}.tar", tmp_path / "out")


def test_a_leftover_archive_does_not_hide_class_folders(tmp_path):
    source = class_folders(tmp_path / "photos", count=3)
    write_tar(source / "photos.tar", {"cat/0.jpg": picture(0)})
    assert pack(source, tmp_path / "out").manifest.classes == ["cat", "dog", "eel"]
