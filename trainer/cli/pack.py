"""Turn labelled images into a packed data set.

examples:
  winnow pack photos/ --out packed/
  winnow pack train.csv --test test.csv --label-column category --out packed/
  winnow pack 'shards/train-{000..099}.tar' --out packed/
"""

import argparse
from typing import Any

from winnow.trainer.cli.settings import add_source_options, add_unlabelled, source_options

_OPTIONS = ("test", "val", "trusted", "truth_column", "short_side", "workers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a folder of images, a table of their labels, WebDataset shards or a public data set",
    )
    parser.add_argument(
        "--out", required=True, metavar="DATASET", help="a new folder, or an s3:// or gs:// URL"
    )
    add_unlabelled(parser)
    add_pack_options(parser)


def add_pack_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", metavar="SOURCE", help="images to report accuracy on")
    parser.add_argument("--val", metavar="SOURCE", help="images to choose the best epoch on")
    parser.add_argument("--trusted", metavar="SOURCE", help="a few clean images, for meta-learning methods")
    add_source_options(parser)
    parser.add_argument(
        "--truth-column", metavar="NAME", help="one that holds the true class; it only scores the label audit"
    )
    parser.add_argument(
        "--short-side",
        type=int,
        metavar="PX",
        help="store larger images at this size; 0 keeps every size (default: 256)",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: one a core, up to 16)")


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    own = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    return own | source_options(arguments)


def run(arguments: argparse.Namespace) -> None:
    from winnow.data_pipelines.packing.pack import pack

    dataset = pack(
        arguments.source, arguments.out, unlabelled=arguments.unlabelled, **given_options(arguments)
    )
    print(f"{arguments.out} is ready. Next: winnow train --data {dataset.folder} --out RUN")
