"""Errors that users can act on. The command line prints them without a traceback."""

import importlib
from types import ModuleType

# Named one by one, because Winnow itself is installed from a checkout and not from an index.
EXTRA_PACKAGES = {
    "cloud": "'aiohttp>=3.12' 'gcsfs>=2026.12' s3fs",
    "dali-cuda12": "'nvidia-dali-cuda120>=2.4'",
    "dali-cuda13": "'nvidia-dali-cuda130>=2.4'",
    "mlflow": "mlflow",
    "onnx": "onnx onnxscript",
    "tensorboard": "tensorboard",
    "wandb": "'wandb>=0.20'",
}
_PATH_MISTAKES: dict[type[OSError], str] = {
    FileNotFoundError: "does not exist",
    IsADirectoryError: "is a folder, where a file is needed",
    NotADirectoryError: "leads through a file, where a folder is needed",
    FileExistsError: "is a file, where a folder is needed",
}


class WinnowError(Exception):
    """A mistake in the input. The message names the cause and the remedy; trying again cannot help."""

    exit_code = 2


class StorageError(WinnowError):
    """A disk or an object store failed. The same command may succeed later."""

    exit_code = 74


def path_mistake(error: OSError) -> WinnowError | None:
    """A plain sentence if the path is at fault, and None if the storage is."""
    if (cause := _PATH_MISTAKES.get(type(error))) is None:
        return None
    return WinnowError(f"{error.filename2 or error.filename or error} {cause}. Check the path.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise WinnowError(f"{module} is not installed. Run: pip install {EXTRA_PACKAGES[extra]}") from error
