"""Label images with a run's model.

example:
  winnow predict run/ new_photos/ --out predictions.csv
"""

import argparse

from winnow.trainer.cli.process import tune_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run folder")
    parser.add_argument("images", metavar="IMAGES", help="an image, or a folder of images at any depth")
    parser.add_argument("--out", metavar="FILE.csv", required=True, help="gets key, label and probability")


def run(arguments: argparse.Namespace) -> None:
    from winnow.trainer.commands.predict import predict

    tune_process()
    predict(arguments.run, arguments.images, arguments.out)
