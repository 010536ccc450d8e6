"""Run folders with made-up results, for testing what reads them without training anything."""

import json

import numpy as np
import pyarrow as pa
import safetensors.numpy
from PIL import Image

from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.packing.pack import pack
from winnow.data_pipelines.storage import locate
from winnow.data_pipelines.tables import read_parquet, write_parquet
from winnow.trainer.commands.export import export
from winnow.trainer.runs.folder import (
    VERDICTS,
    EpochMetrics,
    Mixture,
    RunFolder,
    RunInfo,
    Summary,
    write_json,
)

MARKUP = "</script><img src=x onerror=alert(1)>"
FORMULA = "=1+1"
AWKWARD_CLASSES = [MARKUP, FORMULA, '{{ 7*7 }} & "it\'s"', "007", "猫"]
UPLOADERS = ["ann", "<b>bo</b>", "cy"]


def make_dataset(folder, classes=AWKWARD_CLASSES, images=40, held_out=0):
    """Packed from a table, since folder names cannot hold every class name. File names are awkward too.

    The validation and test splits have `held_out` images each.
    """
    source = folder / "source"
    source.mkdir(parents=True)
    stems = ["=cmd", "<img src=x onerror=alert(2)>", 'it\'s "q" &amp;', "plain"]
    numbers = range(images + 2 * held_out)
    paths = [f"{stems[number % len(stems)]} {number}.png" for number in numbers]
    generator = np.random.default_rng(0)
    for path in paths:
        Image.fromarray(generator.integers(0, 256, (32, 40, 3), dtype=np.uint8)).save(source / path)
    labels = [classes[number % len(classes)] for number in numbers]
    table = {
        "path": paths,
        "label": labels,
        "split": ["train"] * images + ["val", "test"] * held_out,
        "uploader": [UPLOADERS[number % len(UPLOADERS)] for number in numbers],
    }
    write_parquet(locate(source / "table.parquet"), pa.table(table))
    pack(source / "table.parquet", folder / "packed")
    return Dataset(folder / "packed")


def make_run(folder, dataset, *, noise=0.4, epochs=4, seed=0, model_name="resnet18", **summary_fields):
    """A finished run, but for its model and report. Every fourth flagged image is out of distribution."""
    generator = np.random.default_rng(seed)
    run, samples, classes = RunFolder(folder), dataset.samples("train"), dataset.manifest.classes
    count = len(samples.id)
    flagged_rows = generator.permutation(count)[: round(noise * count)]
    verdict = np.zeros(count, dtype=int)
    verdict[flagged_rows] = 1
    verdict[flagged_rows[3::4]] = 2
    flagged = verdict > 0
    suggested = (samples.label + flagged * generator.integers(1, min(4, len(classes)), count)) % len(classes)
    loss = np.abs(np.where(flagged, generator.normal(4, 1, count), generator.normal(0.3, 0.4, count)))
    clean = 1 / (1 + np.exp(2 * (loss - 2)))
    table = {
        "key": dataset.keys.take(samples.id),
        "given_label": pa.array(classes).take(samples.label),
        "suggested_label": pa.array(classes).take(suggested),
        "clean_probability": clean,
        "suggested_probability": np.where(flagged, 1 - clean, clean) * generator.uniform(0.8, 1, count),
        "verdict": pa.array(VERDICTS).take(verdict),
        "sample_id": samples.id,
        "loss": loss.astype(np.float32),
    }
    write_parquet(run.labels, pa.table(table))

    sampled = generator.permutation(count)[:2000]
    centres = generator.normal(size=(len(classes), 64))
    features = centres[suggested[sampled]] + generator.normal(size=(len(sampled), 64))
    run.features.write_bytes(
        safetensors.numpy.save({"sample_id": samples.id[sampled], "features": features.astype(np.float16)})
    )
    if epochs:
        run.write_metrics([_epoch(epoch, noise) for epoch in range(1, epochs + 1)])
    run.config.write_text(json.dumps({"seed": seed, "batch_size": 64, "model": {"name": model_name}}))
    info = RunInfo(
        dataset=str(dataset.folder),
        data_fingerprint=dataset.manifest.fingerprint,
        classes=classes,
        model_name=model_name,
        image_size=32,
        crop_share=0.8,
        mean=(0.4, 0.5, 0.6),
        std=(0.2, 0.25, 0.3),
    )
    write_json(run.info, info)
    summary = {
        "method": "auto" if epochs else "audit",
        "samples": count,
        "seconds": 200,
        "images_per_second": 300,
        "decoder": "dali",
        "test_accuracy": _epoch(epochs, noise).test_accuracy if epochs else None,
        "estimated_noise_rate": noise,
        "verdicts": dict(zip(VERDICTS, np.bincount(verdict, minlength=3).tolist(), strict=True)),
        "mixture": Mixture(weights=(1 - noise, noise), means=(0.4, 4), deviations=(0.3, 1)),
    }
    write_json(run.summary, Summary(**summary | summary_fields))
    return run


def change_column(run, name, change):
    table = read_parquet(run.labels)
    write_parquet(run.labels, table.drop_columns(name).append_column(name, pa.array(change(table[name]))))


def add_copies(run, dataset, groups):
    """`groups` lists each group's kind and sample ids."""
    members = [(group, kind, sample) for group, (kind, samples) in enumerate(groups) for sample in samples]
    table = dict(zip(("group", "kind", "sample_id"), zip(*members, strict=True), strict=True))
    index = read_parquet(dataset.folder / "index.parquet").take(list(table["sample_id"]))
    labels = pa.array(dataset.manifest.classes).take(index["label"])
    write_parquet(
        run.duplicates, pa.table(table | {"key": index["key"], "split": index["split"], "label": labels})
    )


def exported_changes(run, **options):
    rows = read_parquet(export(run, **options)[1]).to_pylist()
    return {row["key"]: row["label"] for row in rows if row["label"] != row["given_label"]}


def _epoch(epoch, noise):
    return EpochMetrics(
        epoch=epoch,
        seconds=50,
        images_per_second=300,
        data_wait_share=0.1,
        learning_rate=0.01,
        losses={"total": (3 + noise) / epoch, "classification": 2 / epoch},
        estimated_noise_rate=noise * (1 - 0.3 / epoch),
        test_accuracy=0.9 - noise / 4 - 0.5 / epoch,
    )
