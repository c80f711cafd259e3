"""Where the values of an HDF5 dataset really lie: plainly in its file, or in other files."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from raydata_loaders.errors import BadData, need

KEEP_TOGETHER = "Keep the files together on a local or network disk, or save the array in this file"


def open_file(source: Any) -> Any:
    """A path or a stream, with no lock, since network disks often have none."""
    h5py = need("h5py", "sessions")
    try:
        return h5py.File(source, "r", locking=False)
    except OSError as error:
        if "locking flag" not in str(error):
            raise
        return h5py.File(source, "r")  # The user has it open in this process, and HDF5 wants the same flags.


def offset_of(dataset: Any, file: Any) -> int | None:
    """Where `file` holds the very bytes that h5py would give for `dataset`, if it does."""
    if dataset.file != file or file.userblock_size or dataset.chunks is not None or dataset.external:
        return None
    # h5py converts the types that NumPy lacks, such as bfloat16 or an integer of 12 bits.
    as_stored = dataset.id.get_type() == need("h5py", "sessions").h5t.py_create(dataset.dtype)
    return dataset.id.get_offset() if as_stored else None


def _places(name: str, own: str, variable: str) -> list[str]:
    """Where HDF5 may look for the file that the file `own` calls `name`. The environment `variable` lists folders."""
    home = os.path.dirname(own)
    listed = os.environ.get(variable, "").replace("${ORIGIN}", home).split(os.pathsep)
    folders = (*listed, home, os.path.dirname(os.path.realpath(own)), os.getcwd())
    return [os.path.join(os.getcwd(), folder, each) for each in (name, os.path.basename(name)) for folder in folders]


def _of_virtual(name: str, own: str) -> Iterator[str]:
    """A name with %b stands for numbered files, up to the first that is missing."""
    for number in itertools.count():
        places = _places(name.replace("%b", str(number)).replace("%%", "%"), own, "HDF5_VDS_PREFIX")
        yield from places
        if "%b" not in name or not any(map(os.path.isfile, places)):
            return


def _named_by(path: str) -> set[str]:
    """Damage is for the reader to find, and only if it lies in what is read."""
    h5py = need("h5py", "sessions")
    named: set[str] = set()

    def visit(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            named.update(_places(link.filename, path, "HDF5_EXT_PREFIX"))
        elif isinstance(link, h5py.HardLink) and isinstance(node := file[name], h5py.Dataset):
            for raw, _, _ in node.external or ():
                named.update(_places(raw, path, "HDF5_EXTFILE_PREFIX"))
            for source in {each.file_name for each in (node.virtual_sources() if node.is_virtual else ())} - {"."}:
                named.update(_of_virtual(source, path))

    with contextlib.suppress(OSError, RuntimeError, KeyError, ValueError, TypeError), open_file(path) as file:
        file.visititems_links(visit)
    return named


def linked_files(path: str) -> list[str]:
    """Every place where a local file's links, virtual datasets or external storage may lead, at any depth."""
    found: set[str] = set()
    waiting = [path]
    while waiting:
        for other in _named_by(waiting.pop()):
            place = os.path.join(os.path.realpath(os.path.dirname(other)), os.path.basename(other))
            if place not in found:
                found.add(place)
                waiting.append(place)
    return sorted(found)


def check_sources(dataset: Any) -> None:
    """HDF5 reads the parts of a virtual dataset that it cannot find as zeros, without a word."""
    own = dataset.file.filename
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    # A name with % is a pattern for however many files there are.
    for name, inner in {(each.file_name, each.dset_name) for each in sources if "%" not in each.file_name}:
        places = _places(name, own, "HDF5_VDS_PREFIX")
        if not any(_holds(path, inner) for path in ([own] if name == "." else places)):
            raise BadData(f"{dataset.name} has its values in {inner} of {name}, which is not there", KEEP_TOGETHER)


def _holds(path: str, name: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open_file(path) as file:
        return name in file
