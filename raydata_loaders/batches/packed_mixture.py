"""The packed rows of a mixture's datasets, built in one go.

Among many datasets each has only a few rows in a block. Building and merging a block for each would cost several times
as much as the rows do, so each dataset only says where its pieces lie.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from raydata_loaders.arrays import bounds, ranges
from raydata_loaders.batches.members import Drawn, Member, read_all
from raydata_loaders.batches.packed import Packed
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.reader import Read
from raydata_loaders.kinds.tokens.reader import Tokens, copy_tokens
from raydata_loaders.kinds.tokens.scan import outside


def alike(members: Sequence[Member]) -> list[Packed] | None:
    """Their batches, if all are packed rows of tokens that are stored alike, and none has a function of the user's."""
    packed = [each.batches for each in members if isinstance(each.batches, Packed) and not each.maker.maps]
    forms = {(each.seq_len, each.row_form, each.reader.dtype, each.reader.meta.masked) for each in packed}
    plain = len(packed) == len(members) and not any(each.options.pad_values for each in packed)
    return packed if plain and len(forms) == 1 else None


def read(
    members: Sequence[Member], packed: Sequence[Packed], found: Sequence[Drawn], sizes: np.ndarray, valid: np.ndarray
) -> Read | None:
    """None if an id may be bad: then each dataset must judge its own rows, by its own options."""
    used = [packed[drawn.number] for drawn in found]
    pieces = [each.pieces(drawn.ids, drawn.passes) for each, drawn in zip(used, found, strict=True)]
    counts, lengths = np.concatenate([it.counts for it in pieces]), np.concatenate([it.lengths for it in pieces])
    rows = np.argsort(np.concatenate([drawn.places for drawn in found]))
    order = ranges(bounds(counts)[rows], counts[rows])  # of the pieces, from that of datasets to that of rows
    doubtful = []

    def tokens(to: np.ndarray, size: int, padding: np.ndarray) -> Tokens:
        by_dataset, edges = np.empty_like(to), bounds([len(it.lengths) for it in pieces]).tolist()
        by_dataset[order] = to
        reads = [
            functools.partial(
                each.reader.fetch, Gatherer(each.catalog), it.documents, it.skips, it.lengths, by_dataset[start:stop]
            )
            for each, it, start, stop in zip(used, pieces, edges, edges[1:], strict=False)
        ]
        fetched = read_all([members[drawn.number] for drawn in found], reads)
        ids, labelled = copy_tokens(fetched, size, used[0].reader.dtype, used[0].reader.meta.masked)
        ids[padding] = 0
        if unchecked := [each.reader.meta.size for each in used if each.reader.meta.token_files]:
            doubtful.append(len(outside(ids, min(unchecked))))
        return Tokens(ids, labelled, {})

    built = used[0].row_form(tokens, counts[rows], lengths[order], used[0].seq_len, sizes, valid)
    return None if any(doubtful) else built
