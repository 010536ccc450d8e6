"""What a reviewer gets from an audit. The true labels stand in for the reviewer."""

import json
import math
import shutil
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import datasets, faults, generated, kept
from benchmarks.bench import Bench, Result
from benchmarks.processes import Process
from benchmarks.stock.cleanlab_audit import REGULARISATIONS, ranked_by_cleanlab
from benchmarks.tables import Table, median_and_range
from winnow import export
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.report.gallery import Filters
from winnow.trainer.report.guided_check import ROUND, GuidedCheck
from winnow.trainer.report.review import Review
from winnow.trainer.runs.decisions import Change
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training.refit import refit

_FOUND_SHARE = 0.8
_BATCHES = 5  # the fewest in which a search can end; a refit follows each
_LOOK_ALIKES = {
    "Alpro-Blueberry-Soyghurt": "Alpro-Vanilla-Soyghurt",
    "Kiwi": "Avocado",
    "Leek": "Asparagus",
    "Lime": "Lemon",
    "Nectarine": "Peach",
    "Royal-Gala": "Pink-Lady",
    "Satsumas": "Orange",
}
_PAGE_SIZE, _PAGES, _CONNECTIONS = 96, 10, 6  # as the page asks, and as a browser opens
_WAITING = {"verdict": "flagged", "decision": "undecided", "split": "train"}


def _human_noise(bench: Bench) -> dict[str, Result]:
    columns = ("aggre", "random1", "worst")
    return {f"CIFAR-10N `{column}`": datasets.cifar10n_audit(bench, column) for column in columns}


def _audits(bench: Bench) -> dict[str, Result]:
    return _human_noise(bench) | {"grocery81, 40% symmetric": datasets.grocery_audit(bench, "symmetric", 0.4)}


def _true_labels(run: Result) -> dict[str, str]:
    table = kept.table_of(run)
    return dict(zip(table.keys.to_pylist(), table.named(kept.truth_of(run)).to_pylist(), strict=True))


def default_export(bench: Bench) -> Table:
    rows = []
    for name, run in _audits(bench).items():
        with bench.scratch() as out:
            exported = read_parquet(export(run.path, labels=out / "labels.parquet")[0]).to_pylist()
        truth, wrong = _true_labels(run), kept.is_wrong(run).sum()
        changes = [row for row in exported if row["label"] != row["given_label"]]
        right = sum(row["label"] == truth[row["key"]] for row in changes)
        shares = (f"{right / max(whole, 1):.1%}" for whole in (len(changes), wrong))
        rows.append([name, f"{wrong:,}", f"{len(changes):,}", *shares])
    return Table(["Labels", "Wrong", "Changes", "Changes that are right", "Wrong labels mended"], rows)


def guided_check(bench: Bench) -> Table:
    trials, answers, rows = bench.size(1000, 10), bench.size(ROUND, 20), []
    for name, run in _audits(bench).items():
        wrong, doubt = kept.is_wrong(run), 1 - kept.table_of(run).clean_probability
        checks = (GuidedCheck(doubt, str(trial)) for trial in range(trials))
        estimates = [check.estimate(wrong[check.order[:answers]].astype(float)) for check in checks]
        rate = float(wrong.mean())
        covered = statistics.mean(each.low <= rate <= each.high for each in estimates)
        width = statistics.mean(each.high - each.low for each in estimates)
        at_random = 2 * 1.96 * math.sqrt(rate * (1 - rate) * (1 / answers - 1 / len(wrong)))
        widths = (f"{100 * each:.1f}" for each in (width, at_random))
        rows.append([name, f"{rate:.1%}", f"{covered:.1%}", *widths, f"{width / at_random:.2f}"])
    header = ["Labels", "Wrong", "Intervals that hold that", "Width, points", "From random images", "Ratio"]
    return Table(header, rows, f"{trials:,} checks of {answers} answers each.")


def search(bench: Bench) -> Table:
    mistaken = faults.with_mistaken_classes(datasets.photograph_rows(bench, "grocery81"), _LOOK_ALIKES, 0.8)
    runs = _human_noise(bench)
    runs[f"grocery81, most of {len(_LOOK_ALIKES)} classes labelled as look-alikes"] = datasets.audit(
        bench, "audit-look-alikes", mistaken, datasets.grocery_audit(bench)
    )
    rows = []
    for name, run in runs.items():
        wrong = kept.is_wrong(run)
        in_order = _reviews_needed(np.argsort(kept.table_of(run).clean_probability), wrong)
        refitted, seconds = bench.measured(_search_with_refits, run.path)
        *tuned, untuned = bench.measured(_search_by_cleanlab, run.path)
        counts = (_errors_sought(wrong), in_order, refitted, min(tuned), untuned)
        rows.append([name, *(f"{count:,}" for count in counts), f"{statistics.median(seconds):.0f}"])
    header = [
        "Labels",
        "Errors to find",
        "Winnow",
        "Winnow, with refits",
        "cleanlab, tuned",
        "cleanlab, untuned",
    ]
    note = f"Reviews until {_FOUND_SHARE:.0%} of the wrong labels are found."
    return Table([*header, "Seconds a refit"], rows, note)


