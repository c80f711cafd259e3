"""From a user's files, folders, globs and URIs to one ordered list of files."""

from __future__ import annotations

import array
import contextlib
import fnmatch
import heapq
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.files.location import SYSTEM_FOLDERS, Location, Stat, resolve, stat_of
from raydata_loaders.keys import settings_of

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# A folder with one of these in it is ours, and no part of the data around it.
STORE_MARK = "raydata-store.txt"
CACHE_MARK = "raydata-cache.txt"
# Parts of Parquet that `prepare` wrote, and the file that lies beside them until all are there.
PART_NAME = re.compile(r"part-\d{7,}-[0-9a-f]{24}\.parquet")
INCOMPLETE_MARK = "_raydata-incomplete"
BROKEN_LINK = Stat(-1, 0)


class File(NamedTuple):
    """One input, as it was when listed. `name` is its path relative to the listing's base."""

    location: Location
    name: str
    size: int
    mtime: int
    mark: int = 0

    @classmethod
    def at(cls, base: Location, name: str, stat: Stat) -> File:
        return cls((base / name).expecting(stat), name, *stat)

    @property
    def stat(self) -> Stat:
        return Stat(self.size, self.mtime, self.mark)

    def holding(self, parts: Sequence[tuple[int, Any]], copy: str | None = None) -> File:
        """The same file, read from these (offset, buffer) `parts` where they reach."""
        return self._replace(location=replace(self.location.expecting(self.stat), held=parts, copy=copy))

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()


@dataclass(frozen=True)
class Listing:
    """Files below `base`, the deepest folder that holds all the given paths."""

    base: Location
    names: list[str]
    stats: np.ndarray  # [files, 3] int64: each file's `Stat`

    def subset(self, numbers: Sequence[int]) -> Listing:
        return Listing(self.base, [self.names[at] for at in numbers], self.stats[list(numbers)])

    def where(self, test: Callable[[str], bool]) -> Listing:
        return self.subset([at for at, name in enumerate(self.names) if test(name)])

    def ending_in(self, endings: tuple[str, ...]) -> Listing:
        return self.where(lambda name: name.lower().endswith(endings))

    def files(self) -> Iterator[File]:
        return map(self.file, range(len(self.names)))

    def file(self, number: int) -> File:
        return File.at(self.base, self.names[number], Stat(*self.stats[number].tolist()))

    def in_natural_order(self) -> Listing:
        """With part2 before part10."""
        return self.subset(sorted(range(len(self.names)), key=lambda at: _natural(self.names[at])))


def shown_path(path: str) -> str:
    """An input's path for people. Data that was passed in memory lies in a file of the cache, which tells nothing."""
    if found := re.search(r"(?:^|/)memory-(\d+)-[0-9a-f]{12}(\.\w+)$", path):
        return "the data in memory" if found[2] == ".arrow" else f"item {found[1]} of the data in memory"
    return path


def composed(name: str) -> str:
    """`name` with composed accents, since macOS and Linux store the same name differently."""
    return unicodedata.normalize("NFC", name)


