"""Measure Winnow, and print tables. A stopped benchmark resumes.

examples:
  python -m benchmarks speed
  python -m benchmarks accuracy.headline --data DATA --jobs 2 --write
"""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import ROOT
from benchmarks.bench import Bench, Unavailable
from benchmarks.machine import describe_machine
from benchmarks.suites import all_tables
from benchmarks.tables import has_region, render, write_regions
from winnow.data_pipelines.cores import usable_cores

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="tables:\n  " + "\n  ".join(all_tables()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="+", metavar="SUITE", help="a suite, or one of its tables as SUITE.TABLE")
    add("--data", type=Path, help="a folder with grocery81/, cifar10n/ and food10/")
    add("--work", type=Path, default=ROOT / "runs/benchmarks", metavar="DIR", help="where results are stored")
    add("--jobs", type=int, default=1, metavar="N", help="accuracy runs at once, each on its own cores")
    add("--repeats", type=int, default=1, metavar="N", help="starts of each timed command")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for every training run")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="put the tables into the README and docs/")
    mode.add_argument("--quick", action="store_true", help="tiny sizes, to check that the tables run")
    return parser


def command_for(name: str, options: argparse.Namespace) -> str:
    """What a reader would type to get the same table."""
    words = ["python", "-m", "benchmarks", name, *(["--data", "DATA"] if options.data else [])]
    words += [f"--{flag}={count}" for flag in ("jobs", "repeats") if (count := getattr(options, flag)) > 1]
    words += [f"--set={pair}" for pair in options.set] + (["--quick"] if options.quick else [])
    return shlex.join(words)


def main(arguments: Sequence[str] | None = None) -> int:
    parser, tables = build_parser(), all_tables()
    options = parser.parse_args(arguments)
    if not 1 <= options.jobs <= usable_cores() or options.repeats < 1:
        parser.error(f"--jobs must be from 1 to {usable_cores()}, and --repeats at least 1")
    if not all("=" in pair for pair in options.set):
        parser.error("write --set as KEY=VALUE, for example seed=1")
    names: list[str] = []
    for wanted in options.names:
        matches = [name for name in tables if wanted in (name, name.partition(".")[0])]
        if not matches:
            parser.error(f"there is no {wanted!r}. The tables are {', '.join(tables)}")
        names += [name for name in matches if name not in names]
    if options.write and (unplaced := [name for name in names if not has_region(PAGES, name)]):
        parser.error(f"no page has a region that starts with <!-- benchmark: {unplaced[0]} -->")

    bench = Bench(
        work=options.work.resolve(),
        data=options.data and options.data.resolve(),
        jobs=options.jobs,
        repeats=options.repeats,
        quick=options.quick,
        settings=dict(pair.split("=", 1) for pair in options.set),
    )
    status = 0
    for name in names:
        try:
            text = render(tables[name](bench), command_for(name, options), describe_machine())
        except Unavailable as reason:
            print(f"Left out {name}: {reason}", file=sys.stderr)
            status = 1
            continue
        print(f"## {name}\n\n{text}\n", flush=True)
        if options.write:
            write_regions(PAGES, name, text)
    return status


if __name__ == "__main__":
    sys.exit(main())
