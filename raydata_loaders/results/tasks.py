"""The work on one part. A task reads it, the stages run their steps, and a task writes it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.choosing.input_columns import Kept
from raydata_loaders.columns.codebook import packed_schema
from raydata_loaders.errors import LoaderError
from raydata_loaders.results.encoders import Encoder
from raydata_loaders.results.parts import ResultPart, Reusable
from raydata_loaders.results.samples import samples_of
from raydata_loaders.results.tables import Output, conformed
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Followed, Room, Task

_BATCHES_OF_A_TASK = 4  # A part may take that many times longer than a task in training, before it counts as late.


def _read(start: int, stop: int, maker: BlockMaker) -> list[Block]:
    samples = samples_of(maker.batches)
    ids, sizes = samples.batched(samples.ids(start, stop))
    return [maker.make_of(ids, np.array(sizes))]


def _counted(part: ResultPart, ids: np.ndarray, written: np.ndarray, blocks: Sequence[Block]) -> ResultPart:
    """With how many of each span's `ids` are among those `written`, and which were bad."""
    firsts = ids[[0, *itertools.accumulate(span.stop - span.start for span in part.spans[:-1])]]
    rows = np.diff(written.searchsorted(firsts), append=len(written)).tolist()
    spans = [span._replace(rows=count) for span, count in zip(part.spans, rows, strict=True)]
    for sample, item in sorted(pair for block in blocks for bad in block.bad.values() for pair in bad.items()):
        at = int(firsts.searchsorted(sample, side="right")) - 1
        spans[at] = spans[at]._replace(bad=[*spans[at].bad, item])
    return ResultPart(spans)


@dataclass(frozen=True)
class Writer:
    """All that a task needs to finish any part, besides the loader. `types` are those of the rows so far."""

    encoder: Encoder
    output: Output
    kept: Kept
    has_steps: bool
    types: pa.Schema | None = None

    def _columns(self, own: pa.Table, kept: dict[str, Any], origins: dict[str, Any]) -> dict[str, Any]:
        for name in kept.keys() & own.column_names if self.has_steps else ():
            raise LoaderError(
                f"keep names {name!r}, which {self.output.who} also returns. Leave it out of one, or rename it there."
            )
        columns = dict(zip(own.column_names, own.columns, strict=True)) | kept
        for name in origins.keys() & columns.keys():
            if f"{name}_" in columns:
                raise LoaderError(f"prepare writes {name!r} itself, and '{name}_' is taken too. Rename either.")
        return origins | {f"{name}_" if name in origins else name: values for name, values in columns.items()}

    def rows(
        self, start: int, part: ResultPart, blocks: Sequence[Block | Failure], maker: BlockMaker
    ) -> tuple[ResultPart, pa.Table]:
        made = []
        for block in blocks:
            if isinstance(block, Failure):
                raise block.exception()
            made.append(block)
        samples = samples_of(maker.batches)
        ids = samples.ids(start, start + part.samples)
        own, valid, widths = self.output.rows(made, samples)
        # A part with no row has its types all the same.
        shown = valid if len(valid) else ids[:1]
        others = pa.table(self.kept.columns(samples.reader, shown))[: len(valid)]
        origins = {name: values[: len(valid)] for name, values in samples.origins(shown).items()}
        table = pa.table(self._columns(own, dict(zip(others.column_names, others.columns, strict=True)), origins))
        table = conformed(table, self.output.joined(self.types, table.schema, ids))
        return replace(_counted(part, ids, valid, made), types=packed_schema(table.schema), widths=widths), table

    def write(
        self, number: int, start: int, part: ResultPart, blocks: Sequence[Block | Failure], maker: BlockMaker
    ) -> ResultPart:
        return self.encoder.write(*self.rows(start, part, blocks, maker), number)


def cut(encoder: Encoder, earlier: Reusable) -> ResultPart:
    """The rows of an earlier part that still serve, as a part of their own."""
    old = earlier.part
    part, before = (
        ResultPart(old.spans[earlier.first : earlier.last], old.types),
        ResultPart(old.spans[: earlier.first]),
    )
    return encoder.write(part, encoder.read(old).slice(before.rows, part.rows) if part.rows else None)


@dataclass
class Parts:
    """The parts that are missing as `Work`: each with its number and its first place.

    While `trying`, only the first runs, and gives its rows back unwritten.
    """

    missing: Sequence[tuple[int, int, ResultPart]]
    maker: BlockMaker
    writer: Writer
    trying: bool

    def stop(self, start: int, done: int, room: Room) -> int:
        return min(start + 1, 1 if self.trying else len(self.missing))

    def task(self, start: int, stop: int) -> Task:
        number, first, part = self.missing[start]
        rest = self.writer.rows if self.trying else functools.partial(self.writer.write, number)
        return Followed(functools.partial(_read, first, first + part.samples), functools.partial(rest, first, part))

    def files(self, start: int, stop: int) -> Sequence[str]:
        _, first, part = self.missing[start]
        samples = samples_of(self.maker.batches)
        return samples.origins(samples.ids(first, first + part.samples))["file"].unique().to_pylist()

    def cost(self, start: int) -> float:
        batches = self.missing[start][2].samples / samples_of(self.maker.batches).batch_rows
        return max(1.0, batches / _BATCHES_OF_A_TASK)
