"""Measure a run's model on labelled images.

examples:
  winnow evaluate run/ photos/test --out evaluation/
  winnow evaluate run/ packed/ --split val --out evaluation/
"""

import argparse

from winnow.trainer.cli.process import tune_process

_OPTIONS = ("split", "images", "label_column", "split_column", "labels_from", "unlabelled")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run folder")
    parser.add_argument("source", metavar="SOURCE", help="what `winnow pack` takes, or a packed data set")
    parser.add_argument("--out", metavar="DIR", help="gets evaluation.json and evaluation.html")
    parser.add_argument(
        "--split",
        choices=("test", "val", "trusted", "train", "all"),
        help="of a source that has splits (default: the first of these that it has)",
    )
    parser.add_argument("--images", metavar="DIR", help="as for `winnow pack`")
    parser.add_argument("--label-column", metavar="NAME", help="as for `winnow pack`")
    parser.add_argument("--split-column", metavar="NAME", help="as for `winnow pack`")
    parser.add_argument("--labels-from", choices=("folders", "files", "names"), help="as for `winnow pack`")
    parser.add_argument("--unlabelled", metavar="NAME", help="as for `winnow pack`")


def run(arguments: argparse.Namespace) -> None:
    from winnow.trainer.commands.evaluate import evaluate

    tune_process()
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    evaluate(arguments.run, arguments.source, arguments.out, **options)
