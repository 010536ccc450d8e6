"""Review a run's labels in a browser. Decisions are saved in the run.

example: winnow review run/
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run or audit")
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")


def run(arguments: argparse.Namespace) -> None:
    from winnow.trainer.commands.review import review

    review(arguments.run, port=arguments.port)
