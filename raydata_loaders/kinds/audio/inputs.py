"""What some paths hold: clips, or manifests and archives that list utterances. And what is doubtful about that."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raydata_loaders.errors import BadData, LoaderError, some
from raydata_loaders.files.listing import File, Listing, composed, list_files
from raydata_loaders.files.location import Location
from raydata_loaders.files.requests import each
from raydata_loaders.formats import tars
from raydata_loaders.formats.dialect import Dialect, ending_of
from raydata_loaders.formats.folders import list_tables, only_data, pattern
from raydata_loaders.kinds.audio import decoder
from raydata_loaders.kinds.audio.formats import manifests
from raydata_loaders.kinds.audio.formats.fields import Fields, Picker
from raydata_loaders.kinds.audio.formats.manifests import Manifest
from raydata_loaders.kinds.audio.speaker_folders import NAME_THEM, merged_speakers, speaker_folders
from raydata_loaders.notices import Notice
from raydata_loaders.options import Limits

_LISTS = (*manifests.ENDINGS, *tars.ENDINGS)
ENDINGS = (*decoder.SOUNDS, *decoder.MELS, *_LISTS)

COLUMNAR = (".parquet", ".arrow", ".feather")
_PEEKS = 12
_UNSPLIT_BYTES = 1 << 20  # No scan cuts a smaller file into pieces.
_ROWS_PEEKED = 1000
_CHAPTER_TEXTS = (".trans.txt", ".trans.tsv")


@dataclass(frozen=True)
class Inputs:
    """`listing` has clips, or else files that list utterances, with any that lie `beside` each, by their names.

    A file that is a key of `beside` is scanned in one piece.
    """

    listing: Listing
    has_clips: bool
    beside: dict[str, dict[str, File]] = field(default_factory=dict)
    by_line: Sequence[str] = ()  # those that are called .json and hold JSON Lines
    unused: Sequence[str] = ()  # manifests and archives among the clips, or manifests among the archives
    by_ending: bool = False  # Every path names the ending of its clips, so it takes what it names.


def is_list(name: str) -> bool:
    return name.lower().endswith(_LISTS) or manifests.is_kaldi(name)


def recognised(listing: Listing, numbers: Sequence[int], fields: Fields, dialect: Dialect, limits: Limits) -> list[int]:
    """The manifests among these files. Only the likeliest few are opened, since each clip may have a text file."""

    def rank(at: int) -> tuple[int, bool]:
        return listing.names[at].count("/"), ending_of(listing.names[at]) == ".txt"

    def is_manifest(at: int) -> bool:
        return Manifest(listing.file(at), {}, fields, dialect, limits).recognised()

    likely = [at for at in numbers if not listing.names[at].lower().endswith((*_CHAPTER_TEXTS, *tars.ENDINGS))]
    likely = sorted(sorted(likely, key=rank)[:_PEEKS])
    return [at for at in likely if is_manifest(at)]


def _sibling(base: Location, name: str, other: str | None) -> File | None:
    if other is None:
        return None
    path = posixpath.join(posixpath.dirname(name), other)
    return (stat := (base / path).stat()) and File.at(base, path, stat)


def leaders(listing: Listing) -> Listing:
    """With `segments` for a `wav.scp`, and supervisions for recordings, wherever those lie beside them."""
    files = {}
    for at, name in enumerate(listing.names):
        file = _sibling(listing.base, name, manifests.leader(posixpath.basename(name))) or listing.file(at)
        files[file.name] = file.stat
    return Listing(listing.base, list(files), np.array(list(files.values()), np.int64).reshape(-1, 3))


def _of_lists(listing: Listing, fields: Fields, dialect: Dialect, limits: Limits) -> Inputs:
    listing = leaders(listing)
    wanted = [
        (name, other) for name in listing.names for other in manifests.companions(posixpath.basename(name), fields)
    ]
    beside: dict[str, dict[str, File]] = {}
    found = each(lambda pair: _sibling(listing.base, *pair), wanted, limits.requests)
    for (name, other), file in zip(wanted, found, strict=True):
        if file:
            beside.setdefault(name, {})[other] = file
    large = map(listing.file, np.flatnonzero(listing.stats[:, 0] > _UNSPLIT_BYTES).tolist())
    files = [file for file in large if ending_of(file.name) in (".json", ".jsonl")]
    # Any two of Lhotse's cuts may list one supervision.
    is_lhotses = each(lambda file: manifests.is_lhotses(file, dialect, limits), files, limits.requests)
    beside = {file.name: {} for file in itertools.compress(files, is_lhotses)} | beside
    files = [listing.file(at) for at, name in enumerate(listing.names) if ending_of(name) == ".json"]
    by_line = each(lambda file: manifests.is_json_lines(file, dialect, limits), files, limits.requests)
    return Inputs(listing, False, beside, [file.name for file in itertools.compress(files, by_line)])


def _in_folders(
    roots: Sequence[Location], listing: Listing, fields: Fields, dialect: Dialect, limits: Limits
) -> Listing:
    """The data of folders that have no clips: their archives, or else their tables, or else a manifest in each."""
    if numbers := [at for at, name in enumerate(listing.names) if name.lower().endswith(tars.ENDINGS)]:
        return listing.subset(numbers)
    if any(name.lower().endswith(COLUMNAR) for name in listing.names):
        listing = list_tables(roots, (*COLUMNAR, ".json"))
        tables = [at for at, name in enumerate(listing.names) if name.lower().endswith(COLUMNAR)]
        return only_data(roots, listing.subset(tables))
    if not (numbers := recognised(listing, range(len(listing.names)), fields, dialect, limits)):
        raise LoaderError(
            f"{roots[0]}: there is no audio, and no manifest that names any, only {some(listing.names, 5)}. "
            "Check the path, and that the clips were copied."
        )
    found = leaders(listing.subset(numbers))
    # Manifests whose names differ only in a number are parts of one.
    if len({re.sub("[0-9]+", "0", name) for name in found.names}) > len(roots):
        raise LoaderError(f"{roots[0]}: it has several manifests: {some(found.names)}. Name those that you want.")
    return found


def find(
    roots: Sequence[Location], exclude: Collection[str], fields: Fields, dialect: Dialect, limits: Limits
) -> Inputs:
    """For a folder with clips in it, those clips, whatever else it holds."""
    listing = list_files(roots, ENDINGS, exclude)
    lists = [at for at, name in enumerate(listing.names) if is_list(name)]
    named = any(is_list(root.name) and not root.is_folder() for root in roots) if lists else False
    if not lists:
        return Inputs(listing, True, by_ending=all(root.name.lower().endswith(ENDINGS) for root in roots))
    if len(lists) == len(listing.names):
        data = listing if named else _in_folders(roots, listing, fields, dialect, limits)
        found = _of_lists(data, fields, dialect, limits)
        if named or not data.names[0].lower().endswith(tars.ENDINGS):
            return found
        return replace(found, unused=listing.subset(recognised(listing, lists, fields, dialect, limits)).names)
    clips = listing.subset(sorted(set(range(len(listing.names))).difference(lists)))
    if named:
        raise LoaderError(
            f"{listing.base / listing.names[lists[0]]} lists utterances, and {clips.names[0]} is a clip. "
            "Pass one kind, or make a loader of each and mix() them."
        )
    stems = set(map(_stem, clips.names))
    unused = recognised(listing, lists, fields, dialect, limits)
    unused = [at for at in unused if _may_name(stems, listing.file(at), fields, dialect, limits)]
    unused += [at for at in lists if listing.names[at].lower().endswith(tars.ENDINGS[0])]
    return Inputs(clips, True, unused=leaders(listing.subset(unused)).names)


def _stem(path: str) -> str:
    return composed(posixpath.basename(path.strip().replace("\\", "/")).partition(".")[0])


def _may_name(stems: Collection[str], file: File, fields: Fields, dialect: Dialect, limits: Limits) -> bool:
    """Any two columns of text look like a manifest, so one of the first rows must show that it is about the clips."""
    if ending_of(file.name) not in (".txt", ".csv", ".tsv"):
        return True
    fields = Fields({**fields.named, "text": None})
    pick = Picker(fields)
    with contextlib.suppress(BadData):
        for row in itertools.islice(Manifest(file, {}, fields, dialect, limits).rows(0, file.size), _ROWS_PEEKED):
            column = None if isinstance(row.record, BadData) else pick.roles(row.record).get("audio")
            if isinstance(row.record, BadData) or column is None or _stem(str(row.record[column])) in stems:
                return True
        return False
    return True


def clip_globs(clips: Listing) -> str:
    """What to pass for all of a folder's clips and nothing else, as Python."""
    endings = sorted({posixpath.splitext(name)[1] for name in clips.names})
    globs = [pattern(clips.base, f"**/*{ending}") for ending in endings]
    return repr(globs if len(globs) > 1 else globs[0])


def review(found: Inputs, by_folder: bool) -> Iterator[Notice]:
    """What is doubtful about a folder of clips. `by_folder` says that folders name the speakers."""
    base, names = found.listing.base, found.listing.names
    if found.unused:
        problem = f"it has both clips and lists of utterances ({some(found.unused)}), which give other samples"
        fix = f"Pass the path of the list that you want, or for the clips alone {clip_globs(found.listing)}"
        yield Notice("unused_manifests", str(base), problem, fix)
    stems: dict[str, str] = {}
    twins = [name for name in names if stems.setdefault(composed(name.rpartition(".")[0] or name), name) != name]
    if twins and not found.by_ending:
        first = stems[composed(twins[0].rpartition(".")[0])]
        problem = f"it lies beside {posixpath.basename(first)}, so one clip may be there twice"
        one_format = pattern(base, f"**/*{posixpath.splitext(first)[1]}")
        fix = f"Pick one format, as with {one_format!r}, or if they differ, pass {clip_globs(found.listing)}"
        yield Notice("twin_clips", str(base / twins[0]), problem, fix, len(twins))
    if by_folder and (merged := merged_speakers(speaker_folders(names))):
        yield Notice("merged_speakers", str(base), merged, NAME_THEM)