def _errors_sought(wrong: NDArray[np.bool_]) -> int:
    return math.ceil(_FOUND_SHARE * wrong.sum())


def _reviews_needed(order: NDArray[np.intp] | list[int], wrong: NDArray[np.bool_]) -> int:
    return int(np.searchsorted(wrong[order].cumsum(), _errors_sought(wrong))) + 1


def _search_with_refits(path: Path) -> tuple[int, list[float]]:
    run = Result(path, None)
    wrong, truth = kept.is_wrong(run), _true_labels(run)
    batch = max(_errors_sought(wrong) // _BATCHES, 1)
    seen: list[int] = []
    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        review = Review(RunFolder(shutil.copytree(path, Path(scratch, "run"))), refit)
        while True:
            cards = review.find(Filters(decision="undecided", split="train"), None, batch)["cards"]
            seen += [card["row"] for card in cards]
            if wrong[seen].sum() >= _errors_sought(wrong):
                return _reviews_needed(seen, wrong), seconds
            review.decide(Change(labels={card["key"]: truth[card["key"]] for card in cards}))
            started = time.perf_counter()
            if run.summary.can_judge:  # the random weights of --quick cannot
                review.refit()
            seconds.append(time.perf_counter() - started)


def _search_by_cleanlab(path: Path) -> list[int]:
    """With each regularisation, and last with scikit-learn's default."""
    run = Result(path, None)
    features, labels, wrong = kept.features_of(run), kept.table_of(run).given, kept.is_wrong(run)
    return [
        _reviews_needed(ranked_by_cleanlab(features, labels, each), wrong) for each in (*REGULARISATIONS, 1)
    ]


def pages(bench: Bench) -> Table:
    small, count = datasets.cifar10n_audit(bench, "aggre"), bench.size(1_000_000, 2000)
    dataset = bench.made(generated.enlarged_dataset, Path(small.folder.read_info().dataset), count)
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(bench.repeats):
        with bench.scratch() as out:
            generated.copy_enlarged_run(small.path, dataset, out / "run")
            with Process("-m", "winnow", "review", out / "run") as server:
                address = server.await_output(r"http://\S+(?=\n)")
                seconds["From the command to its address"].append(server.seconds)
                _browse(_Tab(address), _WAITING if small.summary.can_judge else {}, seconds)
    rows = [
        [step, median_and_range([1000 * each for each in values], ",.0f")] for step, values in seconds.items()
    ]
    return Table(["Step", "Milliseconds"], rows, f"{count:,} samples, and {_PAGE_SIZE} cards a page.")


class _Tab:
    """Makes the requests that the page's script makes."""

    def __init__(self, address: str) -> None:
        self._root, _, self._query = address.partition("?")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.cards: list[dict[str, Any]] = []

    def get(self, path: str, body: bytes | None = None) -> bytes:
        with self._opener.open(f"{self._root}{path}?{self._query}", body) as response:
            return response.read()

    def ask(self, name: str, **content: object) -> Any:
        return json.loads(self.get(f"api/{name}", json.dumps(content).encode()))

    def show_more(self, filters: dict[str, str]) -> None:
        after = self.cards[-1]["row"] if self.cards else None
        self.cards += self.ask("find", filters=filters, after=after, limit=_PAGE_SIZE)["cards"]

    def search(self, filters: dict[str, str]) -> None:
        self.cards = []
        self.show_more(filters)
        self.sync()

    def sync(self) -> None:
        self.ask("state", rows=[card["row"] for card in self.cards])

    def load_thumbnails(self) -> None:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(self.get, (f"thumbnail/{card['row']}" for card in self.cards[-_PAGE_SIZE:])))


def _browse(tab: _Tab, filters: dict[str, str], seconds: dict[str, list[float]]) -> None:
    @contextmanager
    def timed(step: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[step].append(time.perf_counter() - started)

    with timed("The first page, with its thumbnails"):
        tab.get("")
        tab.search(filters)
        tab.load_thumbnails()
    for _ in range(_PAGES):
        with timed("Each next page"):
            tab.show_more(filters)
        with timed("All its thumbnails"):
            tab.load_thumbnails()
    for card in tab.cards[:_PAGES]:
        with timed("A decision, until it is on disk and shown"):
            tab.ask("decide", labels={card["key"]: None})
            tab.sync()
        with timed("A filter by class"):
            tab.search(filters | {"given": card["given"]})


TABLES = {"export": default_export, "guided-check": guided_check, "search": search, "pages": pages}
