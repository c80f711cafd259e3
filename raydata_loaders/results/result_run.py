"""One run: find what earlier runs left, compute the rest, and complete the folder."""

from __future__ import annotations

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_loaders import user_code
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.choosing.input_columns import Kept
from raydata_loaders.columns.codebook import unpacked_schema
from raydata_loaders.datasets.loader_store import Prepared
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, enforce_budget
from raydata_loaders.files.location import Location
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.notices import warn_of
from raydata_loaders.options import Scope
from raydata_loaders.results.encoders import Encoder
from raydata_loaders.results.parts import Planner, ResultPart, delete_notes, part_rows, read_notes
from raydata_loaders.results.samples import OrderedSamples, samples_of
from raydata_loaders.results.tables import Output, Widths
from raydata_loaders.results.tasks import Parts, Writer, cut
from raydata_loaders.runtime.calls import progress, runner
from raydata_loaders.runtime.engines import on_ray, workers_of
from raydata_loaders.runtime.pool import Pool
from raydata_loaders.runtime.ray import cluster

_VERSION = 2  # Raise it when a part would get other rows, or its note another form. All parts are then redone.


def _how(maker: BlockMaker, kept: Kept) -> str:
    """All that decides a row, besides its input. Batch sizes and pools have no say, so a rerun may change them."""
    options = maker.batches.options
    steps = [
        [each.fn, type(each.view), each.random, each.args, each.kwargs, each.constructor_args, each.constructor_kwargs]
        for each in maker.maps
    ]
    own = {name: getattr(options, name) for name in options.names(Scope.ROWS | Scope.PADDING) if name != "seeded"}
    return digest([_VERSION, user_code.fingerprint_of(steps), options.seed, own, kept.names, kept.types])


def _refuse_input(folder: Location, maker: BlockMaker) -> None:
    if (catalog := getattr(maker.batches, "catalog", None)) is None:
        return
    base, inside = catalog.places.base, posixpath.join(str(folder), "")
    if folder == base or any(str(base / name).startswith(inside) for name in catalog.index.names()):
        raise LoaderError(f"{folder}: the loader reads this folder. Choose one outside its input.")


@contextlib.contextmanager
def _with_places(samples: OrderedSamples) -> Iterator[None]:
    """An id says little about the input, so an error that is about some samples also gets their places."""
    try:
        yield
    except LoaderError as error:
        if ids := getattr(error, "sample_ids", None):
            error.args = (f"{str(error).rstrip('.')}. These are {samples.shown(np.array(ids))}.",)
        raise


class _Run:
    def __init__(self, maker: BlockMaker, encoder: Encoder, kept: Kept, run: Runner) -> None:
        self._maker, self._encoder, self._run = maker, encoder, run
        self._samples = samples_of(maker.batches)
        self._writer = Writer(encoder, Output.of(maker), kept, bool(maker.maps))
        how = _how(maker, kept)
        self._planner = Planner([each._replace(key=digest([how, each.key])) for each in self._samples.inputs()])
        self._parts: dict[int, ResultPart] = {}
        self._widths = Widths()
        self.skipped = list(maker.batches.skipped())
        self.reused = 0
        self.computed = 0

    def earlier(self) -> list[tuple[int, ResultPart]]:
        """The finished parts that serve again, each with its first place."""
        planner, encoder = self._planner, self._encoder
        candidates = [part for part in read_notes(encoder.folder) if planner.reusable([part])]
        reusable = planner.reusable(encoder.sound(candidates, self._run))
        calls = [
            Call(functools.partial(cut, encoder, each), [str(each.part.file)]) for each in reusable if not each.is_whole
        ]
        pieces = self._run("Copying", calls)
        self.reused = sum(each.is_whole and each.part.rows > 0 for each in reusable)
        return [(each.start, each.part if each.is_whole else next(pieces)) for each in reusable]

    def _note(self, number: int, start: int, part: ResultPart) -> None:
        writer, options = self._writer, self._maker.batches.options
        self._parts[number] = part
        self.skipped += part.bad
        enforce_budget(self.skipped, options.on_error, options.max_errors)
        ids = self._samples.ids(start, start + min(part.samples, self._samples.batch_rows))
        writer.output.add_widths(self._widths, part.widths, ids)
        self._writer = replace(writer, types=writer.output.joined(writer.types, unpacked_schema(str(part.types)), ids))

    def _begin(self, count: int) -> None:
        delete_notes(self._encoder.folder, {part.key for part in self._parts.values()})
        self._parts = self._encoder.begin(self._parts, count)

    def compute(self, done: Sequence[tuple[int, ResultPart]], shard_bytes: int) -> list[ResultPart]:
        """Where nothing serves again, the folder stays as it is until the steps have given one batch."""
        samples = self._samples
        plan = self._planner.plan(done, samples.batch_rows, part_rows(samples, shard_bytes))
        missing = [(number, start, part) for number, (start, part) in enumerate(plan) if part.types is None]
        for number, (start, part) in enumerate(plan):
            if part.types is not None:
                self._note(number, start, part)
        if done:
            self._begin(len(plan))
        if missing:
            self._compute(Parts(missing, self._maker, self._writer, trying=not done), len(plan))
        return [self._parts[number] for number in range(len(plan))]

    def _compute(self, work: Parts, count: int) -> None:
        total = self._samples.count
        self.computed = sum(part.samples for _, _, part in work.missing)
        pool = Pool(workers_of(self._maker, 1), work)
        bar = progress("Preparing", total, "sample", initial=total - self.computed, unit_scale=True, smoothing=0.05)
        with contextlib.closing(pool), bar:
            for number, start, _ in work.missing:
                made: Any = next(pool)
                if work.trying:
                    self._begin(count)
                    part, table = made
                    made = self._encoder.write(part, table, number)
                self._note(number, start, made)
                work.writer, work.trying = self._writer, False
                bar.update(made.samples)

    def finish(self, parts: Sequence[ResultPart]) -> dict[str, int]:
        if not (files := sum(part.rows > 0 for part in parts)):
            raise LoaderError(f'{self._encoder.folder}: no row is left. Check the data, and how the steps set "valid".')
        size = self._encoder.finish(parts, self._writer.types, self._run)
        counts = {"samples": sum(part.rows for part in parts), "shards": files, "written": files - self.reused}
        return counts | {"bytes": size, "computed": self.computed}


def write_results(
    maker: BlockMaker, encoder: Encoder, keep: Sequence[str], overwrite: bool, shard_bytes: int
) -> Prepared:
    maker = replace(maker, ragged=True)
    options, samples = maker.batches.options, samples_of(maker.batches)
    _refuse_input(encoder.folder, maker)
    kept = Kept.open(samples.reader, keep, options)
    with encoder.writing(), runner(options) as run, _with_places(samples):
        if on_ray(options):
            cluster.check_shared(encoder.mark, options.ray_remote_args or {}, "out")
        state = _Run(maker, encoder, kept, run)
        counts = state.finish(state.compute([] if overwrite else state.earlier(), shard_bytes))
    warn_of(state.skipped)
    return Prepared(counts, skipped=state.skipped)
