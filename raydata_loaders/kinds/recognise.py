"""Guessing the kind of some files, and the keywords that its recipe cannot do without."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable

from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import Listing, list_files
from raydata_loaders.files.location import resolve
from raydata_loaders.files.text import codec_name
from raydata_loaders.formats.dialect import EXTENSIONS
from raydata_loaders.formats.folders import list_tables
from raydata_loaders.index.store.manifest import Manifest, is_store, read_manifest
from raydata_loaders.kinds import first_rows
from raydata_loaders.kinds.kind import Given, Guess, Kind, count_files, is_common, is_text, some_files
from raydata_loaders.kinds.registry import KINDS
from raydata_loaders.kinds.sessions import array_files
from raydata_loaders.kinds.tokens.advice import BARE_FILES
from raydata_loaders.options import Limits


def _first(takes: Callable[[Kind], bool]) -> Kind | None:
    return next(filter(takes, KINDS.values()), None)


def _of_arrays(listing: Listing, given: Given) -> Kind:
    """The kind that takes most of a few files. If none can be opened, their names decide."""
    files = some_files(listing, array_files.EXTENSIONS)
    opened = []
    for file in files:
        with contextlib.suppress(BadData), array_files.open_arrays(file, Limits()) as arrays:
            opened.append((file, {name: array.shape for name, array in arrays.items()}))
    votes = Counter(
        next(kind for kind in KINDS.values() if kind.takes_arrays(file, shapes, given))
        for file, shapes in opened or [(file, {}) for file in files]
    )
    return votes.most_common(1)[0][0]


def _of_files(listing: Listing, given: Given) -> Kind:
    if kind := _first(lambda kind: kind.owns(listing, given)):
        return kind
    kind = max(KINDS.values(), key=lambda kind: count_files(listing, kind.endings))
    if is_common(listing, kind.endings):
        return _of_arrays(listing, given) if kind.endings == array_files.EXTENSIONS else kind
    if kind := _first(lambda kind: kind.takes_records(listing, given)):
        return kind
    prose = all(is_text(file, given.get("encoding")) for file in some_files(listing, (".txt",)))
    if prose and count_files(listing, EXTENSIONS) * 2 >= len(listing.names) and "context_size" not in given:
        return KINDS[first_rows.recipe_of(listing, given)]
    return KINDS["bytes"]


def _of_store(manifest: Manifest, given: Given) -> Kind:
    """That of a table opens in other loaders too, and that of a user's `Source` as a table."""
    if manifest.recipe != "table":
        return KINDS.get(manifest.recipe, KINDS["table"])
    return next(kind for kind in KINDS.values() if kind.takes_table_store(manifest, given))


def recognise(path: str, recipe: str | None, given: Given) -> Guess:
    root = resolve(path)
    if given.get("encoding"):
        codec_name(given["encoding"])
    if is_store(root):
        manifest = read_manifest(root)
        kind = KINDS[recipe] if recipe else _of_store(manifest, given)
        settled = {name: value for name, value in manifest.options.items() if name in kind.defaults}
        return Guess(path, kind, given, kind.keywords(settled, given))
    listing = list_files([root], None)
    if any(name.endswith(".arrow") for name in listing.names):
        listing = list_tables([root], EXTENSIONS)
    kind = KINDS[recipe] if recipe else _of_files(listing, given)
    advice = kind.advise(listing, given)
    notes = [BARE_FILES] if not recipe and kind.name == "bytes" and some_files(listing, (".bin",)) else []
    notes += [advice.note] if advice.note else []
    return Guess(path, kind, given, kind.keywords(advice.keywords, given), listing, notes)
