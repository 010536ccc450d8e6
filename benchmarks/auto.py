"""The default method against `ce+snscl`, SNSCL's paper form and cleanlab, on every kind of label noise.

python -m benchmarks.auto DATA

It is sized for two cores: ResNet-18 with only its last stage trained, small images, few epochs.
`--set` changes any of that, for example `--set model.frozen_stages=0 --set epochs=12`.
"""

import argparse

import numpy as np

from benchmarks.audit import AUDITED, Comparison, compare, print_comparisons
from benchmarks.cases import (
    CASES,
    RARE_CLASSES,
    Result,
    Results,
    Run,
    case_parser,
    packed,
    print_table,
    run_all,
)
from benchmarks.million import million
from winnow.data_pipelines.index import Dataset
from winnow.data_pipelines.tables import read_parquet

PAPER_FORM = {"method": "ce+snscl", "scoring_pass": True, "snscl.momentum_backbone": True}


def size(case: str) -> dict[str, object]:
    image_size, epochs = (96, 8) if CASES[case].data == "grocery81" else (64, 4)
    return {
        "model.name": "resnet18.tv_in1k",
        "model.frozen_stages": 4,
        "data.image_size": image_size,
        "epochs": epochs,
    }


def planned_runs() -> list[Run]:
    last_only = {"test_every": 1000}
    runs = [Run(case, "auto", size(case)) for case in AUDITED]
    runs += [Run(case, "ce+snscl", size(case) | last_only | {"method": "ce+snscl"}) for case in AUDITED]
    return [
        *runs,
        Run("grocery-sym40", "paper", size("grocery-sym40") | last_only | PAPER_FORM),
        Run("grocery-clean", "ce", size("grocery-clean") | last_only | {"method": "ce"}),
        Run("cifar-rare", "auto", size("cifar-rare") | last_only),
    ]


def false_alarms(result: Result, dataset: Dataset) -> tuple[float, float]:
    """The share of right labels that were flagged: in the rare classes, and in the others."""
    table, train = read_parquet(result.folder.labels), dataset.samples("train")
    flagged, right = table["verdict"].to_numpy() != "clean", train.label == train.truth
    rare = np.isin(table["given_label"].to_numpy(), RARE_CLASSES)
    return flagged[right & rare].mean(), flagged[right & ~rare].mean()


def error_ratio(auto: Result, audit: Comparison) -> float:
    return (1 - auto.f1) / (1 - audit.cleanlab_f1)


def print_cases(results: Results, audits: dict[str, Comparison]) -> None:
    rows = []
    for case, audit in audits.items():
        auto, snscl = results[case, "auto"], results[case, "ce+snscl"]
        assert auto.summary.detection
        finding = [f"{auto.flagged:.1%} flagged", f"{audit.cleanlab_flagged:.1%} flagged", ""]
        if audit.ours.wrong:
            finding = [f"{auto.f1:.3f}", f"{audit.cleanlab_f1:.3f}", f"{error_ratio(auto, audit):.2f}"]
        accuracies = [f"{accuracy:.1f}" for accuracy in (auto.last, auto.best, snscl.last)]
        rows.append([case, *accuracies, *finding, f"{auto.summary.detection.calibration_error:.3f}"])
    accuracy_titles = ["`auto`", "Its best epoch", "`ce+snscl`"]
    print_table(["Case", *accuracy_titles, "F1", "cleanlab F1", "Ratio of 1 - F1", "Calibration error"], rows)


def print_targets(results: Results, audits: dict[str, Comparison], arguments: argparse.Namespace) -> None:
    autos = {case: results[case, "auto"] for case in audits}
    noisy = {case: audit for case, audit in audits.items() if audit.ours.wrong}
    gains = {case: auto.last - results[case, "ce+snscl"].last for case, auto in autos.items()}
    clean, plain = autos["grocery-clean"], results["grocery-clean", "ce"]
    paper = results["grocery-sym40", "paper"]
    audit_lead = min(audit.ours.f1 - audit.cleanlab_f1 for audit in noisy.values())
    rare, others = false_alarms(results["cifar-rare", "auto"], Dataset(packed("rare", arguments)))
    at_least = [
        ("Accuracy over `ce+snscl`, worst case", 0, min(gains.values())),
        ("The same on grocery81 at 40%", 5, gains["grocery-sym40"]),
        ("Accuracy over `ce` on clean data", -0.5, clean.last - plain.last),
        ("The audit's F1 over cleanlab's, worst case", 0, audit_lead),
    ]
    at_most = [
        (
            f"Time to the paper form's {paper.last:.1f}, over its {paper.elapsed[-1]:.0f} s",
            0.1,
            autos["grocery-sym40"].seconds_to_reach(paper.last) / paper.elapsed[-1],
        ),
        ("Epoch time over `ce`", 1.15, clean.epoch_seconds / plain.epoch_seconds),
        ("1 - F1 over cleanlab's, worst case", 0.5, max(error_ratio(autos[c], a) for c, a in noisy.items())),
        ("The audit's time over cleanlab's, worst case", 0.5, max(a.time_ratio for a in noisy.values())),
        ("Gigabytes to audit 1,000,000 samples of 1,000 classes", 8, million(arguments.work)["gigabytes"]),
        ("Percent flagged on clean data", 1, 100 * clean.flagged),
        ("Percent of right labels flagged in rare classes", max(5, 200 * others), 100 * rare),
        ("Best epoch over last, worst case", 1, max(auto.best - auto.last for auto in autos.values())),
    ]
    rows = [(name, f"At least {goal:g}", value, value >= goal) for name, goal, value in at_least]
    rows += [(name, f"At most {goal:.3g}", value, value <= goal) for name, goal, value in at_most]
    print_table(
        ["Measure", "Target", "Measured"],
        [[name, goal, f"{value:.2f}" + ("" if met else ", a miss")] for name, goal, value, met in rows],
    )


def main() -> None:
    arguments = case_parser(__doc__).parse_args()
    results = run_all(planned_runs(), arguments)
    audits = {case: compare(case, size(case), arguments) for case in AUDITED}
    print_cases(results, audits)
    print_comparisons(audits)
    print_targets(results, audits, arguments)


if __name__ == "__main__":
    main()
