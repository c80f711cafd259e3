"""The pass that writes a scan's samples once all rows have been seen, as when they need a vocabulary."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from raydata_loaders.index.cache import Cache
from raydata_loaders.index.parts import FileRef, Part
from raydata_loaders.index.scanner import Call, Draft, Found, PartWriter, Runner

Shared = TypeVar("Shared")
Share = TypeVar("Share")


def _task(
    write: Callable[..., Found], share: Any, cache: Cache, shared: Any
) -> tuple[Found, list[Part], list[FileRef]]:
    out = PartWriter(cache, cache.limits)
    found = write(shared, share, out)
    out.flush()
    return found, [part for _, part in out.parts], out.files


def second_pass(
    draft: Draft,
    run: Runner,
    write: Callable[[Shared, Share, PartWriter], Found],
    shared: Shared,
    shares: Iterable[tuple[Share, Sequence[str]]],
) -> list[Any]:
    """Run `write(shared, share, out)` in a task for each share of the rows, which comes with the names of its files.

    What the tasks write and count joins the draft, in order. The result has the `info` of each.
    """
    calls = [Call(functools.partial(_task, write, share, draft.cache), files) for share, files in shares]
    infos = []
    for found, parts, files in run("Encoding", calls, shared):
        draft.parts += [(None, part) for part in parts]
        draft.files += files
        draft.counts.update(found.counts)
        infos.append(found.info)
    return infos
