"""Generated JPEGs and large stand-in data sets, so that speed can be measured on any machine.

A function whose first argument is `out` fills that folder, for `Bench.made`.
"""

import json
import random
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.bench import Bench
from winnow.data_pipelines.index import INDEX_FILE, MANIFEST_FILE
from winnow.data_pipelines.storage import locate
from winnow.data_pipelines.tables import write_parquet

# Web thumbnails, product shots and camera files, in rough proportion.
CAMERA_SIZES = [(500, 375), (375, 500), (640, 480), (800, 800), (1024, 768), (2048, 1536)]
STORED_SIZES = [(341, 256), (256, 341), (256, 256), (384, 256)]  # as `pack` stores photographs
_DISTINCT, _CLASSES = 24, 10

_Sizes = Sequence[tuple[int, int]]
AS_CLASSES = "--labels-from=folders"  # or `pack` would refuse folders that hold copies of each other


def class_folders(bench: Bench, count: int, sizes: _Sizes = STORED_SIZES) -> Path:
    return bench.made(_link_into_classes, str(bench.made(_draw, sizes)), count)


def packed(bench: Bench, count: int) -> Path:
    return bench.winnow("pack", class_folders(bench, count), AS_CLASSES).path


def _draw(out: Path, sizes: _Sizes) -> None:
    """Noise at several scales, which compresses about as photographs do."""
    for number in range(_DISTINCT):
        width, height = sizes[number % len(sizes)]
        noise = random.Random(number)
        image = Image.new("RGB", (width, height))
        for coarseness, share in ((64, 1.0), (12, 0.3), (2, 0.08)):
            size = (width // coarseness, height // coarseness)
            layer = Image.frombytes("RGB", size, noise.randbytes(3 * size[0] * size[1]))
            image = Image.blend(image, layer.resize(image.size, Image.Resampling.BILINEAR), share)
        image.save(out / f"{number}.jpg", quality=90)


def _link_into_classes(out: Path, drawn: str, count: int) -> None:
    for number in range(count):
        link = out / f"class{number % _CLASSES}" / f"{number}.jpg"
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(Path(drawn, f"{number % _DISTINCT}.jpg"))


def enlarged_dataset(out: Path, dataset: Path, count: int) -> None:
    """A packed training set of `count` rows, which point at the images of a small one."""
    shutil.copytree(dataset, out, dirs_exist_ok=True)
    index = pq.read_table(dataset / INDEX_FILE)
    keys = index["key"].to_pylist() + [f"copies/{row}.jpg" for row in range(len(index), count)]
    write_parquet(locate(out / INDEX_FILE), _repeated(index, count, key=keys))
    _update_json(out / MANIFEST_FILE, samples={"train": count})


def copy_enlarged_run(run: Path, dataset: Path, out: Path) -> None:
    """A finished run's folder as if it had trained on `dataset`, the enlarged form of its own data."""
    shutil.copytree(run, out)
    keys = pq.read_table(dataset / INDEX_FILE)["key"]
    count, labels = len(keys), pq.read_table(run / "labels.parquet")
    labels = _repeated(labels, count, key=keys, sample_id=np.arange(count))
    write_parquet(locate(out / "labels.parquet"), labels)
    verdicts = dict.fromkeys(json.loads((run / "summary.json").read_text())["verdicts"], 0)
    verdicts |= {each["values"]: each["counts"] for each in labels["verdict"].value_counts().to_pylist()}
    _update_json(out / "summary.json", samples=count, verdicts=verdicts)
    _update_json(out / "run.json", dataset=str(dataset))


def _repeated(table: pa.Table, count: int, **replaced: object) -> pa.Table:
    table = table.take(np.arange(count) % len(table))
    return pa.table({name: table[name] for name in table.column_names} | replaced, table.schema)


def _update_json(file: Path, **changes: object) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
