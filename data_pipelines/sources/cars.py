"""Stanford Cars, in either of its two layouts."""

from collections.abc import Iterator
from pathlib import Path

from winnow.data_pipelines.index import Split
from winnow.data_pipelines.sources.base import Entry, Source, find_folder, image_entries, look_up, numbered
from winnow.data_pipelines.sources.matlab import read_variable

_DEVKIT_LABELS: dict[Split, str] = {
    "train": "devkit/cars_train_annos.mat",
    "test": "cars_test_annos_withlabels.mat",
}


def read(source: Path) -> Source | None:
    single = find_folder(source, "cars_annos.mat", "stanford_cars")
    devkit = find_folder(source, "devkit/cars_meta.mat", "stanford_cars")
    if (root := devkit or single) is None:
        return None
    classes_file = root / ("devkit/cars_meta.mat" if devkit else "cars_annos.mat")
    classes = read_variable(classes_file, "class_names")
    by_number = numbered(classes, first=1)

    def entries() -> Iterator[Entry]:
        if devkit:
            for split, labels_name in _DEVKIT_LABELS.items():
                entry = image_entries(source, root / f"cars_{split}")
                for *_, label, name in read_variable(root / labels_name, "annotations"):
                    yield entry(name, look_up(by_number, label, classes_file), split)
        else:
            entry = image_entries(source, root / "car_ims")
            for name, *_, label, is_test in read_variable(classes_file, "annotations"):
                label = look_up(by_number, label, classes_file)
                yield entry(name.removeprefix("car_ims/"), label, "test" if is_test else "train")

    return Source(str(source), lambda _: entries(), classes)
