"""Flags that several commands share."""

import argparse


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


def add_unlabelled(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unlabelled", metavar="NAME", help="a label, such as 'Not sure', that means the image has none"
    )


def key_and_value(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key.strip(), value
