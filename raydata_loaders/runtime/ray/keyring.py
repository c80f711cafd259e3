"""How a `Secret` travels: its pickle holds only a name, by which this process and those of its Ray job find it."""

from __future__ import annotations

import copyreg
import functools
import hashlib
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from raydata_loaders.keys import Secret
from raydata_loaders.runtime.ray import cluster, internals

_known: dict[str, bytes] = {}


@functools.cache
def _name(pickled: bytes) -> str:
    """The same in every rank, so that they share one loader. The hash is slow, as a password may be weak."""
    return hashlib.pbkdf2_hmac("sha256", pickled, b"raydata_loaders", 100_000).hex()


def _by_name(secret: Secret) -> tuple[Any, ...]:
    pickled = pickle.dumps(secret.value)
    name = _name(pickled)
    _known[name] = pickled
    if cluster.session():
        internals.put_for_job(name, pickled)
    return _recall, (name, secret.make, secret.args)


def _recall(name: str, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if name not in _known and cluster.session() and (pickled := internals.get_for_job(name)):
        _known[name] = pickled
    return pickle.loads(_known[name]) if name in _known else make(*args)


def _to_child(secret: Secret) -> tuple[Any, ...]:
    """A spawned process is no part of a Ray job, and gets its arguments through a pipe."""
    return pickle.loads, (pickle.dumps(secret.value),)


def register() -> None:
    copyreg.pickle(Secret, _by_name)
    ForkingPickler.register(Secret, _to_child)
