"""Miniature copies of the public data sets. Each function builds one in a folder and returns its SOURCE.

Every image's colour tells its class, so that a test can check that images and labels stayed together.
"""

import csv
import io
import pickle
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

from winnow.data_pipelines.loading.reader import ShardReader

COLOURS = [(220, 30, 30), (30, 220, 30), (30, 30, 220)]
TRAIN = 30
TEST = 9


def pixels(label, seed=0, size=(48, 40)):
    noise = np.random.default_rng(seed).integers(-20, 20, (size[1], size[0], 1))
    return (noise + COLOURS[label]).astype(np.uint8)


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def picture(label, seed=0, size=(48, 40), format="JPEG"):
    return encode(Image.fromarray(pixels(label, seed, size)), format)


def shown_class(content):
    return int(np.asarray(Image.open(io.BytesIO(content)).convert("RGB")).mean(axis=(0, 1)).argmax())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_lines(path, lines):
    return write(path, "\n".join(lines).encode())


def class_folders(folder, classes=("cat", "dog", "eel"), count=TRAIN):
    for number in range(count):
        label = number % len(classes)
        write(folder / classes[label] / f"{number}.jpg", picture(label, number))
    return folder


def _samples():
    """Each image's number, class and whether it is for training."""
    return [(number, number % 3, number < TRAIN) for number in range(TRAIN + TEST)]


def clothing1m(folder: Path, images="images"):
    write_lines(folder / "category_names_eng.txt", ["T-Shirt", "Shirt", "Knitwear"])
    counts = {"noisy_train": TRAIN, "clean_train": 12, "clean_val": 6, "clean_test": TEST}
    labels = {"noisy": [], "clean": []}
    for position, (split, count) in enumerate(counts.items()):
        names = [f"{number % 10}/{position}0/{number},77.jpg" for number in range(count)]
        write_lines(folder / f"{split}_key_list.txt", [f"images/{name}" for name in names])
        for number, name in enumerate(names):
            write(folder / images / name, picture(number % 3, 100 * position + number))
            if split == "noisy_train":
                labels["noisy"].append(f"images/{name} {number % 3}")
            else:
                labels["clean"].append(f"images/{name} {number % 3}")
                labels["noisy"].append(f"images/{name} {(number + 1) % 3}")
    for kind, lines in labels.items():
        write_lines(folder / f"{kind}_label_kv.txt", lines)
    return folder


def food101n(folder: Path):
    classes = ["apple_pie", "baklava", "churros"]
    release, food101 = folder / "Food-101N_release", folder / "food-101"
    train, test = [], []
    for number, label, is_train in _samples():
        name = f"{classes[label]}/{number:x}"
        write((release if is_train else food101) / f"images/{name}.jpg", picture(label, number))
        (train if is_train else test).append(name)
    write_lines(release / "meta/classes.txt", ["class_name", *classes])
    write_lines(release / "meta/imagelist.tsv", ["class_name/key", *(f"{name}.jpg" for name in train)])
    header = "class_name/key\tverification_label"
    write_lines(release / "meta/verified_train.tsv", [header, *(f"{name}.jpg\t1" for name in train[:8])])
    wrong = [*train[8:11], "baklava/absent"]
    write_lines(release / "meta/verified_val.tsv", [header, *(f"{name}.jpg\t0" for name in wrong)])
    write_lines(food101 / "meta/test.txt", test)
    return folder


def webfg(folder: Path):
    classes = ["Black Tern", "Blue Jay", "House Wren"]
    class_folders(folder / "web-bird/train", classes)
    class_folders(folder / "web-bird/val", classes, TEST)
    return folder / "web-bird"


def cub(folder: Path):
    root = folder / "CUB_200_2011"
    classes = ["001.Albatross", "002.Auklet", "003.Blackbird"]
    for number, label, _ in _samples():
        write(root / f"images/{classes[label]}/{number}.jpg", picture(label, number))
    write_lines(root / "classes.txt", [f"{n + 1} {name}" for n, name in enumerate(classes)])
    write_lines(root / "images.txt", [f"{n + 1} {classes[label]}/{n}.jpg" for n, label, _ in _samples()])
    write_lines(root / "image_class_labels.txt", [f"{n + 1} {label + 1}" for n, label, _ in _samples()[::-1]])
    write_lines(root / "train_test_split.txt", [f"{n + 1} {int(is_train)}" for n, _, is_train in _samples()])
    return folder


