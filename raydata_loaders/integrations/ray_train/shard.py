"""A worker's shard: a loader behind the methods of Ray's `DataIterator`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ray.data.collate_fn import ArrowBatchCollateFn, PandasBatchCollateFn

from raydata_loaders.batches.maps import Map
from raydata_loaders.datasets.chain import shuffled
from raydata_loaders.datasets.collate import Collate
from raydata_loaders.datasets.formats import Collating
from raydata_loaders.errors import LoaderError
from raydata_loaders.groups import Group, group_of
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import DatasetOptions, Options
from raydata_loaders.plan import state as states
from raydata_loaders.plan.ranks import Position
from raydata_loaders.runtime import launch

if TYPE_CHECKING:
    from raydata_loaders.runtime.tensors import Delivery

_RAYS_BATCH_SIZE = 256
_OWN: Any = object()


class _Feed(Loader):
    """What `iter_torch_batches` returns. As with Ray's, each iteration over it is an epoch."""

    delivery: Delivery | None = None

    def _delivery(self, device: Any, pin_memory: bool) -> Delivery:
        return self.delivery or super()._delivery(device, pin_memory)

    def recut(self, options: Options, ragged: bool) -> _Feed:
        """At the same position under other options. Within an epoch that needs the same order."""
        if options == self._batches.options and ragged == self._maker.ragged:
            return self
        feed = _Feed(replace(self._derive(self._batches.with_options(options))._maker, ragged=ragged))
        feed._tally, position = self._tally, self._bookmark.start
        if position == Position(position.epoch, 0):
            feed.set_epoch(position.epoch)
        else:
            identity = self._batches.identity_at(position).text
            feed.load_state_dict(states.dump(position, self._batches.batch_size, identity))
        return feed


def _format_of(collate_fn: Any) -> str:
    if isinstance(collate_fn, ArrowBatchCollateFn):
        return "pyarrow"
    return "pandas" if isinstance(collate_fn, PandasBatchCollateFn) else "numpy"


class LoaderShard:
    """The rank and world size `place` of a loader, whose batch size comes with the first iteration.

    Members that it does not define are the loader's, such as `epoch`, `locate` and `vocab`.
    """

    def __init__(self, loader: Loader, place: tuple[int, int], sized: bool) -> None:
        """`sized` says that the user made the loader, so that its batch size is the default."""
        self._feed = _Feed(maker_of(loader))
        self._feed._bookmark = loader._bookmark.frozen()
        self._options, self._place = maker_of(loader).batches.options, place
        self._batch_size = self._options.batch_size if sized else _RAYS_BATCH_SIZE
        self._sized = sized  # Whether the feed has the run's batch size.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Loader, name):
            raise AttributeError(f"A shard has no {name}. For a shard of Ray's own, name the Dataset in on_ray_data.")
        return getattr(self._feed, name)

    def _group(self) -> Group | None:
        """In a worker the rank is found as for any loader, since Lightning or Accelerate may give two the same one."""
        if self._place == (0, 1):
            return Group(self._place)
        return self._options.group or (None if launch.under_ray_train() else Group(self._place))

    def _wanted(self, batch_size: Any, drop_last: Any, local_shuffle: bool, seed: Any, group: Any = None) -> Options:
        options = self._options
        if local_shuffle and not options.shuffle:
            if not isinstance(options, DatasetOptions):
                raise LoaderError("This Loader is not shuffled. Make it with shuffle=True, which needs no buffer.")
            options = replace(shuffled(options, seed), local_shuffle=True)
        return replace(
            options,
            batch_size=self._batch_size if batch_size is _OWN else batch_size,
            drop_last=options.drop_last if drop_last is None else drop_last,
            group=self._group() if group is None else group_of(group),
        )

    def iter_torch_batches(
        self,
        *,
        batch_size: int | None = _OWN,
        prefetch_batches: int = 1,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool | None = None,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
        epoch: int | None = None,
        group: Any = None,
    ) -> Loader:
        """This worker's batches, from the position to the epoch's end.

        `epoch` and `group` are a loader's, and the other arguments are Ray's. The loader paces its own prefetching, and
        a local shuffle becomes a shuffle of all rows.
        """
        from raydata_loaders.runtime.tensors import Casting, Collated, Delivery

        if collate_fn is not None and dtypes is not None:
            raise LoaderError("dtypes= is for batches with no collate_fn. Set the dtypes in that function.")
        collates = collate_fn is not None and type(collate_fn) is not Collate  # A block is padded already.
        if epoch is not None:
            self._feed.set_epoch(epoch)
        options = self._wanted(batch_size, drop_last, bool(local_shuffle_buffer_size), local_shuffle_seed, group)
        self._feed = self._feed.recut(options, collates)
        self._sized = True
        device = launch.find_device(None if device == "auto" else device)
        if collate_fn is not None and collates:
            collate = Map(collate_fn, Collating(_format_of(collate_fn)))
            self._feed.delivery = Collated(device, pin_memory, collate, options.seed)
        else:
            self._feed.delivery = (
                Delivery(device, pin_memory) if dtypes is None else Casting(device, pin_memory, dtypes)
            )
        return self._feed

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is JSON-able and equal on all ranks."""
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """As a loader's. What only the iterator's arguments decide is taken from the state until those are known."""
        stream = states.parse(state).identity.stream
        options = self._wanted(stream.get("batch_size", _OWN), stream.get("drop_last"), False, None)
        if stream.get("local_shuffle") and isinstance(options, DatasetOptions) and not options.shuffle:
            options = replace(options, shuffle=True, local_shuffle=True, seed=stream["seed"])
        feed = _Feed(maker_of(self._feed)).recut(options, maker_of(self._feed).ragged)
        feed.load_state_dict(state, strict=strict)
        feed._tally, feed.delivery = self._feed._tally, self._feed.delivery
        self._feed = feed
        self._sized = True

    def skip(self, steps: int, world_size: int | None = None) -> LoaderShard:
        """As a loader's."""
        if not self._sized:
            raise LoaderError("A step has no size yet. Call iter_torch_batches or load_state_dict before skip.")
        self._feed.skip(steps, launch.find_world_size(self._group()) if world_size is None else world_size)
        return self

    def stats(self) -> dict[str, Any]:
        """As a loader's."""
        return self._feed.stats()
