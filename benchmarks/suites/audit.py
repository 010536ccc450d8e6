"""`winnow audit` with no settings, on people's mistakes and on the other faults of real data."""

import json
from collections import Counter
from collections.abc import Iterable
from math import comb
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import f1_score, precision_recall_curve

from benchmarks import datasets, faults, kept, large_audit, scores
from benchmarks.baselines import printed
from benchmarks.bench import Bench, Result
from benchmarks.processes import run_python
from benchmarks.stock.cleanlab_audit import REGULARISATIONS, flagged_by_cleanlab
from benchmarks.tables import Table
from winnow.trainer.audit.constants import DEFAULTS
from winnow.trainer.audit.label_audit import TRAINING, Samples, audit_features
from winnow.trainer.audit.verdicts import judge
from winnow.trainer.report.copies import NO_GROUP, Copies
from winnow.trainer.runtime.ranks import Ranks

_BATCHES = ((2, 2), (2, 25), (3, 10), (10, 5), (10, 25), (30, 15), (81, 2), (81, 25))  # (classes, images)
# A keyboard, a logo, a drink and an empty plate. Model-labelled, and not all of food10's strays.
_KNOWN_STRAYS = (
    "bibimbap/2594394.jpg",
    "bread_pudding/2585974.jpg",
    "breakfast_burrito/1508100.jpg",
    "beet_salad/1643533.jpg",
)


def detection(bench: Bench) -> Table:
    runs = {
        f"CIFAR-10N `{column}`": datasets.cifar10n_audit(bench, column)
        for column in ("aggre", "random1", "worst")
    }
    few = faults.thinned(datasets.cifar10n_rows(bench, "aggre"), 0.02)
    runs["`aggre`, thinned"] = datasets.audit(bench, "audit-thinned", few, datasets.cifar10n_audit(bench))
    for kind, rate in (("symmetric", 0.02), ("symmetric", 0.4), ("symmetric", 0.7), ("asymmetric", 0.3)):
        name = "class to class" if kind == "asymmetric" else kind
        runs[f"grocery81, {rate:.0%} {name}"] = datasets.grocery_audit(bench, kind, rate)
    rows = []
    for name, run in runs.items():
        wrong = kept.is_wrong(run)
        precision, recall, _ = precision_recall_curve(wrong, -kept.table_of(run).clean_probability)
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
        rates = (f"{rate:.1%}" for rate in (wrong.mean(), run.summary.estimated_noise_rate))
        rows.append(
            [name, *rates, scores.f1(run), f"{best:.3f}", f"{bench.measured(_cleanlab_f1, run.path):.3f}"]
        )
    first = datasets.cifar10n_audit(bench)
    info = first.folder.read_info()
    note = (
        f"`{info.model_name}` at {info.image_size} px. "
        f"The first audit of the {first.summary.samples:,} CIFAR images "
        f"took {scores.cpu_minutes(first)} CPU minutes. "
        f"With other labels and its features, the next took "
        f"{scores.cpu_minutes(next(iter(runs.values())))}."
    )
    return Table(
        ["Labels", "Wrong", "Estimated", "F1", "F1 at the best threshold", "cleanlab's F1"], rows, note
    )


def _cleanlab_f1(path: Path) -> float:
    run = Result(path, None)
    features, labels = kept.features_of(run), kept.table_of(run).given
    return max(
        f1_score(kept.is_wrong(run), flagged_by_cleanlab(features, labels, each)) for each in REGULARISATIONS
    )


def real_faults(bench: Bench) -> Table:
    rows = [row for measure in (_false_alarms, _copies, _misfiled, _strays) for row in measure(bench)]
    return Table(["Case", "Measure", "Result"], rows)


def _false_alarms(bench: Bench) -> Iterable[list[str]]:
    for name, rows, clean, every, size in (
        ("CIFAR-10", datasets.cifar10n_rows(bench, "clean"), datasets.cifar10n_audit(bench), 3, 20),
        ("grocery81", datasets.photograph_rows(bench, "grocery81"), datasets.grocery_audit(bench), 4, 4),
    ):
        yield [f"Clean {name}", "Flagged", f"{kept.table_of(clean).flagged.mean():.2%}"]
        rows, rare = faults.with_rare_classes(rows, every, size)
        table = kept.table_of(datasets.audit(bench, f"audit-rare-{name}", rows, clean))
        flagged = table.flagged[np.isin(table.given, [table.names.index(each) for each in rare])]
        yield [f"The same, with {len(rare)} classes cut to {size} images", "Flagged in those", _of(flagged)]


def _copies(bench: Bench) -> Iterable[list[str]]:
    rows = faults.with_slips(datasets.photograph_rows(bench, "grocery81"), 0.04)
    plain = datasets.audit(bench, "audit-slips", rows, datasets.grocery_audit(bench))
    copied = [row for number, row in enumerate(rows) if row.label != row.truth or number % 25 == 0]
    folder = bench.made(faults.write_copies, [row.path for row in copied])
    copies = {
        path: row for number, row in enumerate(copied) for path in sorted((folder / str(number)).iterdir())
    }
    run = datasets.audit(
        bench, "audit-copies", [*rows, *(row._replace(path=path) for path, row in copies.items())], plain
    )
    assert run.summary.detection and plain.summary.detection
    recalls = f"{run.summary.detection.recall:.3f}; without copies, {plain.summary.detection.recall:.3f}"
    yield ["grocery81, each wrong label with one to five near copies", "Recall", recalls]

    original = {kept.name_of(path): kept.name_of(row.path) for path, row in copies.items()}
    photos, groups = (
        [original.get(name, name) for name in kept.names_of(run)],
        Copies(kept.table_of(run)).group.tolist(),
    )
    found = _pairs(group for group in groups if group != NO_GROUP)
    right = _pairs(pair for pair in zip(groups, photos, strict=True) if pair[0] != NO_GROUP)
    case = f"Its {len(copies):,} copies: resized, re-encoded, recoloured or cropped"
    yield [
        case,
        "Precision and recall of pairs",
        f"{right / max(1, found):.3f}, {right / _pairs(photos):.3f}",
    ]


