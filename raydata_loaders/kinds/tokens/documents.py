"""Collecting the tokenized documents of one piece of a file, and writing them to the cache."""

from __future__ import annotations

import numpy as np

from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.index.scanner import Found, PartWriter
from raydata_loaders.index.store import shards
from raydata_loaders.kinds.tokens.scan import CONTINUES, LABELLED, TOKENS, Seen, stretches

_PART_TOKENS = 1 << 25


class Documents:
    """Its user counts the `empty` documents, and says whether it met `texts`, `ids` or `masks`."""

    def __init__(self, out: PartWriter) -> None:
        self.empty, self.texts, self.ids = 0, False, False
        self.masks = False
        self._out, self._waiting = out, list[shards.Samples]()
        self._waiting_tokens = self._samples = self._continued = 0

    def add(
        self, tokens: Ragged, places: np.ndarray, labelled: np.ndarray | None = None, continues: bool = False
    ) -> None:
        """Documents that are not empty, of which the first perhaps `continues` the last."""
        if not len(places):
            return
        lengths, index_columns = stretches(tokens.lengths, places, continues)
        samples: dict[str, Column | Ragged] = {**index_columns, TOKENS: Ragged(tokens.values, lengths)}
        if labelled is not None:
            samples[LABELLED] = Ragged(labelled.view(np.uint8), lengths)
        self._out.note_contents(tokens.values)
        self._waiting.append(samples)
        self._waiting_tokens += len(tokens.values)
        self._samples += len(lengths)
        self._continued += int(index_columns[CONTINUES].values.sum())
        if self._waiting_tokens >= _PART_TOKENS:
            self._write(shared=False)

    def _write(self, shared: bool) -> None:
        if self._waiting:
            samples = shards.concatenate(self._waiting)
            if shared:
                self._out.add(samples)
            else:
                self._out.write(shards.count(samples), samples, {})
            self._waiting, self._waiting_tokens = [], 0

    def finish(self, shared: bool) -> Found:
        """The last part may be `shared` with other files if the piece was all of its file, which is then good."""
        self._write(shared)
        return Found(
            self._samples,
            Seen(self._continued, self.texts, self.ids, masks=self.masks),
            {"empty_documents": self.empty},
        )
