"""Try this machine's driver, GPUs, decoder, compiler and NCCL, and say what to change.

example:
  winnow doctor    # exits with 2 if a check fails
"""

import argparse

from winnow.data_pipelines.errors import WinnowError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> None:
    from winnow.trainer.commands.doctor import doctor

    if failed := [check.name for check in doctor() if not check.passed]:
        raise WinnowError(f"These checks failed: {', '.join(failed)}.")