def _natural(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", composed(name))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def resolve_all(paths: Paths, filesystem: Any) -> list[Location]:
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else paths
    roots = [resolve(path, filesystem) for path in given]
    if not roots:
        raise LoaderError("The list of paths is empty. Pass a file, a folder, a glob or a URI.")
    first = _server(roots[0])
    for root in roots:
        if _server(root) != first:
            raise LoaderError(f"{roots[0]} and {root} are on different file systems. Copy them to one.")
    return roots


def _server(root: Location) -> tuple[Any, ...]:
    return root.scheme, root.endpoint, root.remote and settings_of(root.remote).get("endpoint_override")


def list_files(roots: Sequence[Location], extensions: Sequence[str] | None, exclude: Collection[str] = ()) -> Listing:
    """The files of `roots`, each once, sorted by name.

    Folders give their visible files with one of `extensions`, in any case, or all of them for None.
    A file named outright, or by a glob that ends in an extension, is taken whatever its extension.
    """
    endings = None if extensions is None else tuple(ending.lower() for ending in extensions)
    found, folders = _Found(), set()
    for root in roots:
        folders.add(_expand(root, endings, found).path)
    base = roots[0].with_path(posixpath.commonpath(list(folders)))
    _refuse_incomplete(base, found.paths)
    skip = len(posixpath.join(base.path, ""))
    paths, reals = found.paths, found.reals
    kept = [at for at, path in enumerate(paths) if path not in exclude]
    if reals or len(roots) > 1:
        # Of several names for one file, its own wins, and then the first in order.
        kept.sort(key=lambda at: (at in reals, paths[at]), reverse=True)
        kept = list({reals.get(at, paths[at]): at for at in kept}.values())
    for at, path in enumerate(paths):
        paths[at] = path[skip:]
    kept.sort(key=paths.__getitem__)
    kept.sort(key=lambda at: composed(paths[at]))
    return Listing(base, [paths[at] for at in kept], np.frombuffer(found.stats, np.int64).reshape(-1, 3)[kept])


class _Found:
    """Files as columns, since there may be millions. `reals` has the real path of those reached by a link."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.reals: dict[int, str] = {}
        self.stats = array.array("q")

    def add(self, path: str, real: str, stat: Stat) -> None:
        if real != path:
            self.reals[len(self.paths)] = real
        self.paths.append(path)
        self.stats.extend(stat)


def _expand(root: Location, endings: tuple[str, ...] | None, found: _Found) -> Location:
    """Add the files of `root` to `found`, and return the folder that they count from."""
    folder, pattern = root, list[str]()
    if not root.is_folder():
        if stat := root.stat():
            found.add(root.path, root.path if root.remote else os.path.realpath(root.path), stat)
            return root.parent
        while re.search(r"[*?\[]", folder.path) and not folder.is_folder():
            folder, pattern = folder.parent, [folder.name, *pattern]
        if not pattern or not folder.is_folder():
            raise LoaderError(f"{root}: there is no such file or folder. Check the path.")
        if re.search(r"\.\w+$", pattern[-1]):
            endings = None
    skip, before, others = len(posixpath.join(folder.path, "")), len(found.paths), Counter[str]()
    for path, real, stat in _walk_remote(folder) if folder.remote else _walk_local(folder, pattern):
        lost_folder = stat == BROKEN_LINK and not posixpath.splitext(path)[1]  # as on a disk that is not mounted
        if pattern and not lost_folder and not _matches(path[skip:].split("/"), pattern):
            continue
        if endings is None or lost_folder or path.lower().endswith(endings):
            found.add(path, real, stat)
        else:
            others[posixpath.splitext(path)[1] or "no extension"] += 1
    if len(found.paths) > before:
        return folder
    _refuse_incomplete(folder, [])
    if not others:
        raise LoaderError(f"{root}: {'nothing matches' if pattern else 'the folder has no files'}. Check the path.")
    raise LoaderError(
        f"{root}: no file ends in {first_few(endings or (), 20)}. It has "
        f"{first_few([f'{count} {ending}' for ending, count in others.most_common()])}. Check the path, or name "
        "the files with a glob such as folder/**/*.ext."
    )


def _refuse_incomplete(top: Location, paths: Sequence[str]) -> None:
    parts = (posixpath.split(path) for path in paths if path.endswith(".parquet"))
    folders = {folder for folder, name in parts if PART_NAME.fullmatch(name)} if paths else {top.path}
    for folder in map(top.with_path, sorted(folders)):
        if (folder / INCOMPLETE_MARK).stat():
            raise LoaderError(f"{folder}: these results are not complete. Run prepare again to finish them.")


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the glob matches the path, or a folder that holds it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(composed(parts[0]), composed(pattern[0])) and _matches(parts[1:], pattern[1:])


def _hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in SYSTEM_FOLDERS


def _walk_remote(folder: Location) -> Iterator[tuple[str, str, Stat]]:
    files = folder.files()
    ours = tuple(name[: name.rfind("/") + 1] for name in files if name.endswith((STORE_MARK, CACHE_MARK)))
    for name, stat in files.items():
        if not name.startswith(ours) and not any(map(_hidden, name.split("/"))):
            path = posixpath.join(folder.path, name)
            yield path, path, stat


def _walk_local(top: Location, pattern: list[str]) -> Iterator[tuple[str, str, Stat]]:
    """Real folders come before links to folders, and each is entered once, which ends loops.

    A link to one is entered too if other parts of the glob match its path, as it may then give other files.
    """
    by_depth = [] if "**" in pattern else pattern
    plain, linked = [(top.path, 0)], list[tuple[str, int]]()
    entered = set()
    home = os.path.realpath(top.path)
    while plain or linked:
        folder, depth = plain.pop() if plain else heapq.heappop(linked)
        real = os.path.realpath(folder)
        names = folder[len(top.path) :].split("/")
        visit = real, *(any(_matches([name], [part]) for name in names if name) for part in pattern)
        # A link up to a folder that holds the data would bring in all of its neighbours.
        if visit in entered or (depth and home.startswith(posixpath.join(real, ""))):
            continue
        entered.add(visit)
        entries = _entries(top.with_path(folder))
        if any(entry.name in (STORE_MARK, CACHE_MARK) for entry in entries):
            continue
        for entry in entries:
            if _hidden(entry.name) or not _matches([entry.name], by_depth[depth : depth + 1]):
                continue
            stat = BROKEN_LINK
            with contextlib.suppress(OSError):
                if entry.is_dir():
                    if entry.is_symlink():
                        heapq.heappush(linked, (entry.path, depth + 1))
                    else:
                        plain.append((entry.path, depth + 1))
                    continue
                found = entry.stat()
                if not entry.is_file():
                    continue
                stat = stat_of(found)
            if entry.is_symlink():
                yield entry.path, os.path.realpath(entry.path), stat
            else:
                yield entry.path, entry.path if real == folder else f"{real}/{entry.name}", stat


def _entries(folder: Location) -> list[os.DirEntry[str]]:
    return folder.retry("read", lambda: list(os.scandir(folder.path)))
