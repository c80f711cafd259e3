"""Which folder names a clip's speaker, and where the folders leave that open."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping

from raydata_loaders.files.listing import composed

# LibriSpeech, LibriTTS and MLS: speaker/chapter/speaker-chapter-number.
_IN_CHAPTER = re.compile(r"(?:^|/)([^/]+)/([^/]+)/\1[-_]\2[-_][^/]*$")

NAME_THEM = (
    'Say who speaks, with speaker=lambda path: path.split("/")[-2] for the folder that holds the clip, or [-3] for the '
    "one above it"
)


def speaker_folder(path: str) -> str:
    """The clip's folder, or the one above it if the clip is named after both."""
    folder = posixpath.dirname(path)
    return posixpath.dirname(folder) if _IN_CHAPTER.search(path) else folder


def speaker_of(path: str) -> str:
    return composed(posixpath.basename(speaker_folder(path)))


def speaker_folders(paths: Iterable[str]) -> dict[str, bool]:
    """The speakers' folders of some clips, each with whether its clips bear its name, as in p225/p225_001.wav."""
    folders: dict[str, bool] = {}
    for path in paths:
        folder = speaker_folder(path)
        if folder not in folders:
            folders[folder] = posixpath.basename(folder) in re.split(r"[-_. ]", posixpath.basename(path))
    return folders


def merged_speakers(folders: Iterable[str]) -> str | None:
    """The problem, if two folders have one name."""
    seen: dict[str, str] = {}
    for folder in folders:
        first = seen.setdefault(composed(posixpath.basename(folder)), folder)
        if first != folder:
            return f"the folders {first} and {folder} may hold one speaker or two"
    return None


def nested_speakers(folders: Mapping[str, bool]) -> str | None:
    """The problem for a split, if some of the folders lie in a folder of their own, as one person's sessions do."""
    common = posixpath.dirname(posixpath.commonprefix([f"{folder}/" for folder in folders]))
    seen: dict[str, str] = {}
    for folder, named in folders.items():
        top = folder.removeprefix(common).lstrip("/").partition("/")[0]
        first = seen.setdefault(top, folder)
        if first != folder and not (named and folders[first]):
            return f"the folders {first} and {folder} may hold one speaker, whom a split could put on both sides"
    return None
