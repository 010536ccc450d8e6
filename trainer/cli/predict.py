"""Label images with a run's model.

examples:
  winnow predict run/ photo.jpg --top-k 3
  winnow predict run/ new_photos/ --out predictions.csv
"""

import argparse
import csv
import logging
import os
import sys

from winnow.trainer.cli.process import tune_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run folder")
    parser.add_argument(
        "inputs",
        metavar="IMAGES",
        nargs="+",
        help="images and folders of images; or one list of paths, table, set of shards or packed data set",
    )
    parser.add_argument(
        "--out", metavar="FILE.csv", help="gets key, label and probability; without it they are printed"
    )
    parser.add_argument(
        "--top-k", type=int, default=1, metavar="K", help="a row for each of an image's K likeliest classes"
    )
    parser.add_argument("--images", metavar="DIR", help="where a table's images are")


def run(arguments: argparse.Namespace) -> None:
    from winnow.data_pipelines.tables import escape_cell
    from winnow.trainer.commands.predict import HEADER, predict

    tune_process()
    if not arguments.out:  # standard output is the table's alone
        for handler in logging.getLogger("winnow").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
                handler.setStream(sys.stderr)
    inputs = arguments.inputs if len(arguments.inputs) > 1 else arguments.inputs[0]
    rows = predict(arguments.run, inputs, arguments.out, top_k=arguments.top_k, image_folder=arguments.images)
    if arguments.out:
        return
    try:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(HEADER)
        writer.writerows((escape_cell(key), escape_cell(label), chance) for key, label, chance in rows)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would flush again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
