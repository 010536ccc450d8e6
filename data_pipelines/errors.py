"""Errors that users can act on. The command line prints them without a traceback."""

import importlib
from types import ModuleType


class WinnowError(Exception):
    """A mistake in the input. The message names the cause and the remedy; trying again cannot help."""

    exit_code = 2


class StorageError(WinnowError):
    """A disk or an object store failed. The same command may succeed later."""

    exit_code = 74


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise WinnowError(
            f"{module} is not installed. In Winnow's checkout, run: pip install '.[{extra}]'"
        ) from error
