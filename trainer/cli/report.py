"""Write a run's HTML report again, or compare several runs.

example: winnow report runs/ce runs/auto --out comparison.html
"""

import argparse
import logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="the folder of a finished run or audit")
    parser.add_argument(
        "--out", metavar="FILE", help="default: RUN/report.html for one run, comparison.html for several"
    )


def run(arguments: argparse.Namespace) -> None:
    from winnow.trainer.commands.report import report

    logging.getLogger("winnow").info("Open %s", report(arguments.runs, arguments.out))
