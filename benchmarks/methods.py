"""Every method, with and without SNSCL, under 40% symmetric noise; then PNP on open-set noise.

python -m benchmarks.methods DATA [--only open-set]

One seed, ResNet-18 with only its last stage trained, 64 px: under three hours on two cores. It resumes.
Meta-learners get two training images a class as their trusted split, and no method trains on those.
"""

import argparse

from benchmarks.cases import Run, case_parser, print_table, run_all
from winnow.trainer.methods import METHODS

SIZE = {
    "model.name": "resnet18.tv_in1k",
    "model.frozen_stages": 4,
    "data.image_size": 64,
    "batch_size": 64,
    "epochs": 12,
}
_STANDING_ALONE = ("pnp-hard", "pnp-soft", "auto")
EVERY_METHOD = [
    *(name for base in METHODS if base not in _STANDING_ALONE for name in (base, f"{base}+snscl")),
    *_STANDING_ALONE,
]


def print_all_methods(arguments: argparse.Namespace) -> None:
    case = "grocery-trusted-sym40"
    runs = [Run(case, name, SIZE | {"method": name, "test_every": 2}) for name in EVERY_METHOD]
    results = run_all(runs, arguments)
    plain = results[case, "ce"].epoch_seconds
    rows = [
        [
            f"`{name}`",
            f"{result.best:.1f}",
            f"{result.last:.1f}",
            f"{result.f1:.3f}",
            f"{result.epoch_seconds / plain:.2f}",
        ]
        for (_, name), result in results.items()
    ]
    print_table(["Method", "Best", "Last", "Detection F1", "Epoch time over `ce`"], rows)


def print_open_set(arguments: argparse.Namespace) -> None:
    names = ("ce", "pnp-soft", "auto")
    runs = [Run("grocery-open-sym20", name, SIZE | {"method": name, "test_every": 1000}) for name in names]
    rows = []
    for (_, name), result in run_all(runs, arguments).items():
        assert result.summary.detection
        separation = result.summary.detection.out_of_distribution_auroc
        rows.append([f"`{name}`", f"{result.last:.1f}", f"{result.f1:.3f}", f"{separation:.3f}"])
    print_table(["Method", "Last", "Detection F1", "AUROC for images of no class"], rows)


def main() -> None:
    parts = {"all-methods": print_all_methods, "open-set": print_open_set}
    parser = case_parser(__doc__)
    parser.add_argument("--only", choices=list(parts))
    arguments = parser.parse_args()
    for name, print_part in parts.items():
        if arguments.only in (None, name):
            print_part(arguments)


if __name__ == "__main__":
    main()
