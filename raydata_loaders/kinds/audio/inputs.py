"""What some paths hold: clips, or manifests and archives that list utterances. And what is doubtful about that."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raydata_loaders.columns.named_files import files_at
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.files.listing import File, Listing, composed, list_files
from raydata_loaders.files.location import Location
from raydata_loaders.files.requests import each
from raydata_loaders.formats import tars
from raydata_loaders.formats.dialect import Dialect, ending_of
from raydata_loaders.formats.folders import globs_of, list_tables, of_its_kind, only_data
from raydata_loaders.kinds.audio import decoder
from raydata_loaders.kinds.audio.formats import manifests
from raydata_loaders.kinds.audio.formats.fields import Fields, Picker
from raydata_loaders.kinds.audio.formats.manifests import SpeechManifest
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
class AudioInputs:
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


def recognised(listing: Listing, fields: Fields, dialect: Dialect, limits: Limits) -> Listing:
    """The manifests among these files. Only the likeliest few are opened, since each clip may have a text file."""
    likely = (n for n in listing.names if is_list(n) and not n.lower().endswith((*_CHAPTER_TEXTS, *tars.ENDINGS)))
    peeked = set(sorted(likely, key=lambda name: (name.count("/"), ending_of(name) == ".txt"))[:_PEEKS])
    listing = listing.where(peeked.__contains__)
    found = {file.name for file in listing.files() if SpeechManifest(file, {}, fields, dialect, limits).recognised()}
    return listing.where(found.__contains__)


def _siblings(base: Location, pairs: Sequence[tuple[str, str]], limits: Limits) -> Iterator[tuple[str, str, File]]:
    """For each pair of names, the file of the second that lies beside the first, if there is one."""
    files = files_at(base, [posixpath.join(posixpath.dirname(name), other) for name, other in pairs], limits.requests)
    return ((name, other, file) for (name, other), file in zip(pairs, files, strict=True) if file)


def leaders(listing: Listing, limits: Limits) -> Listing:
    """With `segments` for a `wav.scp`, and supervisions for recordings, wherever those lie beside them."""
    wanted = [(name, other) for name in listing.names if (other := manifests.leader(posixpath.basename(name)))]
    found = {name: file for name, _, file in _siblings(listing.base, wanted, limits)}
    stats = {file.name: file.stat for file in (found.get(own.name, own) for own in listing.files())}
    return Listing(listing.base, list(stats), np.array(list(stats.values()), np.int64).reshape(-1, 3))


def _of_lists(listing: Listing, fields: Fields, dialect: Dialect, limits: Limits) -> AudioInputs:
    listing = leaders(listing, limits)
    wanted = [
        (name, other) for name in listing.names for other in manifests.companions(posixpath.basename(name), fields)
    ]
    beside: dict[str, dict[str, File]] = {}
    for name, other, file in _siblings(listing.base, wanted, limits):
        beside.setdefault(name, {})[other] = file
    jsons = list(listing.where(lambda name: ending_of(name) in (".json", ".jsonl")).files())
    files = [file for file in jsons if file.size > _UNSPLIT_BYTES]
    # Any two of Lhotse's cuts may list one supervision.
    is_lhotses = each(lambda file: manifests.is_lhotses(file, dialect, limits), files, limits.requests)
    beside = {file.name: {} for file in itertools.compress(files, is_lhotses)} | beside
    files = [file for file in jsons if ending_of(file.name) == ".json"]
    by_line = each(lambda file: manifests.is_json_lines(file, dialect, limits), files, limits.requests)
    return AudioInputs(listing, False, beside, [file.name for file in itertools.compress(files, by_line)])


def _in_folders(
    roots: Sequence[Location], listing: Listing, fields: Fields, dialect: Dialect, limits: Limits
) -> Listing:
    """The data of folders that have no clips: their archives, or else their tables, or else a manifest in each."""
    if (archives := listing.ending_in(tars.ENDINGS)).names:
        return archives
    if listing.ending_in(COLUMNAR).names:
        return only_data(roots, list_tables(roots, (*COLUMNAR, ".json")).ending_in(COLUMNAR))
    if not (found := leaders(recognised(listing, fields, dialect, limits), limits)).names:
        raise LoaderError(
            f"{roots[0]}: there is no audio, and no manifest that names any, only {first_few(listing.names, 5)}. "
            "Check the path, and that the clips were copied."
        )
    # Manifests whose names differ only in a number are parts of one.
    if len({re.sub("[0-9]+", "0", name) for name in found.names}) > len(roots):
        raise LoaderError(f"{roots[0]}: it has several manifests: {first_few(found.names)}. Name those that you want.")
    return found


def find(
    roots: Sequence[Location], exclude: Collection[str], fields: Fields, dialect: Dialect, limits: Limits
) -> AudioInputs:
    """For a folder with clips in it, those clips, whatever else it holds."""
    listing = list_files(roots, ENDINGS, exclude)
    lists = listing.where(is_list)
    if not lists.names:
        return AudioInputs(listing, True, by_ending=all(root.name.lower().endswith(ENDINGS) for root in roots))
    named = any(is_list(root.name) and not root.is_folder() for root in roots)
    if not (clips := listing.where(lambda name: not is_list(name))).names:
        data = listing if named else _in_folders(roots, listing, fields, dialect, limits)
        found = _of_lists(data, fields, dialect, limits)
        if named or not tars.is_tar(data.names[0]):
            return found
        return replace(found, unused=recognised(lists, fields, dialect, limits).names)
    if named:
        raise LoaderError(
            f"{listing.base / lists.names[0]} lists utterances, and {clips.names[0]} is a clip. "
            "Pass one kind, or make a loader of each and mix() them."
        )
    stems, likely = set(map(_stem, clips.names)), recognised(lists, fields, dialect, limits)
    unused = likely.subset(
        [at for at, it in enumerate(likely.files()) if _may_name(stems, it, fields, dialect, limits)]
    )
    return AudioInputs(clips, True, unused=[*leaders(unused, limits).names, *lists.ending_in(tars.ENDINGS[:1]).names])


def _stem(path: str) -> str:
    return composed(posixpath.basename(path.strip().replace("\\", "/")).partition(".")[0])


def _may_name(stems: Collection[str], file: File, fields: Fields, dialect: Dialect, limits: Limits) -> bool:
    """Any two columns of text look like a manifest, so one of the first rows must show that it is about the clips."""
    if ending_of(file.name) not in (".txt", ".csv", ".tsv"):
        return True
    fields = Fields({**fields.named, "text": None})
    pick = Picker(fields)
    with contextlib.suppress(BadData):
        for row in itertools.islice(SpeechManifest(file, {}, fields, dialect, limits).rows(0, file.size), _ROWS_PEEKED):
            column = None if isinstance(row.record, BadData) else pick.roles(row.record).get("audio")
            if isinstance(row.record, BadData) or column is None or _stem(str(row.record[column])) in stems:
                return True
        return False
    return True


def review(found: AudioInputs, by_folder: bool) -> Iterator[Notice]:
    """What is doubtful about a folder of clips. `by_folder` says that folders name the speakers."""
    base, names = found.listing.base, found.listing.names
    if found.unused:
        problem = f"it has both clips and lists of utterances ({first_few(found.unused)}), which give other samples"
        fix = f"Pass the path of the list that you want, or for the clips alone {globs_of(found.listing)}"
        yield Notice("unused_manifests", str(base), problem, fix)
    stems: dict[str, str] = {}
    twins = [name for name in names if stems.setdefault(composed(name.rpartition(".")[0] or name), name) != name]
    if twins and not found.by_ending:
        first = stems[composed(twins[0].rpartition(".")[0])]
        problem = f"it lies beside {posixpath.basename(first)}, so one clip may be there twice"
        one_format = of_its_kind(base, first)
        fix = f"Pick one format, as with {one_format!r}, or if they differ, pass {globs_of(found.listing)}"
        yield Notice("twin_clips", str(base / twins[0]), problem, fix, len(twins))
    if by_folder and (merged := merged_speakers(speaker_folders(names))):
        yield Notice("merged_speakers", str(base), merged, NAME_THEM)
