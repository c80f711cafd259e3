"""The loader: a position in a reproducible stream of batches."""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from raydata_loaders.batches import lookback
from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.batches.maps import Actors, Map
from raydata_loaders.batches.selection import Selection
from raydata_loaders.batches.views import Padded
from raydata_loaders.choosing import choices
from raydata_loaders.errors import LoaderError, enforce_budget
from raydata_loaders.files.listing import Paths
from raydata_loaders.groups import group_of
from raydata_loaders.notices import warn
from raydata_loaders.options import (
    LoaderKeywords,
    OptionKeywords,
    Options,
    Scope,
    check_choice,
    check_int,
    keywords_of,
    refuse_unknown,
    shared,
)
from raydata_loaders.plan import state as states
from raydata_loaders.plan.bookmark import Bookmark
from raydata_loaders.plan.ranks import Position, Schedule, Steps, count_steps
from raydata_loaders.plan.split import are_counts
from raydata_loaders.runtime import accelerate, launch, lightning
from raydata_loaders.runtime.catalogs import scan
from raydata_loaders.runtime.iteration import Iteration
from raydata_loaders.runtime.stream import Stream
from raydata_loaders.runtime.tally import Tally
from raydata_loaders.source import CustomReader, CustomScanner, Source

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from raydata_loaders.columns.vocab import Vocab
    from raydata_loaders.kinds.sessions.reader import Session
    from raydata_loaders.runtime.tensors import Delivery


