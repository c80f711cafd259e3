"""Where the files that a table names are, and whether they are there."""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.errors import LoaderError, StorageError
from raydata_loaders.files.listing import BROKEN_LINK, File, Listing
from raydata_loaders.files.location import Location, is_uri, local_stat, normalized, resolve
from raydata_loaders.files.requests import each
from raydata_loaders.index.build import cached_index
from raydata_loaders.index.catalog import Catalog, Places
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.index import About
from raydata_loaders.index.scanner import Draft, Found
from raydata_loaders.notices import Notice, refuse_doubts
from raydata_loaders.options import Options

_TRIED = 5  # The first file may be the one that is missing.
_LISTED = 32  # For so many remote files in a folder, listing it likely takes fewer requests than asking for each.
_STATS_AT_ONCE = 4096
_BUCKET = re.compile(r"(s3|gs|gcs)://(?=[\w.-]+/)")


class Habits(NamedTuple):
    """How the tables of one kind of data name their files."""

    plural: str  # for messages, such as "clips"
    folders: Sequence[str]  # beside a table, in which its files often are
    endings: tuple[str, ...]  # of such files
    implied: Sequence[str] = ()  # the endings to try for a path that has none


class Root(NamedTuple):
    """A file's path counts from `folder`, without `prefix` if it begins with that, and with `ending` after it."""

    folder: Location
    prefix: str = ""
    ending: str = ""

    def path(self, written: str) -> str:
        path = posixpath.join(self.folder.path, written.replace("\\", "/").removeprefix(self.prefix) + self.ending)
        if "/." not in path and "//" not in path:
            return path
        return posixpath.normpath(path) if self.folder.remote else normalized(path)


def _folders(table: Location, root: Location | None, habits: Habits) -> tuple[list[Location], list[Location]]:
    """Where to look: the folders nearby, and those above them."""
    top = table.parent if root is None else root
    above = [top]
    while root is None and (parent := above[-1].parent).path not in (above[-1].path, ""):
        above.append(parent)
    return [top, *(top / name for name in habits.folders)], above[1:]


def _as_written(written: str, folders: Sequence[Location], filesystem: Any) -> list[Root]:
    if bucket := _BUCKET.match(written):
        # Only the bucket is taken from the table. The server and the keys are the user's.
        top = folders[0] if folders[0].scheme == bucket[1] else resolve("/".join(written.split("/")[:3]), filesystem)
        return [Root(top.with_path(""), bucket[0])]
    return [] if is_uri(written) else [Root(Location("/"))] if written.startswith("/") else list(map(Root, folders))


def _moved(written: str, near: list[Location], above: list[Location]) -> Iterator[list[Root]]:
    """Without more and more of the path's leading folders, which may be another machine's, or a placeholder."""
    for slash in re.finditer("/+", written):
        # A bare name could be any file's, so it is not looked for in the folders above.
        folders = near + above if "/" in written[slash.end() :] else near
        yield [Root(folder, written[: slash.end()]) for folder in folders]


def _holds(root: Root, written: str) -> bool:
    try:
        return root.folder.with_path(root.path(written)).stat() is not None
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError | NotADirectoryError):  # A folder above may be closed to us.
            return False
        raise


