"""Train a robust model and list the wrong labels. The same command again resumes.

examples:
  winnow train --data photos/ --out run/
  winnow train --config clothing1m_snscl.json --set epochs=5
"""

import argparse

from trainer.cli.settings import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        "--config", metavar="RECIPE", help="a JSON recipe: a path, or the name of a shipped one"
    )
    parser.add_argument(
        "--method", metavar="NAME", help="auto (the default), ce, ce+snscl, pnp-soft and so on"
    )


def run(arguments: argparse.Namespace) -> None:
    from trainer.train import train

    train(
        arguments.data,
        arguments.out,
        config=arguments.config,
        method=arguments.method,
        labels=arguments.labels,
        settings=dict(arguments.settings),
    )
