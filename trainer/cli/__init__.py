"""The `winnow` command.

Each command is a module with a docstring (its summary, then an example), `add_arguments` and `run`.
They import the heavy libraries inside `run`, which keeps `--help` instant.
"""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from winnow.data_pipelines.errors import StorageError, WinnowError, path_mistake

COMMANDS = ("pack", "train", "audit", "predict", "evaluate", "export", "report", "review", "k8s", "doctor")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="winnow",
        description="Train an image classifier on wrongly labelled data, and list the wrong labels.",
        epilog="example: winnow train --data photos/ --out run/",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"winnow.trainer.cli.{name}")
        summary, _, example = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=example,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = build_parser().parse_args(arguments)
    log = logging.getLogger("winnow")
    console = logging.StreamHandler(sys.stdout)
    log.addHandler(console)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        parsed.run_command(parsed)
    except (WinnowError, OSError) as error:
        failure = error if isinstance(error, WinnowError) else path_mistake(error) or StorageError(error)
        print(f"winnow: {failure}", file=sys.stderr)
        return failure.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(console)
        log.propagate = True
    return 0