def dogs(folder: Path):
    classes = ["n02085620-Chihuahua", "n02110958-pug", "n02088364-beagle"]
    for split in ("train", "test"):
        rows = [(n, label) for n, label, is_train in _samples() if is_train == (split == "train")]
        for number, label in rows:
            write(folder / f"Images/{classes[label]}/{number}.jpg", picture(label, number))
        names = np.array([[f"{classes[label]}/{number}"] for number, label in rows], dtype=object)
        labels = [[label + 1] for _, label in rows]
        savemat(folder / f"{split}_list.mat", {"annotation_list": names, "labels": labels})
    return folder


def cars(folder: Path, devkit=False):
    classes = np.array(["Audi R8 Coupe 2012", "Ram C/V Cargo Van Minivan 2012", "Volvo 240"], dtype=object)
    box = ["bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2"]

    def records(rows, fields):
        return np.array(rows, dtype=[(field, object) for field in fields])

    if not devkit:
        rows = [
            (f"car_ims/{n:06d}.jpg", 1, 1, 9, 9, label + 1, int(not train)) for n, label, train in _samples()
        ]
        for number, label, _ in _samples():
            write(folder / rows[number][0], picture(label, number))
        annotations = records(rows, ["relative_im_path", *box, "class", "test"])
        savemat(folder / "cars_annos.mat", {"annotations": annotations, "class_names": classes})
        return folder
    (folder / "devkit").mkdir(parents=True)
    savemat(folder / "devkit/cars_meta.mat", {"class_names": classes})
    files = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    for split, count in (("train", TRAIN), ("test", TEST)):
        rows = [(1, 1, 9, 9, number % 3 + 1, f"{number:05d}.jpg") for number in range(count)]
        for number, row in enumerate(rows):
            write(folder / f"cars_{split}" / row[-1], picture(number % 3, number))
        savemat(folder / files[split], {"annotations": records(rows, [*box, "class", "fname"])})
    return folder


def aircraft(folder: Path):
    root = folder / "fgvc-aircraft-2013b/data"
    classes = ["707-320", "Cessna 172", "F/A-18"]
    for number, label, _ in _samples():
        write(root / f"images/{number:07d}.jpg", picture(label, number))
    write_lines(root / "variants.txt", classes)
    for name, wanted in (("trainval", True), ("test", False)):
        lines = [f"{n:07d} {classes[label]}" for n, label, is_train in _samples() if is_train == wanted]
        write_lines(root / f"images_variant_{name}.txt", lines)
    return folder


def _cifar_batch(path, field, numbers, classes):
    labels = [number % classes for number in numbers]
    data = np.stack([pixels(n % classes % 3, n, (32, 32)).transpose(2, 0, 1).ravel() for n in numbers])
    write(path, pickle.dumps({field: labels, "data": data}, protocol=4))


def cifar10(folder: Path):
    root = folder / "cifar-10-batches-py"
    names = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    write(root / "batches.meta", pickle.dumps({"label_names": names}))
    for batch in range(5):
        _cifar_batch(root / f"data_batch_{batch + 1}", "labels", range(6 * batch, 6 * batch + 6), 10)
    _cifar_batch(root / "test_batch", "labels", range(100, 110), 10)
    return folder


def cifar100(folder: Path):
    """All hundred classes, since the open-set recipes hold twenty of them out."""
    root = folder / "cifar-100-python"
    write(root / "meta", pickle.dumps({"fine_label_names": [f"thing_{number}" for number in range(100)]}))
    _cifar_batch(root / "train", "fine_labels", range(100), 100)
    _cifar_batch(root / "test", "fine_labels", range(100, 200, 10), 100)
    return folder


def stored(dataset, split=None):
    """Each key's class name and stored bytes, read as training reads them."""
    samples = dataset.samples(split)
    reader = ShardReader(dataset)
    reader.check_shards(samples)
    keys = dataset.keys.take(samples.id).to_pylist()
    rows = zip(keys, samples.label, reader.read(samples), strict=True)
    return {key: (dataset.manifest.classes[label], bytes(image)) for key, label, image in rows}


def rejected(dataset):
    with (dataset.folder / "rejected.csv").open(encoding="utf-8", newline="") as file:
        return {row["key"]: row["reason"] for row in csv.DictReader(file)}
