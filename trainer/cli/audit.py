"""List the wrong labels without training, from one pass of a frozen backbone.

example:
  winnow audit --data photos/ --out audit/
"""

import argparse

from winnow.trainer.cli.process import tune_process
from winnow.trainer.cli.settings import add_run_arguments, add_source_options, source_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_source_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from winnow.trainer.commands.audit import audit

    tune_process()
    audit(
        arguments.data,
        arguments.out,
        labels=arguments.labels,
        unlabelled=arguments.unlabelled,
        settings=dict(arguments.settings),
        **source_options(arguments),
    )
