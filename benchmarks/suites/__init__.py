"""The suites. Each is a module whose `TABLES` maps a table's name to the function that measures it."""

from collections.abc import Callable
from importlib import import_module

from benchmarks.bench import Bench
from benchmarks.tables import Table

SUITES = (
    "accuracy",
    "methods",
    "audit",
    "review",
    "speed",
    "scale",
)


def all_tables() -> dict[str, Callable[[Bench], Table]]:
    """By `SUITE.TABLE`, which is also the name of the table's region in the manual."""
    return {
        f"{suite}.{name}": measure
        for suite in SUITES
        for name, measure in import_module(f"benchmarks.suites.{suite}").TABLES.items()
    }
