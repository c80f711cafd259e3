"""Which files in a folder of tables are not data, and which may not be."""

from __future__ import annotations

import glob
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Listing, list_files
from raydata_loaders.files.location import Location
from raydata_loaders.formats.dialect import ending_of
from raydata_loaders.notices import Notice, refuse_doubts

_ARROW = (".arrow", ".feather")
_MAGIC = re.compile(r"[*?\[]")
_UNDERSCORED = re.compile(r"((?:[^/]*/)*?)_[^/=]*/")
_NOTES = re.compile(r"(read_?me|licen[cs]e|copying)\.", re.IGNORECASE)
# Among plain texts, these could also be the topics of a corpus.
_LIKELY_NOTES = re.compile(r"(notice|changelog|citation|requirements)\.", re.IGNORECASE)


def _saved_shards(state: Location) -> list[str] | None:
    """The files that a `state.json` of `save_to_disk` lists, or None if it is some other file."""
    try:
        return [entry["filename"] for entry in json.loads(state.read(0, 16 << 20))["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _not_rows(listing: Listing) -> set[str]:
    """What `datasets` keeps beside its rows: descriptions, the results of `map`, and shards of an earlier save."""
    by_folder: dict[str, set[str]] = {}
    for name in listing.names:
        by_folder.setdefault(posixpath.dirname(name), set()).add(posixpath.basename(name))
    found = set()
    for folder, names in by_folder.items():
        arrows = {name for name in names if name.endswith(".arrow")}
        extra = {"dataset_dict.json"}
        if arrows and "dataset_info.json" in names:
            extra |= {"dataset_info.json", *(name for name in arrows if name.startswith("cache-"))}
        state = listing.base / posixpath.join(folder, "state.json")
        if arrows and "state.json" in names and (shards := _saved_shards(state)) is not None:
            if missing := [shard for shard in shards if shard not in names]:
                raise LoaderError(
                    f"{state}: it lists {missing[0]}, which is not there. Copy or save the dataset again."
                )
            extra |= {"state.json", *arrows.difference(shards)}
        found |= {posixpath.join(folder, name) for name in extra & names}
    return found


def list_tables(roots: Sequence[Location], extensions: Sequence[str] | None) -> Listing:
    """As `list_files`, without the files that only accompany Arrow data. One that is named outright always stays."""
    listing = list_files(roots, extensions)
    if not any(name.lower().endswith(_ARROW) for name in listing.names):
        return listing
    named, not_rows = {root.path for root in roots}, _not_rows(listing)
    return listing.where(lambda name: name not in not_rows or (listing.base / name).path in named)


def by_folder(folders: Sequence[Location], base: Location, names: Iterable[str]) -> dict[Location, list[str]]:
    """Each of `names`, which count from `base`, as it is called in the deepest of `folders` that holds it, if any."""
    by_path = {folder.path.rstrip("/"): folder for folder in folders}
    inside: dict[str, list[str]] = {}
    for name in names:
        path = above = posixpath.join(base.path, name)
        while above and above not in by_path:
            above = above.rpartition("/")[0]
        if above and above != path:
            inside.setdefault(above, []).append(path[len(above) + 1 :])
    return {by_path[path]: below for path, below in inside.items()}


def pattern(folder: Location, rest: str) -> str:
    return f"{glob.escape(str(folder).rstrip('/'))}/{rest}"


def _endings(name: str) -> str:
    """With that of any compression: ".csv.gz" for "a.csv.gz"."""
    return name[name.lower().rindex(ending_of(name)) :]


def of_its_kind(folder: Location, name: str) -> str:
    """A glob for the files that end as `name` does."""
    return pattern(folder, f"**/*{_endings(name)}")


def globs_of(listing: Listing) -> str:
    """What to pass for all of its files and no others beside them, as Python."""
    globs = [pattern(listing.base, f"**/*{end}") for end in sorted({posixpath.splitext(n)[1] for n in listing.names})]
    return repr(globs if len(globs) > 1 else globs[0])


def _is_txt(name: str) -> bool:
    return ending_of(name) == ".txt"


def _notes(names: Sequence[str], is_plain: Callable[[str], bool]) -> set[str]:
    plain = list(filter(is_plain, names))
    notes = {name for name in plain if _NOTES.match(posixpath.basename(name))}
    if len(plain) < len(names):
        notes |= {name for name in plain if _LIKELY_NOTES.match(posixpath.basename(name))}
    return notes if len(notes) < len(names) else set()


def _underscored(folder: Location, names: Sequence[str]) -> Iterator[Notice]:
    matches = [found for name in names if (found := _UNDERSCORED.match(name))]
    if 0 < len(matches) < len(names):
        others = pattern(folder, "*/" * matches[0][1].count("/") + "[!_]*")
        problem = "it may not be data, as Spark and its like keep copies and logs in folders with a leading underscore"
        fix = f"Leave the folder out with a glob such as {others!r}. If it holds data, add it to a list of the paths"
        yield Notice("underscored_files", str(folder / matches[0].string), problem, fix, len(matches))


def _odd_ones(names: Sequence[str], is_plain: Callable[[str], bool]) -> tuple[list[str], str]:
    """The files that may not be data, and what they may be instead."""
    plain = list(filter(is_plain, names))
    if 0 < len(plain) < len(names):
        return plain, "a note about the tables"
    arrows = [name for name in names if name.lower().endswith(_ARROW)]
    if 0 < len(arrows) < len(names):
        return arrows, "a converted copy of the other tables"
    firsts: dict[str, str] = {}
    if twins := [name for name in names if firsts.setdefault(name.removesuffix(_endings(name)), name) != name]:
        return twins, "a copy of the file of the same name beside it"
    return [name for name in plain if _LIKELY_NOTES.match(posixpath.basename(name))], "a note about the other files"


def _mixed(folder: Location, names: Sequence[str], is_plain: Callable[[str], bool]) -> Iterator[Notice]:
    odd, what = _odd_ones(names, is_plain)
    if 0 < len(odd) < len(names):
        others, both = of_its_kind(folder, min(set(names).difference(odd))), of_its_kind(folder, odd[0])
        fix = f"If so, pass a glob such as {others!r}. To read both kinds, pass {[others, both]}"
        if others == both:
            fix = f"If so, pass a list of the other files. To read them all, pass {both!r}"
        yield Notice("mixed_files", str(folder / odd[0]), f"it may be {what}", fix, len(odd))


def _folder_of(root: Location, listing: Listing) -> Location:
    """For a glob, the folder that it counts from. Any other root stays as it is."""
    while _MAGIC.search(root.path[len(listing.base.path) :]) and not root.is_folder() and not root.stat():
        root = root.parent
    return root


def only_data(roots: Sequence[Location], listing: Listing, is_plain: Callable[[str], bool] = _is_txt) -> Listing:
    """A listing of tables without its READMEs and licences. It raises if other files may not be data.

    A file that is named outright, or by a glob that ends in an extension, is taken whatever it is.
    """
    folders = [_folder_of(root, listing) for root in roots]
    globs = [root for root, folder in zip(roots, folders, strict=True) if root != folder]
    asked = {posixpath.splitext(root.name)[1].lower() for root in globs}
    left_out = set()
    for folder, names in by_folder(folders, listing.base, listing.names).items():
        unasked = [name for name in names if posixpath.splitext(name)[1].lower() not in asked]
        notes = _notes(unasked, is_plain)
        refuse_doubts(_underscored(folder, [name for name in names if name not in notes]))
        refuse_doubts(_mixed(folder, [name for name in unasked if name not in notes], is_plain))
        left_out |= {posixpath.relpath((folder / name).path, listing.base.path) for name in notes}
    return listing.where(lambda name: name not in left_out)
