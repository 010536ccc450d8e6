"""Flags that several commands share."""

import argparse
from typing import Any


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="DATASET", help="a packed data set, or a source to pack on first use"
    )
    parser.add_argument("--out", metavar="RUN", help="the run folder")
    parser.add_argument("--labels", metavar="TABLE", help="a table that replaces training labels by key")
    add_unlabelled(parser)
    parser.add_argument(
        "--set",
        dest="settings",
        metavar="KEY=VALUE",
        type=key_and_value,
        action="append",
        default=[],
        help="change a setting, for example model.name=resnet50; may be repeated",
    )
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # from deepspeed, which sets LOCAL_RANK too


def add_source_options(parser: argparse.ArgumentParser) -> None:
    """How to read a source, for every command that takes one."""
    parser.add_argument("--images", metavar="DIR", help="where a table's images are")
    parser.add_argument(
        "--label-column", metavar="NAME", help="the column or JSON field that holds the label"
    )
    parser.add_argument("--split-column", metavar="NAME", help="the column that holds the split; '' for none")
    parser.add_argument(
        "--group-column", metavar="NAME", help="one of patients or photographers, who are held out whole"
    )
    parser.add_argument(
        "--labels-from",
        choices=("folders", "files", "names"),
        help="where a folder's labels are: its subfolders' names, its label files, or its images' names",
    )
    parser.add_argument(
        "--allow-losses",
        action="store_const",
        const=True,
        help="go on though a class loses most of its images",
    )


def source_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of `add_source_options` that were given."""
    names = ("images", "label_column", "split_column", "group_column", "labels_from", "allow_losses")
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def add_unlabelled(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unlabelled", metavar="NAME", help="a label, such as 'Not sure', that means the image has none"
    )


def key_and_value(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key.strip(), value
