"""The batches of a map-style dataset, such as torch's, Hugging Face's or a list."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_loaders.arrays import Chunked, bounds
from raydata_loaders.batches import generators, item_batch, item_columns
from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.planned import Planned
from raydata_loaders.batches.selection import CHUNK
from raydata_loaders.errors import LoaderError, Skipped, StorageError
from raydata_loaders.files.location import Location
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.reader import BadRows
from raydata_loaders.options import Options
from raydata_loaders.plan.batching import Batching, Budget, InParts
from raydata_loaders.plan.buckets import Buckets
from raydata_loaders.transforms.draws import hashes, key

_STAND_IN_TRIES = 100


@dataclass(frozen=True)
class _Held:
    """Arrays that travel with the dataset, which has no cache."""

    arrays: dict[str, np.ndarray]

    def open(self) -> dict[str, np.ndarray]:
        return self.arrays


@dataclass(frozen=True)
class Items:
    """The `count` items of a `dataset`, or of those the sorted `ids`."""

    dataset: Any
    count: int
    collate_fn: Callable[[list[Any]], Any] | None = None
    item_lengths: np.ndarray | None = None
    max_tokens: int | None = None
    ids: np.ndarray | None = None
    splits: tuple[dict[str, Any], ...] = ()
    choices: tuple[dict[str, Any], ...] = ()

    def __len__(self) -> int:
        return self.count if self.ids is None else len(self.ids)

    def buckets(self, ties: str) -> Buckets:
        """Their `order` has the ids."""
        lengths = self.item_lengths
        if self.max_tokens is None or lengths is None:
            return Buckets(self.ids, np.array([len(self)]), None)
        ids = self._all()
        samples = InParts(
            len(ids), lambda part, _: lengths[ids[part]], ids.__getitem__, lambda at: f"dataset[{ids[at]}]"
        )
        return Budget(self.max_tokens, "max_tokens", ties=ties).divide_in_parts(samples).whole()

    @property
    def id_limit(self) -> int:
        return self.count

    def _all(self) -> np.ndarray:
        return np.arange(self.count) if self.ids is None else self.ids

    def chunks(self, size: int = CHUNK) -> Iterator[np.ndarray]:
        return iter(np.split(self._all(), range(size, len(self), size)))

    def metadata(self) -> dict[str, SampleColumn]:
        lengths = {} if self.item_lengths is None else {"length": SampleColumn(self.item_lengths.__getitem__)}
        return {"id": SampleColumn(np.asarray), **lengths, **item_columns.columns_of(self.dataset)}

    def cached(self, what: str, key: Any, build: Callable[[], Mapping[str, Any]], portable: bool = False) -> _Held:
        built = build().items()
        return _Held({name: np.concatenate([*it.chunks()]) if isinstance(it, Chunked) else it for name, it in built})

    def narrowed(self, kept: _Held, note: dict[str, Any]) -> Items:
        return replace(self, ids=kept.open()["ids"], choices=(*self.choices, note))

    def part(self, kept: _Held, note: dict[str, Any]) -> Items:
        return replace(self, ids=kept.open()["ids"], splits=(*self.splits, note))


class ItemBatches(Planned):
    by_row = False  # What keys a batch has is known only once it is made.
    derived = ("samples", "items", "lengths")
    selection: Items

    def __init__(self, items: Items, options: Options) -> None:
        self.selection = self.items = items
        buckets = items.buckets(options.bucket_ties)
        super().__init__(options, buckets.sizes, Batching().rows(buckets, options.batch_size))
        self._members = buckets.order
        self.rows = self.batch_size = options.batch_size if items.max_tokens is None else None

    @functools.cached_property
    def _generators(self) -> list[Any]:
        import torch  # noqa: F401  Collating needs it, and its generator must be there to be seeded.

        return generators.held_by(self.items.dataset, self.items.collate_fn)

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        return places if self._members is None else self._members[places]

    def fingerprint(self) -> dict[str, Any]:
        items = self.items
        lengths: Any = None if items.max_tokens is None else items.item_lengths
        return {
            "recipe": "dataset",
            "class": type(items.dataset).__name__,
            "items": items.count,
            "lengths": None if lengths is None else hashlib.sha256(lengths.astype("<i8")).hexdigest()[:24],
            "max_tokens": items.max_tokens,
            "bucket_ties": items.max_tokens and self.options.bucket_ties,
            "split": items.splits,
            **({"choice": items.choices} if items.choices else {}),
            **self.plan_fingerprint(),
        }

    def _seeds(self, what: str, epochs: np.ndarray, ids: np.ndarray) -> list[int]:
        return hashes(hashes(key(self.options.seed, what), epochs), ids).tolist()

    def _item(self, sample: int, value: int, seed: Callable[[int], None]) -> Any:
        """The item, or what is wrong with it. A failure of I/O is tried again, and is never the item's fault."""

        def attempt() -> Any:
            seed(value)
            try:
                return self.items.dataset[sample]
            except Exception as error:
                # Decoders raise OSError for damaged contents too, but with no errno.
                passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None)
                if isinstance(error, StorageError) or (isinstance(error, OSError) and passing):
                    raise
                if isinstance(error, MemoryError):
                    raise StorageError(
                        f"dataset[{sample}]: there was too little memory to read it. Free some."
                    ) from error
                bad = Skipped(
                    f"dataset[{sample}]", "", f"it raised {type(error).__name__}: {error}".rstrip("."), "Mend it"
                )
                if self.options.on_error == "raise":
                    raise LoaderError(f'{bad}. Mend it, or pass on_error="skip" to train without it.') from error
                return bad

        return Location(f"dataset[{sample}]").retry("read", attempt)

    def _stand_in(self, items: Sequence[Any], first: int, epoch: int, seed: Callable[[int], None]) -> Any:
        """A good item to collate in the place of bad ones: from the batch, or else from those that follow."""
        ids = np.arange(first + 1, first + 1 + _STAND_IN_TRIES) % self.items.count
        others = map(self._item, ids.tolist(), self._seeds("item", np.full_like(ids, epoch), ids), [seed] * len(ids))
        for candidates in (items, others):
            for item in candidates:
                if not isinstance(item, Skipped):
                    return item
        raise LoaderError(f"{items[0]}, and so did the {_STAND_IN_TRIES} items after it. Mend the dataset.")

    def _batch(
        self, ids: np.ndarray, epochs: np.ndarray, seed: Callable[[int], None]
    ) -> tuple[item_batch.Batch, BadRows]:
        items = list(map(self._item, ids.tolist(), self._seeds("item", epochs, ids), [seed] * len(ids)))
        if bad := {row: item for row, item in enumerate(items) if isinstance(item, Skipped)}:
            other = self._stand_in(items, int(ids[0]), int(epochs[0]), seed)
            items = [other if row in bad else item for row, item in enumerate(items)]
        if self.items.collate_fn is None:
            batch = item_batch.collate(
                items, ids.tolist(), self.items.item_lengths is not None, self.options.pad_values
            )
        else:
            seed(self._seeds("collate", epochs[:1], ids[:1])[0])
            batch = item_batch.by_function(self.items.collate_fn, items, ids.tolist())
        self.options.limits.check_batch(sum(values.nbytes for values in batch.arrays.values()))
        if bad:
            batch.blank(list(bad), len(ids), self.options.pad_values)
        return batch, bad

    def block(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Block:
        if (count := len(self.items.dataset)) != self.items.count:
            raise LoaderError(
                f"The dataset had {self.items.count:,} items, and has changed to {count:,}. Make a new dataset_loader."
            )
        edges = bounds(sizes).tolist()
        batches = []
        bad: BadRows = {}
        with generators.seeding(self._generators) as seed:
            for rows in map(slice, edges, edges[1:]):
                batch, own = self._batch(ids[rows], epochs[rows], seed)
                batches.append(batch)
                bad |= {rows.start + row: why for row, why in own.items()}
        block = self.empty_block(ids, epochs, sizes, valid, bad)
        for batch, rows in zip(batches, map(slice, edges, edges[1:]), strict=True):
            batch.arrays.update(id=ids[rows], valid=valid[rows])
        block.stacks, block.order = item_batch.stacks_of(batches)
        block.padding[:] = [(batch.real, batch.padded) for batch in batches]
        return block

    def files_of(self, ids: np.ndarray, epochs: np.ndarray) -> Sequence[str]:
        return [f"dataset[{sample}]" for sample in dict.fromkeys(ids.tolist())]

    def with_options(self, options: Options) -> ItemBatches:
        return ItemBatches(self.items, options)

    def with_selection(self, items: Items) -> ItemBatches:
        return ItemBatches(items, self.options)

    def locate(self, sample: int, epoch: int) -> dict[str, Any]:
        if sample >= self.items.count:
            raise LoaderError(f"There is no sample {sample:,}: ids end at {self.items.count - 1:,}.")
        (value,) = self._seeds("item", np.array([epoch]), np.array([sample]))
        item = None
        with generators.seeding(self._generators) as seed, contextlib.suppress(LoaderError):
            item = self._item(sample, value, seed)
        return {**({} if isinstance(item, Skipped) else item_batch.strings_of(item)), "index": sample}

    def summary(self, epoch: int, world_size: int) -> dict[str, Any]:
        return {"files": 0, "dropped": self.dropped(epoch, world_size), "counts": {}, "access": "local"}
