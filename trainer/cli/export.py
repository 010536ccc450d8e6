"""Write a run's corrected labels, and its model for timm or ONNX.

examples:
  winnow export run/
  winnow export run/ --decisions decisions-run.json --labels fixed.csv
  winnow export run/ --onnx model.onnx
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run or audit")
    parser.add_argument("--labels", metavar="FILE", help="write the corrected labels (.csv or .parquet)")
    parser.add_argument(
        "--decisions",
        metavar="FILE",
        help="add decisions to the run: the report's download, or a table of key and label (blank drops)",
    )
    parser.add_argument(
        "--apply",
        choices=("reviewed", "confident", "all"),
        help="decisions only, or also the sure suggestions, or all of them "
        "(default: reviewed, or confident while there are no decisions)",
    )
    parser.add_argument("--timm", metavar="DIR", help="write a folder that timm loads as local-dir:DIR")
    parser.add_argument("--onnx", metavar="FILE", help="write the model as ONNX (needs the onnx extra)")
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="write labels.csv, labels.parquet and timm/ here (with no other target: RUN/export)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that are edited, or outside RUN/export"
    )


def run(arguments: argparse.Namespace) -> None:
    from winnow.trainer.commands.export import export

    export(
        arguments.run,
        labels=arguments.labels,
        decisions=arguments.decisions,
        apply=arguments.apply,
        timm=arguments.timm,
        onnx=arguments.onnx,
        out=arguments.out,
        overwrite=arguments.overwrite,
    )
