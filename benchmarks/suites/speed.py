"""Winnow's commands beside stock scripts. The two take turns, and no timing is ever reused."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import datasets, generated, reading
from benchmarks.baselines import faster_precision, model_flags, printed, run_stock
from benchmarks.bench import TINY_MODEL, Bench
from benchmarks.machine import ON_GPU
from benchmarks.processes import Finished, run_python, run_winnow, set_flags
from benchmarks.tables import Table, median_and_range
from winnow import Dataset
from winnow.trainer.runs.folder import RunFolder

_STEPS_AN_EPOCH = 100 if ON_GPU else 20
_EPOCHS = 3  # the first warms caches and compiles
_DEFAULT_EPOCHS = 12
_TRAINING = {
    "model.name": "resnet50.tv_in1k" if ON_GPU else "resnet18.tv_in1k",
    "model.pretrained": True,
    "data.image_size": 224 if ON_GPU else 128,
    "batch_size": 256 if ON_GPU else 32,
    "epochs": _EPOCHS,
    "warmup_epochs": 0,  # warm-up is plain training, which would hide a method's cost
    "optimizer.lr": 0.001,
    "runtime.compile": "default" if ON_GPU else "off",
}
_LOADERS = {"torchvision": "Stock PyTorch", "timm": "Stock PyTorch with timm's loader"}
_METHODS = ("ce", "ce+snscl", "auto")


def training(bench: Bench) -> Table:
    settings = bench.training_settings(_TRAINING)
    model, size, batch = settings["model.name"], int(settings["data.image_size"]), int(settings["batch_size"])
    count = _STEPS_AN_EPOCH * batch
    folders, packed = generated.class_folders(bench, count), generated.packed(bench, count)
    flags = [*model_flags(model, size, True), f"--batch-size={batch}", f"--epochs={settings['epochs']}"]
    flags += [f"--compile={settings['runtime.compile']}"]
    flags += ["--pretrained"] if str(settings["model.pretrained"]).lower() == "true" else []

    starts: dict[str, list[tuple[float, list[float]]]] = defaultdict(list)
    for _ in range(bench.repeats):
        for loader, name in _LOADERS.items():
            finished = run_stock("train", folders, f"--loader={loader}", *flags)
            starts[name].append((finished.seconds, json.loads(printed(finished, "epoch seconds"))))
        for method in bench.size(_METHODS, ("auto",)):
            with bench.scratch() as out:
                chosen = set_flags(settings | {"method": method})
                finished = run_winnow("train", "--data", packed, "--out", out, *chosen)
                epochs = [epoch.seconds for epoch in RunFolder(out).read_metrics()]
            starts[f"`{method}`"].append((finished.seconds, epochs))

    header = ["Program", "Images/s in an epoch", "Seconds outside the epochs"]
    header += [f"Images/s of a whole {_DEFAULT_EPOCHS}-epoch run"]
    note = (
        f"`{model}` at {size} px; epochs of {_STEPS_AN_EPOCH} steps of {batch} images. "
        f"The stock scripts ran in {faster_precision(model, size, True)}."
    )
    return Table(header, [[name, *_training_speeds(count, found)] for name, found in starts.items()], note)


def _training_speeds(images: int, starts: list[tuple[float, list[float]]]) -> list[str]:
    """Each start is the whole command's seconds, and those of each of its epochs."""
    timed = [seconds for _, epochs in starts for seconds in epochs[1:]]
    epoch = statistics.median(timed)
    other = statistics.median(whole - len(epochs) * statistics.median(epochs[1:]) for whole, epochs in starts)
    overall = _DEFAULT_EPOCHS * images / (other + _DEFAULT_EPOCHS * epoch)
    return [median_and_range([images / seconds for seconds in timed]), f"{other:.1f}", f"{overall:,.1f}"]


def inference(bench: Bench) -> Table:
    grocery = datasets.source(bench, "grocery81")
    # With no test split, so that every program reads the same images.
    sizes = bench.size([(100, 10), (5000, 81)], [(30, 3)])  # photographs, and their classes
    sources = [bench.made(datasets.link_splits_together, grocery, *size) for size in sizes]
    # Really trained, because `predict` takes longer over the images that its model is unsure of.
    few = bench.made(datasets.link_first_images, grocery / "train", *bench.size((10, 81), (5, 3)))
    trained = bench.train(few, {"epochs": 1})
    model = trained.folder.read_info()
    predictor = [*model_flags(model.model_name, model.image_size), f"--weights={trained.folder.model}"]
    predictor += [f"--classes={len(model.classes)}"]

    seconds: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for source in sources * bench.repeats:
        with bench.scratch() as out:
            turn = {
                "`winnow predict`": run_winnow("predict", trained.path, source, "--out", out / "ours.csv"),
                "torchvision and timm": run_stock("infer", source, out / "stock.csv", *predictor),
                "`winnow audit`": run_winnow("audit", "--data", source, "--out", out / "audit"),
            }
            backbone = RunFolder(out / "audit").read_info()
            auditor = [*model_flags(backbone.model_name, backbone.image_size), "--pretrained"]
            turn["torchvision, timm and cleanlab"] = run_stock("infer", source, out / "stock.csv", *auditor)
        for name, finished in turn.items():
            seconds[name][source].append(finished.seconds)

    header = ["Program", *(f"Seconds for {_count_images(source):,} photographs" for source in sources)]
    rows = [[name, *map(median_and_range, found.values())] for name, found in seconds.items()]
    predicting, auditing = (
        f"`{info.model_name}` at {info.image_size} px (the script in "
        f"{faster_precision(info.model_name, info.image_size, False)})"
        for info in (model, backbone)
    )
    return Table(header, rows, f"Predicting uses {predicting}, and auditing {auditing}.")


