"""Folders for copies of the user's data, which other users of the machine cannot enter."""

from __future__ import annotations

import contextlib
import os

from raydata_loaders.errors import StorageError
from raydata_loaders.files.location import Location


def make_private(folder: Location) -> None:
    """Create a local folder for this user alone. One that exists keeps its permissions, as it may be meant to share."""
    if folder.remote is None:
        folder.retry("write", lambda: os.makedirs(folder.path, mode=0o700, exist_ok=True))


def close_to_others(folder: Location) -> None:
    """Take other users' access from a folder, unless it is a link, by which the user has chosen another place."""
    with contextlib.suppress(OSError):  # It is read-only, or its file system has no permissions.
        if not os.path.islink(folder.path) and os.stat(folder.path).st_mode & 0o077:
            os.chmod(folder.path, 0o700)


def own_temporary_folder(path: str, variable: str) -> Location:
    """A private folder in a place where anyone could have made it first. The environment's `variable` moves it."""
    folder = Location(path)
    make_private(folder)
    if os.lstat(path).st_uid != os.geteuid():
        raise StorageError(f"{folder}: it belongs to another user. Set {variable} to a folder of your own.")
    close_to_others(folder)
    return folder