class Loader:
    """The same batches at any world size, each sample once an epoch, in equal steps, and resumable.

        loader = byte_loader("src/", context_size=256, batch_size=32)
        for epoch in range(loader.epoch, 10):
            for batch in loader.iter_torch_batches(epoch=epoch):
                ...

    The recipes make one for the built-in formats, and this constructor for your own `Source`. `paths` is
    a file, folder, glob or URI, or a list of them. All take these keywords:

    - `batch_size`: samples in a batch, for each rank.
    - `seed=0`, `shuffle=True`; `shuffle_run`: shuffle runs of this many adjacent rows. It is 1, or a store's own.
    - `drop_last=False`: drop short batches, and trailing ones that not every rank could match.
    - `on_error="raise"`, or `"skip"` for up to `max_errors=100` bad files or rows (None for any number).
    - `engine="ray"`, or `"inline"` for the same stream with no Ray.
    - `cache_dir`: a folder or URI that all nodes share. `filesystem`: a pyarrow or fsspec file system.
    - `prefetch=2`: tasks to keep ahead for each needed CPU. `ray_remote_args`: resources or labels for the tasks.
    - `group`: the data-parallel process group or device mesh.
    - `natural_order=True` reads part2.csv before part10.csv. `False` sorts the names as text.
    - `bucket_ties="random"`, or `"order"` to fill buckets in file order among equal lengths.
    - `pad_values`: a dict of what pads each key. By default that is -100 for `labels` and `label_ids`, and else 0.
    - `limits`: a dict that moves the bounds on input sizes.
    """

    batch_sampler = None  # PyTorch Lightning looks for it.

    def __init__(
        self,
        source: Source | Batches | BlockMaker,
        paths: Paths = (),
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        **options: Unpack[LoaderKeywords],
    ) -> None:
        if isinstance(source, BlockMaker):  # from another loader, which has given the warnings
            self._maker = source
        else:
            batches = source if isinstance(source, Batches) else _custom(source, paths, batch_size, max_tokens, options)
            self._maker = BlockMaker(batches)
            for notice in batches.notices():
                warn(notice)
        self._bookmark = Bookmark()
        self._world_size: int | None = None  # of the last iteration
        self._repeats = False  # and whether it had no end
        self._parked: Stream | None = None
        self._tally = Tally()

    @property
    def _batches(self) -> Batches:
        return self._maker.batches

    def _derive(self, batches: Batches) -> Loader:
        known = {notice.kind for notice in self._batches.notices()}
        for notice in batches.notices():
            if notice.kind not in known:
                warn(notice)
        return Loader(replace(self._maker, batches=batches))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bookmark": self._bookmark.frozen(), "_parked": None, "_tally": Tally()}

    def __repr__(self) -> str:
        recipe = self._batches.fingerprint()["recipe"]
        return f"<Loader ({recipe}): {self.num_samples:,} samples in {self._batches.num_batches:,} batches>"

    @property
    def name(self) -> None:
        """A loader has none. Ray's own DataConfig looks here, and then calls `set_name`."""
        return None

    def set_name(self, name: str) -> None:
        """Only to tell whoever gave this loader to Ray's own DataConfig what to do."""
        raise LoaderError(
            f"datasets[{name!r}] is a Loader, which Ray's own DataConfig cannot share out. Give the trainer "
            "dataset_config=raydata_loaders.DataConfig(), and leave the loader out of on_ray_data."
        )

    # Iterating

    def iter_torch_batches(
        self,
        *,
        epoch: int | None = None,
        repeat: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | torch.device | None = None,
        pin_memory: bool = False,
        group: Any = None,
    ) -> Iteration:
        """This rank's batches from the start position to the epoch's end, or without end if `repeat`.

        Each is a dict of the caller's own tensors, with `id` `[B]` int64 and `valid` `[B]` bool. An `epoch`
        other than the current one starts at its top. Rank and world size come from `group`, then Lightning or
        Accelerate, then Ray Train, then torch.distributed, then RANK and WORLD_SIZE; the device comes from Ray Train.
        """
        group = self._batches.options.group if group is None else group_of(group)
        rank, world_size = launch.find_rank(rank, world_size, group)
        if not repeat:
            self._steps(world_size)
        epoch = None if epoch is None else check_int("epoch", epoch, 0)
        # The position is read at the first batch: Lightning calls `iter` first and `set_epoch` after.
        schedule = functools.partial(self._schedule, epoch, bool(repeat), rank, world_size)
        batches = self._iterate(schedule, self._delivery(device, pin_memory))
        steps = None if repeat else lambda: schedule().first_steps
        return Iteration(accelerate.announced(batches, steps), steps)

    def _delivery(self, device: Any, pin_memory: bool) -> Delivery:
        from raydata_loaders.runtime.tensors import Delivery

        return Delivery(launch.find_device(device), pin_memory)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        if loop := lightning.calling_loop(sys._getframe(1)):
            lightning.log_exactly(loop)
            if lightning.repeats_one_pass(loop):
                return self._side_pass()
            lightning.watch_for_checkpoint(loop)
        return self.iter_torch_batches()

    def _side_pass(self) -> Iteration:
        """Epoch 0, with a position of its own."""
        side = copy.copy(self)
        side._bookmark, side._tally = Bookmark(), self._tally
        return side.iter_torch_batches()

    def _schedule(self, epoch: int | None, repeat: bool, rank: int, world_size: int) -> Schedule:
        start = self._bookmark.start
        start = start if epoch is None or epoch == start.epoch else Position(epoch, 0)
        return self._batches.schedule(start, repeat, rank, world_size)

    def _stream(self, schedule: Schedule, delivery: Delivery) -> Stream:
        stream, self._parked = self._parked, None
        if stream is not None and stream.continues(schedule, delivery):
            return stream
        del stream  # which cancels its tasks
        return Stream(self._maker, schedule, delivery, self._tally)

    def _iterate(self, make_schedule: Callable[[], Schedule], delivery: Delivery) -> Generator[Any, None, None]:
        schedule, bookmark, tally = make_schedule(), self._bookmark, self._tally
        stream, progress, seeks = self._stream(schedule, delivery), bookmark.begin(schedule), bookmark.seeks
        self._world_size = schedule.world_size
        self._repeats = schedule.repeat
        tally.first_epoch = schedule.start.epoch if tally.first_epoch is None else tally.first_epoch
        steps, last = None if schedule.repeat else schedule.first_steps, []
        try:
            while progress.step != steps:
                if bookmark.seeks != seeks:
                    if bookmark.goes_on is not progress:
                        raise LoaderError("The loader's position was set during this iteration. Start a new one.")
                    if not (schedule.repeat or self.epoch == schedule.start.epoch):  # A skip has ended the epoch.
                        return
                    stream.close()
                    schedule = self._schedule(None, schedule.repeat, schedule.rank, schedule.world_size)
                    stream, progress, seeks = self._stream(schedule, delivery), bookmark.begin(schedule), bookmark.seeks
                    steps = None if schedule.repeat else schedule.first_steps
                last.append(stream.next())
                bookmark.handed(progress)
                if progress.step != steps:
                    yield last.pop()
            stream.pause()
            self._parked = stream
        finally:
            if progress.step != steps:
                stream.close()
            if bookmark.seeks == seeks:
                bookmark.end(progress, self._batches.shuffled)
        # The epoch is over before its last batch is handed out, as `zip` and callers that know `len` ask no more.
        del stream
        while last:
            yield last.pop()

    def _steps(self, world_size: int) -> int:
        steps = count_steps(self._batches.num_batches, world_size, self._batches.options.drop_last)
        if not steps:
            raise LoaderError(
                f"With drop_last=True, {self._batches.num_batches} batches make no step for {world_size} ranks. "
                "Pass drop_last=False, or make batches smaller."
            )
        return steps

    def __len__(self) -> int:
        """Steps for each rank in a full epoch."""
        return self._steps(launch.find_world_size(self._batches.options.group))

    @property
    def num_samples(self) -> int:
        """Samples in the data, or in this part of a split."""
        return self._batches.num_samples

    @property
    def batch_size(self) -> int | None:
        """Samples in a full batch, for each rank. None where a budget or a session decides that."""
        return self._batches.rows

    # The position

    @property
    def epoch(self) -> int:
        """The epoch of the start position, where every iteration begins."""
        return self._bookmark.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Move to the top of `epoch`, unless that is the current one."""
        if loop := lightning.calling_loop(sys._getframe(1)):
            lightning.begin_epoch(loop, self, epoch)
        elif check_int("epoch", epoch, 0) != self.epoch:
            self._bookmark.seek(Position(int(epoch), 0))

    def skip(self, steps: int, world_size: int | None = None) -> Loader:
        """Move the position on by so many steps, as after a loss spike, and return this loader. Call it on all ranks.

        A running iteration goes on from there. `world_size` is by default the last iteration's, or the launcher's.
        """
        if world_size is None:
            world_size = self._world_size or launch.find_world_size(self._batches.options.group)
        world_size = check_int("world_size", world_size)
        if not self._repeats:
            self._steps(world_size)
        schedule = self._batches.schedule(self._bookmark.position_to_save(), self._repeats, 0, world_size)
        if steps := check_int("steps", steps, 0):
            self._bookmark.skip_to(schedule.position(steps))
        return self

    @property
    def sampler(self) -> Loader:
        """The loader itself, for frameworks that call `loader.sampler.set_epoch`."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is JSON-able and equal on all ranks."""
        loop = lightning.calling_loop(sys._getframe(1))
        position = self._bookmark.position_to_save(lightning.batches_not_trained(loop) if loop else 0)
        batches = self._batches
        return states.dump(position, batches.batch_size, batches.identity_at(position).text)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Move to a saved position, at any world size and, without buckets, at any batch size.

        State from other data or options is refused. With `strict=False`, state from before files were added or
        removed goes on from the top of its epoch, and a mixture takes new weights or datasets where it stands.
        """
        batches, position = self._batches.resume(states.parse(state), bool(strict))
        if batches is not self._batches:
            self._maker, self._parked = replace(self._maker, batches=batches), None
        self._bookmark.seek(position)
        if position.epoch and self._tally.first_epoch is None:
            self._tally.first_epoch = 0

    # Looking

    def batch(self, k: int, epoch: int = 0) -> dict[str, torch.Tensor]:
        """Batch `k` of the epoch, computed here without Ray. At an epoch's step s, rank r of W gets batch s * W + r.

        Past the epoch's end, `k` counts on into the next ones, as `repeat=True` does. A loop over epochs does not.
        """
        from raydata_loaders.runtime.tensors import Delivery

        later, k = divmod(check_int("k", k, 0), self._batches.num_batches)
        epoch = check_int("epoch", epoch, 0) + later
        self._bookmark.looked_at(self._batches.schedule(Position(epoch, k), repeat=True))
        return next(Delivery(None, False).batches(self._maker.make(Steps.one(epoch, k))))

    def locate(self, sample_id: Any, *, epoch: int | None = None, dataset: Any = None) -> Any:
        """A sample's `file`, and its `offset`, `row`, `line`, `record` or `trial` in it, as a dict.

        A list of ids gives a list of those. So does a tensor, unless it has one element. A packed row lists its
        documents in `epoch`, by default that of the batch which it came in. In a mixture, `dataset` is the name or
        number of the id's dataset, or of each.
        """
        sample_id, dataset = _plain(sample_id), _plain(dataset)
        ids = [check_int("sample_id", each, 0) for each in (sample_id if isinstance(sample_id, list) else [sample_id])]
        datasets = dataset if isinstance(dataset, list) else [dataset] * len(ids)
        epoch = None if epoch is None else check_int("epoch", epoch, 0)
        found = lookback.locate(self._batches, self._bookmark, ids, datasets, epoch)
        return found if isinstance(sample_id, list) else found[0]

    def metadata(self, columns: str | Sequence[str] | None = None) -> pa.Table:
        """A row for each sample or document, in the order of the ids: `id`, and the `columns` or else the index's.

        Those are `file`, the `length` or `seconds`, and the input's small columns, with classes by name. Any other
        column of the input is fetched once when it is first named.
        """
        return choices.metadata(self._batches, columns)

    def stats(self) -> dict[str, Any]:
        """What the data holds, what an epoch drops or skips, and what this process has been handed so far."""
        batches, tally = self._batches, self._tally
        world_size = self._world_size or launch.find_world_size(batches.options.group)
        summary = batches.summary(self.epoch, world_size)
        skipped = [*((None, item) for item in batches.skipped()), *tally.bad.items()]
        notices, notes = batches.notices(), batches.choices()
        nulls = {"nulls_in_filters": count} if (count := sum(note["nulls"] for note in notes)) else {}
        return {
            "samples": batches.num_samples,
            "batches": batches.num_batches,
            **summary,
            **batches.progress(self._bookmark.position()),
            "skipped": [
                ({"dataset": id_[0], "id": id_[1]} if isinstance(id_, tuple) else {"id": id_}) | item.reported()
                for id_, item in skipped
            ],
            "choices": [
                {name: note[name] for name in ("dataset", "how", "kept", "of") if name in note} for note in notes
            ],
            "counts": summary["counts"] | nulls | {notice.kind: notice.cases for notice in notices},
            "notices": list(map(str, notices)),
            **tally.stats(world_size),
        }

    def _table(self, name: str) -> Any:
        tables = self._batches.tables()
        if name not in tables:
            raise AttributeError(f"a {self._batches.fingerprint()['recipe']} loader has no {name}")
        return tables[name]

    @property
    def vocab(self) -> Vocab | None:
        """Sentences: the default tokenizer's vocabulary, or None if ids came from elsewhere."""
        return self._table("vocab")

    @property
    def labels(self) -> dict[str, list[str]]:
        """Sentences: for each column of classes, their names in the order of their ids."""
        return self._table("labels")

    @property
    def sessions(self) -> list[Session]:
        """Recordings: the `name` and `shape` of each session."""
        return self._table("sessions")

    @property
    def speakers(self) -> list[str]:
        """Audio: the speakers' names in the order of their ids."""
        return self._table("speakers")

    @property
    def datasets(self) -> list[str]:
        """Mixtures: the names of the datasets, in the order of the numbers in a batch's `dataset`."""
        return self._table("datasets")

    # New loaders, each at the top of epoch 0

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        random: bool = False,
        batch_size: int | None = None,
        compute: Any = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        resources: Mapping[str, float] | None = None,
        fn_constructor_args: Sequence[Any] = (),
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
    ) -> Loader:
        """A loader that also runs `fn` on the cluster, on each finished batch as writable NumPy arrays.

        `fn` returns a dict of arrays with the same rows, and may clear `valid`. A list of rows that differ in length
        is padded, and gets `<key>_lengths`. The generators of Python, NumPy and torch are seeded from (seed, epoch, k)
        around it, and with `random=True` it also gets a `numpy.random.Generator` that is. A call gets at most
        `batch_size` rows.

        A class is made once in each actor of a pool, which all ranks share. The other keywords are those of Ray Data:
        the pool's size, each actor's resources and the constructor's arguments.
        """
        if not callable(fn):
            raise TypeError(f"map_batches needs a function, a callable object or a class, not {fn!r}")
        if (fn_constructor_args or fn_constructor_kwargs) and not isinstance(fn, type):
            raise TypeError(f"fn_constructor_args and fn_constructor_kwargs are for a class, not for {fn!r}")
        added = Map(
            fn,
            Padded(),
            random=bool(random),
            batch_size=None if batch_size is None else check_int("batch_size", batch_size),
            constructor_args=tuple(fn_constructor_args),
            constructor_kwargs=dict(fn_constructor_kwargs or {}),
            actors=Actors.asked_for(fn, compute, {"num_cpus": num_cpus, "num_gpus": num_gpus, "resources": resources}),
        )
        return Loader(replace(self._maker, maps=(*self._maker.maps, added)))

    def filter(self, expression: Any) -> Loader:
        """The samples for which an expression of Ray Data or pyarrow over the columns of `metadata` holds.

        loader.filter((col("seconds") < 20) & col("speaker").not_in(["p315"]))
        """
        return self._derive(choices.filter_by(self._batches, expression))

    def select(self, ids: Any, invert: bool = False) -> Loader:
        """Those of its samples that have these ids, or with `invert` all others. For tokens they are documents' ids."""
        return self._derive(choices.select(self._batches, ids, invert))

    def resample(
        self, by: str, power: float = 0, weights: Mapping[Any, float] | None = None, epoch_samples: int | None = None
    ) -> Loader:
        """Draws each class of the column `by` in proportion to its size to the `power`, or to `weights[class]`.

        A class goes through passes of its own, so none of its samples comes again before all have come. An epoch has
        `epoch_samples`, by default as many as there are.
        """
        return self._derive(choices.resample(self._batches, by, power, weights, epoch_samples))

    def batch_by(self, column: str, groups: int, each: int) -> Loader:
        """Batches of `groups` different classes of `column`, with `each` different samples of each, side by side.

        Classes come in proportion to their sizes, or to their shares under `resample`. An epoch is about as long.
        """
        return self._derive(choices.batch_by(self._batches, column, groups, each))

    def split(
        self, sizes: Sequence[float], *, by: str | None = None, seed: int | None = None, stable: bool | None = None
    ) -> list[Loader]:
        """Disjoint loaders that keep these ids. `by` names a column, such as "file", whose groups stay whole.

        Fractions make a stable split: a hash of its name and `seed` assigns each sample or group, so neither new files
        nor the loader's own seed move it, and the sizes are approximate. Counts are exact, and are drawn by `seed`.
        With `stable=False` fractions are exact too, and `seed` defaults to the loader's and not to 0.
        """
        check_choice("stable", stable, (None, True, False))
        if seed is None:
            seed = 0 if stable is None or stable else self._batches.options.seed
        by_name = not are_counts(sizes) if stable is None else bool(stable)
        return list(map(self._derive, choices.split(self._batches, sizes, by, check_int("seed", seed, None), by_name)))

    def with_options(self, **options: Unpack[OptionKeywords]) -> Loader:
        """The same samples with other shared keywords, as in `with_options(shuffle=False)`."""
        refuse_unknown("keyword argument", options, Options.names(Scope.EFFECT))
        changed = replace(self._batches.options, **keywords_of(OptionKeywords, options))
        for name in changed.names(Scope.SCAN):
            if getattr(changed, name) != getattr(self._batches.options, name):
                raise LoaderError(f"{name} belongs to the scan, which is done. Pass it to the recipe.")
        enforce_budget(self._batches.skipped(), changed.on_error, changed.max_errors)
        return self._derive(self._batches.with_options(changed))


def _plain(value: Any) -> Any:
    """One value, or a list of them."""
    if hasattr(value, "tolist"):
        return value.item() if math.prod(value.shape) == 1 else value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _custom(
    source: Source, paths: Paths, batch_size: int | None, max_tokens: int | None, keywords: Mapping[str, Any]
) -> Batches:
    options = shared(keywords, batch_size=batch_size)
    if (batch_size is None) == (max_tokens is None):
        raise TypeError("Loader() needs either batch_size= or max_tokens=")
    max_tokens = None if max_tokens is None else check_int("max_tokens", max_tokens)
    return Indexed(Selection(CustomReader(scan(CustomScanner(source), paths, options), source, max_tokens)), options)


def maker_of(loader: Loader) -> BlockMaker:
    """What a loader is made of, for the modules that build on one: `prepare`, `mix` and `inspect`."""
    return loader._maker


def bookmark_of(loader: Loader) -> Bookmark:
    """Where a loader stands, for `inspect`."""
    return loader._bookmark
