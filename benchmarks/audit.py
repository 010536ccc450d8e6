"""The audit against cleanlab on the same frozen features.

python -m benchmarks.audit DATA [--model NAME]
"""

import argparse
import threading
import time
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import f1_score

from benchmarks.cases import CASES, case_parser, packed, print_table
from benchmarks.cleanlab_audit import flagged_by_cleanlab
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.audit.probe import extract_features, probe
from winnow.trainer.audit.scoring import score_detection
from winnow.trainer.audit.verdicts import Verdicts, judge
from winnow.trainer.training.data import RunData, load_data
from winnow.trainer.recipes.derived import derive_settings
from winnow.trainer.training.job import build_setup
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.recipes.loading import load_recipe, with_settings
from winnow.trainer.runs.folder import Detection, RunFolder
from winnow.trainer.samples.table import SampleTable
from winnow.trainer.telemetry.status import LiveStatus

AUDITED = [
    *(f"grocery-{noise}" for noise in ("clean", "sym40", "sym70", "asym30", "open")),
    "cifar-aggre",
    "cifar-worst",
]
REGULARISATIONS = (0.001, 0.01, 0.1)
RANKS = Ranks.current()


class Comparison(NamedTuple):
    ours: Detection
    our_seconds: float
    cleanlab_f1: float
    cleanlab_flagged: float
    cleanlab_seconds: float  # of its best regularisation alone

    @property
    def time_ratio(self) -> float:
        return self.our_seconds / self.cleanlab_seconds


def frozen_features(
    case: str, settings: dict[str, object], arguments: argparse.Namespace
) -> tuple[RunData, torch.Tensor]:
    dataset = packed(CASES[case].data, arguments)
    recipe = load_recipe(
        settings={"data.path": str(dataset), "seed": arguments.seed, **CASES[case].noise, **settings}
    )
    data = load_data(recipe, RunFolder(arguments.work))
    recipe = with_settings(recipe, derive_settings(recipe, data.train, RANKS))
    images = case.partition("-")[0]  # the cases of one source differ only in their labels
    cache = arguments.work / f"{images}-{recipe.model.name}-{recipe.data.image_size}.npy"
    if not cache.exists():
        setup = build_setup(recipe, data, RANKS, threading.Event(), LiveStatus())
        network = setup.new_network().to(RANKS.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        with extract_features(setup.passes, network, data.train) as features:
            np.save(cache, torch.cat([chunk for _, chunk in features]).cpu().numpy())
    return data, torch.from_numpy(np.load(cache))


def run_audit(features: FeatureFile, labels: torch.Tensor, classes: int) -> Verdicts:
    table = SampleTable(labels, classes).to(RANKS.device)
    probe(features, table, RANKS)
    return judge(table, held_out=True)


def run_cleanlab(
    features: NDArray[np.float32], data: RunData, regularisation: float
) -> tuple[float, float, float]:
    started, labels = time.perf_counter(), data.train.label
    flagged = flagged_by_cleanlab(features, labels, regularisation)
    seconds = time.perf_counter() - started
    return f1_score(labels != data.truth, flagged, zero_division=0), flagged.mean(), seconds


def compare(case: str, settings: dict[str, object], arguments: argparse.Namespace) -> Comparison:
    data, features = frozen_features(case, settings, arguments)
    started = time.perf_counter()
    with FeatureFile(features.shape[1], RANKS.device) as file:
        file.append(torch.arange(len(features), device=RANKS.device), features)
        verdicts = run_audit(file, torch.tensor(data.train.label), len(data.classes))
    seconds = time.perf_counter() - started
    detection = score_detection(verdicts, data.train.label, data.truth)
    assert detection
    # cleanlab gets the regularisation that suits the truth best, which its users cannot know.
    tries = [run_cleanlab(features.numpy(), data, regularisation) for regularisation in REGULARISATIONS]
    return Comparison(detection, seconds, *max(tries, key=lambda found: (found[0], -found[1])))


def print_comparisons(comparisons: dict[str, Comparison]) -> None:
    rows = [
        [
            case,
            f"{found.ours.f1:.3f}"
            if found.ours.wrong
            else f"{found.ours.flagged / found.ours.known:.1%} flagged",
            f"{found.cleanlab_f1:.3f}" if found.ours.wrong else f"{found.cleanlab_flagged:.1%} flagged",
            f"{found.our_seconds:.1f}",
            f"{found.cleanlab_seconds:.1f}",
            f"{found.ours.calibration_error:.3f}",
        ]
        for case, found in comparisons.items()
    ]
    print_table(["Case", "Audit F1", "cleanlab F1", "Audit s", "cleanlab s", "Calibration error"], rows)


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--model", help="default: the audit's own")
    arguments = parser.parse_args()
    settings = {"audit_only": True, "model.name": arguments.model}
    print_comparisons({case: compare(case, settings, arguments) for case in AUDITED})


if __name__ == "__main__":
    main()