def commands(bench: Bench) -> Table:
    rows = datasets.photograph_rows(bench, "food10")
    sources = bench.size([rows[::12], rows], [rows])
    columns = [_command_seconds(bench, source) for source in sources]
    return Table(
        ["Command", *(f"Seconds for {len(source):,} photographs" for source in sources)],
        [[name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0]],
    )


def _command_seconds(bench: Bench, rows: Sequence[datasets.Labelled]) -> dict[str, float]:
    grouped = [(row.path, row.label, number // 3) for number, row in enumerate(rows)]
    table = datasets.write_table(bench, "commands", ("path", "label", "batch"), grouped)
    data = ["--data", table, *set_flags(bench.size({}, TINY_MODEL) | {"metrics.port": None})]
    with bench.scratch() as scratch:
        # A run reuses the features of those in its folder.
        audits, run = scratch / "audits", scratch / "runs" / "first"
        lines: dict[str, list[object]] = {
            "`audit`": ["audit", *data, "--out", audits / "first"],
            "`audit` again": ["audit", *data, "--out", audits / "again"],
            "The same with `--group-column`": [
                "audit",
                *data,
                "--group-column=batch",
                "--out",
                audits / "by",
            ],
            "`train`": ["train", *data, "--out", run],
            "`train --from`": ["train", "--from", run, "--set=metrics.port=null", "--out", scratch / "more"],
            "`predict`": ["predict", run, table, "--out", scratch / "predictions.csv"],
            "`evaluate`": ["evaluate", run, table, "--out", scratch / "evaluation"],
        }
        return {name: run_winnow(*line).seconds for name, line in lines.items()}


def pack(bench: Bench) -> Table:
    large = generated.class_folders(bench, bench.size(3000, 50), generated.CAMERA_SIZES)
    sources = {f"generated, up to {max(map(max, generated.CAMERA_SIZES)):,} px": large}
    if bench.data:
        grocery = datasets.source(bench, "grocery81") / "train"
        sources["of grocery81"] = bench.made(datasets.link_first_images, grocery, bench.size(None, 1))
    rows = []
    for kind, source in sources.items():
        ours: list[Finished] = []
        stock: list[Finished] = []
        for _ in range(bench.repeats):
            with bench.scratch() as out:
                ours.append(run_winnow("pack", source, generated.AS_CLASSES, "--out", out / "ours"))
                stock.append(run_stock("pack", source, "--out", out / "stock"))
        seconds = [median_and_range([start.seconds for start in starts]) for starts in (ours, stock)]
        peak = max(start.peak_megabytes for start in ours)
        rows.append([f"{_count_images(source):,} {kind}", *seconds, f"{peak:.0f}"])
    return Table(
        ["Photographs", "`winnow pack`, seconds", "Pillow script, seconds", "`pack`'s peak MB"], rows
    )


def _count_images(source: Path) -> int:
    return len(list(source.glob("*/*")))


def reader(bench: Bench) -> Table:
    import webdataset  # slow to import

    def read_with_webdataset(dataset: Dataset) -> None:
        shards = [str(dataset.shard_path(shard)) for shard in range(len(dataset.manifest.shards))]
        for _ in webdataset.WebDataset(shards, shardshuffle=100).shuffle(1000):
            pass

    dataset = Dataset(generated.packed(bench, bench.size(reading.IMAGES, 200)))
    one_core = {min(os.sched_getaffinity(0))}
    with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, one_core)) as thread:
        speeds = thread.submit(reading.images_a_second, dataset, reading.read_shuffled, read_with_webdataset)
    names = ("Winnow's reader", "The `webdataset` library")
    rows = [
        [name, median_and_range(found, ",.0f")] for name, found in zip(names, speeds.result(), strict=True)
    ]
    return Table(["Reader", "Images/s"], rows, f"{reading.describe_images(dataset)}, read on one core.")


def start_up(bench: Bench) -> Table:
    commands = {
        "`winnow --help`": ("-m", "winnow", "--help"),
        "`import winnow`": ("-c", "import winnow"),
        "`import torch, timm`": ("-c", "import torch, timm"),
    }
    rows = [
        [name, median_and_range([run_python(*command).seconds for _ in range(bench.size(3, 1))], ".2f")]
        for name, command in commands.items()
    ]
    return Table(["Command", "Seconds"], rows)


TABLES = {
    "training": training,
    "inference": inference,
    "commands": commands,
    "pack": pack,
    "reader": reader,
    "start-up": start_up,
}
