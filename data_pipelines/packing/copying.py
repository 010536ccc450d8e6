"""A copy of a packed data set, for a run that must outlive the folder that holds it."""

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import MANIFEST_FILE, Dataset, is_packed
from winnow.data_pipelines.packing.folder import PackFolder
from winnow.data_pipelines.storage import Location, list_names, locate, read_file, write_file


def copy_dataset(source: Location, out: Location) -> Dataset:
    """Any number of processes may. Once the copy is made, `source` may go."""
    folder, original = PackFolder(out), locate(source)
    folder.refuse_other_files()
    with folder.locked():
        if not folder.is_finished():
            Dataset(original)
            folder.begin()
            names = {name for name in list_names(original) if not name.startswith(".")}
            for name in (*sorted(names - {MANIFEST_FILE}), MANIFEST_FILE):
                write_file(folder.path / name, read_file(original / name))
            folder.end()
    copy = Dataset(out)
    if is_packed(original) and Dataset(original).manifest.fingerprint != copy.manifest.fingerprint:
        raise WinnowError(f"{out} holds other data than {source}. Choose another --out.")
    return copy
