"""`convert_pgn`: from the games of PGN files to chess shards, in tasks."""

from __future__ import annotations

import functools
import io
import itertools
import json
import os
import re
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files import compression
from raydata_loaders.files.listing import File, Paths, list_files, resolve_all
from raydata_loaders.files.location import Location, refuse_scratch, resolve
from raydata_loaders.files.parsers import refuse_stand_ins
from raydata_loaders.files.text import Text
from raydata_loaders.index.scanner import Call
from raydata_loaders.kinds.tables.pgn import ENDINGS, game_start, game_texts
from raydata_loaders.options import Limits, check_int, shared
from raydata_loaders.runtime.calls import runner

Rows = Mapping[str, np.ndarray]
Encode = Callable[[str], Rows | str]

_PACKED_TASKS = 64  # Each unpacks the whole file, which is hundreds of times quicker than converting it.
_PACKING_RATIO = 8


class GameRange(NamedTuple):
    """A task's games: those that begin in a range of bytes.

    A compressed file can only be read from its start. So its games are counted off in runs of `run_characters`, and
    `tasks` tasks take turns at them.
    """

    file: File
    start: int
    stop: int
    turn: int = 0
    tasks: int = 1
    run_characters: int = sys.maxsize


def shares(file: File, piece_bytes: int) -> list[GameRange]:
    starts = range(0, max(1, file.size), piece_bytes)
    if file.suffix not in compression.ENDINGS:
        return [GameRange(file, start, start + piece_bytes) for start in starts]
    tasks = min(_PACKED_TASKS, len(starts))
    return [GameRange(file, 0, file.size, turn, tasks, piece_bytes * _PACKING_RATIO) for turn in range(tasks)]


def games(share: GameRange) -> Iterator[tuple[int, str]]:
    """Each game of the share, with the number of its run."""
    file, start, stop = share.file, share.start, share.stop
    refuse_stand_ins(file)
    # Moves are ASCII and Latin-1 decodes any byte, so names in another encoding do no harm.
    text = Text(file, "iso8859-1", Limits(decompressed_bytes=sys.maxsize, compression_ratio=sys.maxsize))
    read = 0
    if text.splittable:
        start, stop = game_start(file, start), game_start(file, stop)
    for game in game_texts(text.lines(start, stop)):
        run, read = read // share.run_characters, read + len(game)
        if run % share.tasks == share.turn:
            yield run, game


def save_shard(encoded: Sequence[Rows], out: Location) -> str:
    """Under a hidden name, so that a conversion that was cut short leaves nothing that loads."""
    import torch

    data, name = io.BytesIO(), f".{uuid.uuid4().hex}.shard"
    torch.save({key: torch.from_numpy(np.concatenate([game[key] for game in encoded])) for key in encoded[0]}, data)
    (out / name).write_bytes(data.getbuffer())
    return name


def convert(
    share: GameRange, encode: Encode, out: Location, shard_rows: int
) -> tuple[list[tuple[int, str]], Counter[str]]:
    """The shards that it wrote, each with the number of its run, and the counts of games."""
    shards, counts = [], Counter[str]()
    try:
        for run, numbered in itertools.groupby(games(share), key=lambda pair: pair[0]):
            encoded, rows = [], 0
            for _, text in numbered:
                game = encode(text)
                if isinstance(game, str):
                    counts[game] += 1
                    continue
                positions = len(next(iter(game.values())))
                counts.update(games=1, positions=positions)
                encoded.append(game)
                rows += positions
                if rows >= shard_rows:
                    shards.append((run, save_shard(encoded, out)))
                    encoded, rows = [], 0
            shards += [(run, save_shard(encoded, out))] if rows else []
    except BadData as bad:
        raise LoaderError(f"{share.file.location}: {bad}") from None
    return shards, counts


def convert_pgn(
    paths: Paths,
    folder: str | os.PathLike[str],
    encode: Encode,
    *,
    shard_rows: int = 4096,
    piece_bytes: int = 1 << 20,
    engine: str = "ray",
) -> dict[str, Any]:
    """Write the games of PGN files, in their order, to the empty `folder` as shards for `chess_loader`.

    `encode` gets the text of one game, read as Latin-1. It returns a dict of arrays with a row for each position, or a
    string that says why the game is left out. A shard ends with the game that reaches `shard_rows`, and each task takes
    `piece_bytes` of PGN. Returns the counts of `games`, `positions` and `shards`, and those `left_out` by reason.
    """
    listing, out = list_files(resolve_all(paths, None), ENDINGS), resolve(folder)
    refuse_scratch(out)
    leftovers = [] if out.stat() else list(out.files())
    if out.stat() or any(not re.fullmatch(r"\.\w{32}\.(shard|partial)", name) for name in leftovers):
        raise LoaderError(f"{out}: it is not empty. Choose a new or empty folder.")
    for name in leftovers:
        (out / name).delete()
    shard_rows, piece_bytes = check_int("shard_rows", shard_rows), check_int("piece_bytes", piece_bytes)
    work = [(at, share) for at in range(len(listing.names)) for share in shares(listing.file(at), piece_bytes)]
    calls = []
    for _, share in work:
        packed = share.file.suffix in compression.ENDINGS
        cost = max(1, share.file.size * _PACKING_RATIO / share.tasks / piece_bytes) if packed else 1
        calls.append(Call(functools.partial(convert, share, encode, out, shard_rows), [share.file.name], cost))
    placed, counts = [], Counter[str]()
    with runner(shared({"engine": engine})) as run:
        for (shards, found), (at, share) in zip(run("Converting", calls), work, strict=True):
            placed += [((at, share.start, number), name) for number, name in shards]
            counts += found
    hidden = [name for _, name in sorted(placed, key=lambda shard: shard[0])]
    summary = {
        "games": counts.pop("games", 0),
        "positions": counts.pop("positions", 0),
        "shards": len(hidden),
        "left_out": dict(counts),
    }
    for number, name in enumerate(hidden, 1):
        (out / name).move(out / f"data_{number}.pt")
    (out / "data_stats.json").write_bytes(json.dumps(summary).encode())
    return summary