def _find_root(
    table: Location, names: Sequence[str], habits: Habits, root: Location | None, options: Options
) -> tuple[Root, Notice | None]:
    """The first place that holds the first of the files `names`, or failing that one of a few others."""
    near, above = _folders(table, root, habits)
    tried = [name.replace("\\", "/") for name in dict.fromkeys([*names[:2], *names[:: 1 + len(names) // _TRIED]])]
    plain = ((name, _as_written(name, near + above, options.filesystem), False) for name in tried)
    moved = ((name, roots, root is None) for name in tried for roots in _moved(name, near, above))
    files = habits.plural
    for name, roots, doubtful in itertools.chain(plain, moved):
        endings = [""] if name.lower().endswith(habits.endings) else ["", *habits.implied]
        roots = [place._replace(ending=ending) for place in roots for ending in endings]
        holding = each(functools.partial(_holds, written=name), roots, options.limits.requests)
        for found in itertools.compress(roots, holding):
            problem = f"its {files} are not where it says, but are found with {found.folder}/ for {found.prefix!r}"
            fix = f"Restore the {files}, or if those are the ones, pass root={str(found.folder)!r}"
            return found, Notice(f"moved_{files}", str(table), problem, fix) if doubtful else None
    within = " or ".join(f"{name}/" for name in habits.folders)
    where = f"in {root}" if root else f"beside it, in {within}, or in a folder above it"
    raise LoaderError(
        f"{table}: its {files} are missing: those such as {names[0]} are not {where}. Pass root= the folder that its "
        f"paths count from, and check that the {files} were copied."
    )


def _local_stats(paths: Sequence[str]) -> list[Any]:
    stats = []
    for path in paths:
        try:
            stats.append(local_stat(path) or BROKEN_LINK)
        except OSError:
            stats.append(Location(path).stat() or BROKEN_LINK)  # which tries again, and names it
    return stats


def _stats_of(top: Location, paths: Sequence[str], in_flight: int) -> np.ndarray:
    """The `Stat` of each of the whole `paths` on the file system of `top`, with the size -1 for a missing one."""
    if top.remote is None:
        parts = (paths[at : at + _STATS_AT_ONCE] for at in range(0, len(paths), _STATS_AT_ONCE))
        return np.concatenate([np.zeros((0, 3), np.int64), *(np.array(_local_stats(part), np.int64) for part in parts)])
    by_folder: dict[str, list[int]] = {}
    for at, path in enumerate(paths):
        by_folder.setdefault(posixpath.dirname(path), []).append(at)
    listed = [folder for folder, places in by_folder.items() if len(places) >= _LISTED]
    asked = [at for places in by_folder.values() if len(places) < _LISTED for at in places]
    stats = np.empty((len(paths), 3), np.int64)

    def of_folder(folder: str) -> None:
        files = top.with_path(folder).files()
        stats[by_folder[folder]] = [files.get(paths[at][len(folder) + 1 :], BROKEN_LINK) for at in by_folder[folder]]

    def of_file(at: int) -> None:
        stats[at] = top.with_path(paths[at]).stat() or BROKEN_LINK

    each(of_folder, listed, in_flight)
    each(of_file, asked, in_flight)
    return stats


def files_at(base: Location, names: Sequence[str], in_flight: int) -> list[File | None]:
    """The files of these `names` below `base`, with None for each that is not there."""
    listing = Listing(base, list(names), _stats_of(base, [(base / name).path for name in names], in_flight))
    return [file if file.size >= 0 else None for file in listing.files()]


def list_named(
    tables: Catalog, names: Iterable[str], counts: np.ndarray, habits: Habits, root: Location | None, options: Options
) -> tuple[Listing, dict[int, Notice]]:
    """The files `names`, of which each input of `tables` in turn has its `counts`. A missing one has the size -1.

    The notices are for the inputs, by their numbers, whose files are not where they say.
    """
    written = iter(names)
    paths: list[str] = []
    moved: dict[int, Notice] = {}
    top = None
    for number in np.flatnonzero(counts).tolist():
        table = tables.input(number).location
        own = list(itertools.islice(written, counts[number]))
        found, notice = _find_root(table, own, habits, root, options)
        top = top or found.folder
        if (top.scheme, top.endpoint) != (found.folder.scheme, found.folder.endpoint):
            raise LoaderError(f"{table}: its {habits.plural} are on another file system than {top}. Copy them to one.")
        paths += map(found.path, own)
        if notice:
            moved[number] = notice
    assert top is not None
    base = top.with_path(os.path.dirname(os.path.commonprefix(paths)))
    skip = len(os.path.join(base.path, ""))
    return Listing(base, [path[skip:] for path in paths], _stats_of(top, paths, options.limits.requests)), moved


def catalog_of(
    listing: Listing, tables: Catalog, options: dict[str, Any], how: Any, fill: Callable[[Draft], None]
) -> Catalog:
    """With a sample for each file that `list_named` gave, and what `fill` adds, which depends on `how`."""

    def fill_all(draft: Draft) -> None:
        draft.found = dict.fromkeys(range(len(listing.names)), [Found(1)])
        draft.blobs = True
        fill(draft)

    cache = tables.places.cache
    key = [how, str(listing.base), listing.base.endpoint]
    index = cached_index(key, listing, cache, About(tables.about.recipe, options), fill_all)
    return Catalog(index, Places(listing.base, cache), tables.limits)


def open_named(tables: Catalog, column: str, habits: Habits, root: Location | None, options: Options) -> Catalog:
    """`tables`, with the files that its `column` of text names as its `bulk`.

    Like a folder, those are listed each time, so that a changed one is noticed.
    """
    ids = np.arange(tables.index.num_samples)
    names = map(str.strip, Gatherer(tables, stage=False).fetch(ids, [column]).strings(column))
    listing, moved = list_named(tables, names, np.diff(tables.index.starts), habits, root, options)
    refuse_doubts(moved.values())
    files = catalog_of(listing, tables, {}, "named", lambda draft: None)
    return Catalog(tables.arrays, tables.places, options.limits, tables.of_listing, files)
