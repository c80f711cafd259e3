"""A folder that holds both a training part and a held-out part, as `train.csv` beside `test.csv`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from raydata_loaders.errors import first_few
from raydata_loaders.files.location import Location
from raydata_loaders.formats.folders import by_folder, pattern
from raydata_loaders.notices import Notice, refuse_doubts

_PART = re.compile(r"(?<![a-z])((?P<train>train(ing)?)|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])")
# What the parts of one dataset may differ in: the numbers of shards, and the subsets of LibriSpeech and MNLI.
_DETAILS = {"of", "clean", "other", "matched", "mismatched"}
_ENDING = re.compile(r"\.\w+(\.(gz|bz2|xz|zstd?|lz4))?$")


def _with_folders(names: Iterable[str]) -> set[str]:
    """`names` and the folders above them, which end in a slash."""
    found = set(names)
    return found | {name[: slash.end()] for name in found for slash in re.finditer("/", name)}


def _part_of(path: str) -> tuple[tuple[str, ...], bool] | None:
    """The other words of a part's name, and whether it is for training."""
    name = path.rstrip("/").rpartition("/")[2].lower()
    if not (found := _PART.search(name)):
        return None
    rest = name[found.end() :] if path.endswith("/") else _ENDING.sub("", name[found.end() :])
    words = re.findall(r"[^\W\d_]+", f"{name[: found.start()]} {rest}")
    return tuple(word for word in words if word not in _DETAILS), bool(found["train"])


def _parts(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The training parts and the held-out ones, where both are there under what is otherwise the same name."""
    found: dict[tuple[tuple[str, ...], bool], list[str]] = {}
    for path in sorted(_with_folders(names)):
        if part := _part_of(path):
            found.setdefault(part, []).append(path)
    for (words, is_train), paths in found.items():
        if is_train and (words, False) in found:
            return paths, found[words, False]
    return [], []


def refuse_held_out(roots: Sequence[Location], base: Location, names: Iterable[str]) -> None:
    """Raise if a folder among `roots` has both kinds of part. `names` are the data files, and count from `base`.

    A file or a glob among `roots` takes what it names, as no file lies below its path.
    """
    suspects = (name for name in names if _PART.search(name.lower()))
    for folder, below in by_folder(roots, base, suspects).items():
        train, held_out = _parts(below)
        if train:
            problem = (
                f"it has a part for training ({first_few(train, 3)}) and a held-out part ({first_few(held_out, 3)})"
            )
            both = pattern(folder, "*")
            fix = f"Name the part that you want by a path, a list or a glob. To read them as one, pass {both!r}"
            refuse_doubts([Notice("held_out_parts", str(folder), problem, fix)])
