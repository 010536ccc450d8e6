"""Small inputs that would take much memory or time, and damage to a packed data set."""

import io
import json
import subprocess
import sys
import tarfile

import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.miniatures import class_folders, encode, picture, rejected, write
from tests.tiny import ROOT
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.sources.base import Spool
from winnow.trainer.recipes.loading import load_recipe

PEAK_OF_A_PACK = """
import re, sys, winnow
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
pack, before = winnow.pack, peak()
assert pack(*sys.argv[1:], workers=8).manifest.samples == {"train": 68}
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_huge_images_are_decoded_one_at_a_time_and_never_copied(tmp_path):
    source = class_folders(tmp_path / "in", count=59)
    huge = encode(Image.new("1", (9000, 9000)), "PNG")
    for number, name in enumerate(("cat", "dog", "eel") * 3):  # more than there are threads
        write(source / name / f"huge{number}.png", huge)
    command = [sys.executable, "-c", PEAK_OF_A_PACK, source, tmp_path / "out"]
    # Decoded, one takes 81 MB, and 324 MB as RGB.
    assert int(subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout) < 400


@pytest.mark.parametrize("name", ["film.mp4", "film.jpg"])
def test_a_member_that_is_no_image_is_not_read(tmp_path, monkeypatch, name):
    members = {name: b"\0\0\0\x18ftypisom" + bytes(1 << 20), "film.cls": b"0"}
    members |= {f"{n}.jpg": picture(n % 2) for n in range(4)} | {
        f"{n}.cls": b"%d" % (n % 2) for n in range(4)
    }
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        for member, content in members.items():
            header = tarfile.TarInfo(member)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    sizes, keep = [], Spool.keep
    monkeypatch.setattr(
        Spool, "keep", lambda spool, content: sizes.append(len(content)) or keep(spool, content)
    )
    assert rejected(pack(tmp_path / "a.tar.gz", tmp_path / "out")) == {name: "not an image"}
    assert len(sizes) == 4 and max(sizes) < 10_000


def test_links_that_multiply_are_refused(tmp_path):
    source = class_folders(tmp_path / "in", count=3)
    folder = source / "cat"
    for level in range(24):
        (inner := tmp_path / f"level{level}").mkdir()
        for name in "ab":
            (folder / name).symlink_to(inner)
        folder = inner
    with pytest.raises(WinnowError, match="more than 16 ways"):
        pack(source, tmp_path / "out")


def test_a_recipe_that_is_extended_many_ways_is_read_once(tmp_path):
    write(tmp_path / "0.json", b'{"extends": "cub_snscl.json", "seed": 7}')
    for level in range(1, 31):
        write(tmp_path / f"{level}.json", json.dumps({"extends": [f"{level - 1}.json"] * 2}).encode())
    assert load_recipe(tmp_path / "30.json").seed == 7


@pytest.mark.parametrize("depth", [500, 100_000])
def test_deep_nesting_gets_a_sentence(tmp_path, depth):
    text = '{"deepspeed":' * depth + "1" + "}" * depth
    for arguments in (
        [write(tmp_path / "r.json", text.encode())],
        [None, {"deepspeed": text}],
        [None, {"a." * depth: 1}],
    ):
        with pytest.raises(WinnowError, match="nested more than"):
            load_recipe(*arguments)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_flipped_bit_in_the_index_is_named_or_harmless(tmp_path, has_checksum):
    def opened():
        dataset = Dataset(tmp_path / "out")
        return (
            dataset.samples().label.tolist(),
            dataset.keys.to_pylist(),
            dataset.samples("train").id.tolist(),
        )

    index = pack(class_folders(tmp_path / "in"), tmp_path / "out").folder / "index.parquet"
    if not has_checksum:  # as 0.1.0 wrote it
        pq.write_table(pq.read_table(str(index)), str(index), compression="zstd")
    content, expected, named = index.read_bytes(), opened(), 0
    for at in range(0, len(content), 23):
        index.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        try:
            assert opened() == expected
        except WinnowError as error:
            named += "index.parquet is missing or damaged" in str(error)
    assert named > (0.95 if has_checksum else 0.2) * len(content) / 23