def _pairs(groups: Iterable[object]) -> int:
    return sum(comb(size, 2) for size in Counter(groups).values())


def _misfiled(bench: Bench) -> Iterable[list[str]]:
    rows, clean = datasets.photograph_rows(bench, "grocery81"), datasets.grocery_audit(bench)
    runs = [
        datasets.audit(
            bench,
            f"audit-misfiled-{classes}-{batch}",
            faults.with_misfiled_batch(rows, classes, batch),
            clean,
        )
        for classes, batch in bench.size(_BATCHES, _BATCHES[:1])
    ]
    found = np.concatenate([kept.table_of(run).flagged[kept.is_wrong(run)] for run in runs])
    yield [f"{len(runs)} batches of 2 to 25 images misfiled into one class, of 2 to 81", "Found", _of(found)]


def _strays(bench: Bench) -> Iterable[list[str]]:
    grocery, food = (datasets.photograph_rows(bench, name) for name in ("grocery81", "food10"))
    as_given = datasets.audit(bench, "audit-food10", food)
    dishes = [row for row in food if kept.name_of(row.path) not in _KNOWN_STRAYS]
    checked = datasets.photograph_rows(bench, "food10", "test")
    for case, rows, others, like in (
        ("1% of food10's images in grocery81", grocery, dishes, datasets.grocery_audit(bench)),
        ("1% of grocery81's images in food10's checked test split", checked, grocery, None),
        ("The same in its training split, which has strays of its own", dishes, grocery, as_given),
    ):
        run = datasets.audit(bench, f"audit-strays-{len(rows)}", faults.with_strays(rows, others, 0.01), like)
        of_no_class = f1_score(kept.is_wrong(run), kept.table_of(run).out_of_distribution)
        yield [case, "F1 of `out_of_distribution`; of any flag", f"{of_no_class:.3f}; {scores.f1(run)}"]
    known = np.isin(kept.names_of(as_given), _KNOWN_STRAYS)
    yield ["food10's own known strays", "Flagged", _of(kept.table_of(as_given).flagged[known])]


def _of(hits: NDArray[np.bool_]) -> str:
    return f"{hits.sum()} of {len(hits)}"


def sensitivity(bench: Bench) -> Table:
    grocery, food = (datasets.photograph_rows(bench, name) for name in ("grocery81", "food10"))
    strays = faults.with_strays(
        grocery, [row for row in food if kept.name_of(row.path) not in _KNOWN_STRAYS], 0.01
    )
    runs = {
        "`aggre`": datasets.cifar10n_audit(bench, "aggre"),
        "Class to class": datasets.grocery_audit(bench, "asymmetric", 0.3),
        "Strays": datasets.audit(
            bench, f"audit-strays-{len(grocery)}", strays, datasets.grocery_audit(bench)
        ),
    }
    rows = []
    for name, value in DEFAULTS._asdict().items():
        values = (value * 2 / 3, value * 3 / 2)
        cells = (
            ", ".join(f"{bench.measured(_f1_with, run.path, name, each):.3f}" for each in values)
            for run in runs.values()
        )
        rows.append([f"`{name}`", value, *cells])
    rows.append(["None changed", "", *map(scores.f1, runs.values())])
    return Table(
        ["Constant", "Value", *runs],
        rows,
        "F1 with each constant at two thirds of its value, and at one and a half times.",
    )


def _f1_with(path: Path, constant: str, value: float) -> float:
    run = Result(path, None)
    table = kept.table_of(run)
    groups = Copies(table).group
    groups = np.where(groups == NO_GROUP, np.arange(len(table)), len(table) + groups)
    columns = (table.given, np.full(len(table), TRAINING), groups)
    ranks = Ranks.alone()
    samples = Samples(*(torch.tensor(column, device=ranks.device).long() for column in columns))
    audit = audit_features(
        kept.features_of(run), samples, len(table.names), ranks, DEFAULTS._replace(**{constant: value})
    )
    return f1_score(kept.is_wrong(run), judge(audit.posterior, table.given).verdict > 0)


def cost(bench: Bench) -> Table:
    classes, width, rows = bench.size(1000, 10), 768, []
    for samples in bench.size([100_000, 1_000_000], [1000]):
        finished = run_python(
            "-m", "benchmarks.large_audit", samples, classes, width, environment={"OMP_NUM_THREADS": "1"}
        )
        found = json.loads(printed(finished, "measured"))
        cells = (
            f"{found['seconds'] / 60:.1f}",
            f"{finished.peak_megabytes / 1000:.1f}",
            f"{found['f1']:.3f}",
        )
        rows.append([f"{samples:,}", *cells, f"{found['copies']:.1%}"])
    note = (
        f"`winnow.find_label_issues` on one thread, with {classes:,} classes and {width} made-up features. "
        f"{large_audit.WRONG_SHARE:.0%} of the labels are wrong, "
        f"and {large_audit.COPIED_SHARE:.0%} of the rows are near "
        "copies. The memory includes the features."
    )
    return Table(["Samples", "Minutes", "Peak GB", "F1", "Copies found"], rows, note)


TABLES = {"detection": detection, "real-faults": real_faults, "sensitivity": sensitivity, "cost": cost}
