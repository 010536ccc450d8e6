"""Everything is made aside first, so that a refusal or a failed conversion leaves nothing half written."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from upath import UPath

from winnow.data_pipelines.errors import StorageError

Writer = Callable[[Path], None]


@contextmanager
def staged(writers: Mapping[UPath, Writer]) -> Iterator[dict[UPath, Path]]:
    """Each file to export, and its temporary copy."""
    with TemporaryDirectory(prefix="winnow-export-") as scratch:
        files: dict[UPath, Path] = {}
        for number, (target, write) in enumerate(writers.items()):
            stage = Path(scratch, str(number))
            try:
                stage.mkdir()
                write(stage / target.name)
            except (OSError, SafetensorError, StorageError) as error:
                cause = error.__cause__ if isinstance(error, StorageError) else error
                if not isinstance(cause, OSError | SafetensorError):
                    raise
                raise StorageError(
                    f"Could not prepare {target.name} in {Path(scratch).parent} "
                    f"({getattr(cause, 'strerror', None) or cause}). Free some space there, or set TMPDIR."
                ) from error
            made = (file for file in stage.rglob("*") if file.is_file())
            files |= {target.parent / str(file.relative_to(stage)): file for file in made}
        yield files
