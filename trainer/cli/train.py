"""Train a robust model and list the wrong labels. The same command again resumes.

examples:
  winnow train --data photos/ --out run/
  winnow train --config clothing1m_snscl.json --set epochs=5
  winnow train --from run/ --data more_photos/ --out run2/
"""

import argparse
from typing import Any

from winnow.trainer.cli.process import tune_process
from winnow.trainer.cli.settings import add_run_arguments, add_source_options, source_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add_source_options(parser)
    parser.add_argument(
        "--check", action="store_true", help="check the recipe and its paths, and do not train"
    )


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        "--config", metavar="RECIPE", help="a JSON recipe: a path, or the name of a shipped one"
    )
    parser.add_argument(
        "--from", dest="start_from", metavar="RUN", help="a finished run whose model, and data, to go on with"
    )
    parser.add_argument(
        "--method", metavar="NAME", help="auto (the default), ce, ce+snscl, pnp-soft and so on"
    )


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    from winnow.trainer.recipes.loading import named_settings

    return named_settings(
        dict(arguments.settings),
        arguments.data,
        arguments.out,
        arguments.labels,
        arguments.method,
        arguments.unlabelled,
        arguments.start_from,
        **source_options(arguments),
    )


def run(arguments: argparse.Namespace) -> None:
    import winnow.trainer.runtime.stopping  # noqa: F401 (notes the launcher, which could die during the slow imports)
    from winnow.trainer.commands.train import train
    from winnow.trainer.recipes.loading import load_request
    from winnow.trainer.training.job import check_request

    if arguments.check:
        check_request(load_request(arguments.config, given_settings(arguments)))
        print("The recipe is valid.")
    else:
        tune_process()
        train(config=arguments.config, settings=given_settings(arguments))
