"""`winnow review`."""

import logging
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Event, Thread

import pyarrow as pa
import waitress
from waitress import wasyncore

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import Location, require_writable
from winnow.trainer.report.review import Review
from winnow.trainer.report.server import create_app
from winnow.trainer.runs.folder import RunFolder

_THREADS = 8  # a browser opens six connections


def review(run: Location, *, port: int = 0) -> None:
    """Serve the run's page on loopback until Ctrl-C. With no port, any free one is taken."""
    with serving(run, port) as address:
        print(f"Open {address}\nEach decision is saved in the run as you make it. Ctrl-C stops.", flush=True)
        with suppress(KeyboardInterrupt):
            Event().wait()


@contextmanager
def serving(run: Location, port: int = 0) -> Iterator[str]:
    """Serves in other threads, and gives the page's address."""
    folder = RunFolder(run)
    require_writable(folder.path)
    token = secrets.token_urlsafe(24)
    app = create_app(Review(folder, _refit), token)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise WinnowError(f"Cannot listen on port {port} ({error}). Choose another --port.") from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns of every burst of thumbnails
    channels: dict[int, wasyncore.dispatcher] = {}
    server = waitress.create_server(app, channels, sockets=[listener], threads=_THREADS)
    loop = Thread(target=server.run, daemon=True)
    loop.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
    finally:
        server.task_dispatcher.shutdown()  # lets a decision that is being written finish
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
        loop.join()


def _refit(run: RunFolder, decided: Mapping[str, str | None]) -> pa.Table:
    # Imported here because it loads torch, which takes longer than the rest of the start.
    from winnow.trainer.training.refit import refit

    return refit(run, decided)
