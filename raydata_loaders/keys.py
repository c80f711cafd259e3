"""Keeping keys out of pickles, which end up in checkpoints.

`withheld` wraps a value that has keys in a `Secret`. `runtime/ray/keyring.py` gets those to the tasks by another way.
"""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow.fs as pafs

SECRET_NAME = re.compile("key|secret|token|pass|credential|auth", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/@:]*:[^@]*@")


@dataclass(frozen=True, repr=False)
class _Call:
    """Is unpickled as `make(*args)`."""

    make: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make, self.args


@dataclass(frozen=True, repr=False)
class Secret(_Call):
    """Stands for `value` in a pickle. Where that is not to be had, `make(*args)` gives the same without its keys."""

    value: Any


def withheld(value: Any) -> Any:
    """What to pickle in place of a URI, a dict of settings or a file system."""
    if isinstance(value, pafs.SubTreeFileSystem):
        return _Call(pafs.SubTreeFileSystem, (value.base_path, withheld(value.base_fs)))
    if isinstance(value, pafs.PyFileSystem) and isinstance(value.handler, pafs.FSSpecHandler):
        return _Call(pafs.PyFileSystem, (_Call(pafs.FSSpecHandler, (withheld(value.handler.fs),)),))
    if isinstance(value, pafs.FileSystem) or hasattr(value, "storage_options"):
        make, args, *_ = value.__reduce__()
    elif isinstance(value, str | Mapping):
        make, args = _same, (value,)
    else:
        return value
    keyless = _keyless(args)
    if keyless == args:
        return value
    if isinstance(value, pafs.FileSystem):
        return Secret(_reopen, (make, keyless), value)
    return Secret(make, keyless, value)


def _same(value: Any) -> Any:
    return value


def _reopen(make: Callable[..., pafs.FileSystem], args: tuple[Any, ...]) -> pafs.FileSystem:
    return with_keys_from_environment(make(*args))


def _keyless(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_keyless, value))
    if isinstance(value, Mapping):
        return {name: _keyless(item) for name, item in value.items() if not _is_key(name, item)}
    if isinstance(value, str):
        return _LOGIN.sub("", value, count=1)
    return withheld(value)


def _is_key(name: Any, value: Any) -> bool:
    return bool(SECRET_NAME.search(str(name)) and value and not isinstance(value, numbers.Number))


def settings_of(filesystem: pafs.FileSystem) -> dict[str, Any]:
    return dict(filesystem.__reduce__()[1][0]) if filesystem.type_name in ("s3", "gcs") else {}


def with_keys_from_environment(filesystem: pafs.FileSystem) -> pafs.FileSystem:
    """The workers of a running cluster do not see our environment, so the file system takes the keys along."""
    settings = settings_of(filesystem) if filesystem.type_name == "s3" else {}
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if not settings or settings.get("access_key") or settings.get("anonymous") or not (key and secret):
        return filesystem
    settings.update(access_key=key, secret_key=secret, session_token=os.environ.get("AWS_SESSION_TOKEN"))
    if not settings.get("endpoint_override"):
        settings["endpoint_override"] = os.environ.get("AWS_ENDPOINT_URL_S3", os.environ.get("AWS_ENDPOINT_URL"))
    return pafs.S3FileSystem(**settings)
