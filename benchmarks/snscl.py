"""`ce+snscl` against `ce`, with the same optimizer and schedule, on injected and on human label noise.

python -m benchmarks.snscl DATA
"""

from benchmarks.cases import Run, case_parser, print_table, run_all

SETTINGS = {
    "grocery-sym40": {"model.name": "resnet18.tv_in1k", "data.image_size": 128, "epochs": 12},
    "cifar-worst": {"model.name": "resnet18.tv_in1k", "data.image_size": 64, "epochs": 12},
}


def main() -> None:
    runs = [
        Run(case, f"full-{method}", {**settings, "method": method, "test_every": settings["epochs"]})
        for case, settings in SETTINGS.items()
        for method in ("ce", "ce+snscl")
    ]
    results = run_all(runs, case_parser(__doc__).parse_args())
    rows = []
    for case in SETTINGS:
        plain, robust = results[case, "full-ce"], results[case, "full-ce+snscl"]
        rows.append(
            [
                case,
                f"{plain.last:.1f}",
                f"{robust.last:.1f}",
                f"{robust.last - plain.last:+.1f}",
                f"{robust.f1:.3f}",
            ]
        )
    print_table(["Case", "`ce`", "`ce+snscl`", "Gain", "F1 of `ce+snscl`"], rows)


if __name__ == "__main__":
    main()
