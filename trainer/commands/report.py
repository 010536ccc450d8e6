"""`winnow report`."""

import logging
from collections.abc import Sequence

from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import Location, exists, locate, read_file, write_file
from winnow.trainer.report.comparison import render_comparison
from winnow.trainer.report.run_page import render_run
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.runs.label_table import LabelTable

_PAGE_MARK = " \N{MIDDLE DOT} Winnow</title>\n<style>".encode()  # as in report/assets/page.html

log = logging.getLogger("winnow")


def report(runs: Sequence[Location] | Location, out: Location | None = None) -> UPath:
    """Write the report of one finished run again, or a comparison of several. Returns the page's path."""
    locations = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    folders = [RunFolder(location) for location in locations]
    if not folders:
        raise WinnowError("Name at least one run folder.")
    summaries = [run.read_summary() for run in folders]
    path = locate(out or (folders[0].report if len(folders) == 1 else "comparison.html"))
    if path.suffix.lower() not in (".html", ".htm"):
        raise WinnowError(f"{path}: the page's name must end in .html.")
    neighbour = RunFolder(path.parent)
    replaces_a_report = path == neighbour.report and exists(neighbour.info) and exists(path)
    if replaces_a_report and [run.path for run in folders] != [neighbour.path]:
        raise WinnowError(f"{path} is the report of the run in that folder. Choose another --out.")
    if not replaces_a_report and exists(path) and _PAGE_MARK not in read_file(path):
        raise WinnowError(f"{path} exists, and is not one of Winnow's pages. Choose another --out.")

    if len(folders) > 1:
        write_file(path, render_comparison(folders, summaries))
        return path
    labels = LabelTable(folders[0])
    if replaces_a_report and labels.dataset is None:
        log.warning("Kept the existing report: a new one would have no images. --out FILE writes one anyway.")
    else:
        write_file(path, render_run(summaries[0], labels))
    return path
