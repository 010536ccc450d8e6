"""Stand-ins for a large data set and for an epoch's scores on it, which take seconds to make."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.photographs import PACKED_SIZES, generate_photographs, link_class_folders
from winnow.data_pipelines.index import INDEX_FILE, MANIFEST_FILE
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.tables import read_parquet, write_parquet
from winnow.trainer.runs.folder import write_json
from winnow.trainer.samples.table import SampleTable

_STORED = 1000


def packed_set(scratch: Path, samples: int) -> Path:
    """A packed set whose rows point at a thousand stored images."""
    images = generate_photographs(scratch / "generated", PACKED_SIZES)
    dataset = pack(link_class_folders(images[:20], scratch / "source", _STORED), scratch / "packed")
    rows = np.arange(samples)
    index = read_parquet(dataset.folder / INDEX_FILE).take(rows % _STORED)
    keys = pa.array([f"images/{row % 10}/{row}.jpg" for row in rows])
    write_parquet(dataset.folder / INDEX_FILE, index.set_column(0, "key", keys))
    manifest = dataset.manifest.model_copy(update={"samples": {"train": samples}})
    write_json(dataset.folder / MANIFEST_FILE, manifest)
    return scratch / "packed"


def add_news(table: SampleTable) -> None:
    """An epoch's scores with 40% wrong labels. A few are worked out for each label, and repeated."""
    classes = table.class_count
    kinds = max(4, 20_000 // classes)
    labels = torch.arange(kinds * classes) % classes
    truth = torch.where(torch.rand(len(labels)) < 0.4, torch.randint(classes, labels.shape), labels)
    logits = torch.randn(len(labels), classes)
    logits[torch.arange(len(labels)), truth] += 8
    small = SampleTable(labels, classes)
    small.record(torch.arange(len(labels)), torch.ones_like(labels, dtype=torch.bool), logits)
    copies = torch.randint(kinds, (len(table),)) * classes + table.labels.cpu()
    for name, news in table.news.state_dict().items():
        news[:-1].copy_(small.news.get_buffer(name)[copies])
