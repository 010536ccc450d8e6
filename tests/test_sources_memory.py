import io

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tests.miniatures import class_folders, picture, pixels, shown_class, stored
from tests.servers import library
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.packing.pack import pack

PETS = ["cat", "dog", "eel"]
LABELS = [number % 3 for number in range(6)]
NAMES = [PETS[label] for label in LABELS]
PATHS = [f"photos/{name}/{number}.jpg" for number, name in enumerate(NAMES)]
ARRAYS = [pixels(label, number) for number, label in enumerate(LABELS)]
TENSOR = torch.from_numpy(np.stack(ARRAYS)).permute(0, 3, 1, 2)


class Items(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        return self.items[at]


def frame(**columns):
    return library("pandas").DataFrame(columns)


def hub(images):
    datasets = library("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=PETS))
    return datasets.Dataset.from_dict({"image": images, "label": LABELS}, features)


SOURCES = {
    "pandas paths": lambda: frame(path=PATHS, label=NAMES).astype({"label": "category"})[::-1],
    "pandas index": lambda: frame(id=range(6), label=LABELS).set_index("id"),
    "pandas images": lambda: frame(picture=list(map(Image.fromarray, ARRAYS)), label=NAMES),
    "arrow paths": lambda: pa.table({"path": PATHS, "label": LABELS}),
    "arrow bytes": lambda: pa.table({"image": list(map(picture, LABELS, range(6))), "label": NAMES}),
    "hub images": lambda: hub(list(map(Image.fromarray, ARRAYS))).select([5, 3, 4, 0, 1, 2]),
    "hub paths": lambda: hub(PATHS).with_format("torch"),
    "bytes tensors": lambda: TensorDataset(TENSOR, torch.tensor(LABELS)),
    "normalised tensors": lambda: TensorDataset((TENSOR / 255 - 0.45) / 0.22, torch.tensor(LABELS)),
    "dicts": lambda: Items(
        {"pixels": array / 255, "target": name} for array, name in zip(ARRAYS, NAMES, strict=True)
    ),
    "image folder": lambda: Subset(ImageFolder("photos", transforms.Grayscale()), [5, 4, 3, 2, 1, 0]),
}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    class_folders(tmp_path / "photos", count=6)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", SOURCES)
def test_data_in_memory_is_packed_and_known_again(name):
    dataset = pack(SOURCES[name](), "out")
    images = stored(dataset)
    assert len(images) == 6
    assert all(
        label in (PETS[shown_class(content)], str(shown_class(content))) for label, content in images.values()
    )
    assert pack(SOURCES[name](), "out").manifest == dataset.manifest


def test_floats_from_0_to_1_keep_their_look():
    dataset = pack(TensorDataset(TENSOR / 255, torch.tensor(LABELS)), "out")
    assert dataset.manifest.pixel_scale == (0, 1)
    assert np.abs(np.asarray(Image.open(io.BytesIO(stored(dataset)["4"][1])), int) - ARRAYS[4]).mean() < 3


def test_other_pixels_are_another_source():
    pack(TensorDataset(TENSOR, torch.tensor(LABELS)), "out")
    with pytest.raises(WinnowError, match="has changed"):
        pack(TensorDataset(TENSOR.flip(3), torch.tensor(LABELS)), "out")


def test_splits_and_other_columns():
    data = hub(PATHS).add_column("age", list(range(6)))
    dataset = pack(library("datasets").DatasetDict(train=data, validation=data.select([4])), "out")
    assert dataset.manifest.samples == {"train": 6, "val": 1}
    assert dataset.columns()["age"][6].as_py() == 4


def test_torch_datasets_by_split():
    data = TensorDataset(TENSOR, torch.tensor(LABELS))
    assert list(stored(pack({"train": data, "test": Subset(data, [4])}, "out"), "test")) == ["test/0"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "NoneType.*pandas or Arrow table.*Hugging Face.*torch Dataset"),
        (np.stack(ARRAYS), "ndarray.*pandas"),
        (DataLoader(Items([1])), "DataLoader.*torch Dataset"),
        (Items(ARRAYS), r"item 0 is a ndarray, where \(image, label\)"),
        (Items([(np.zeros(9), 0)]), r"item 0: the image is an array of shape \(9,\)"),
        (Items([(ARRAYS[0], torch.tensor([0, 1]))]), r"item 0: the label is \[0, 1\]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_named(data, message):
    with pytest.raises(WinnowError, match=message):
        pack(data, "out")
