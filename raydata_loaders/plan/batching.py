"""The ways to divide samples into batches. Each is a frozen value, and so its own key in the cache."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata_loaders.errors import LoaderError
from raydata_loaders.plan.buckets import Buckets, Divided, by_budget_in_parts, by_structure
from raydata_loaders.plan.external_sort import Columns, Sorted, parts
from raydata_loaders.transforms.draws import hashes, key


class InParts(NamedTuple):
    """The samples to divide, in the order of their ids and a slice at a time.

    `lengths` are those in a column, or the longest for None. `members` gives what stands for each in the buckets,
    and `shown` where one lies, for a message.
    """

    total: int
    lengths: Callable[[slice, str | None], np.ndarray]
    members: Callable[[slice], np.ndarray]
    shown: Callable[[int], str]


@dataclass(frozen=True, kw_only=True)
class Batching:
    """Batches of `batch_size` samples, with no buckets. In a subclass, runs of `sync` batches share a bucket."""

    sync: int = 1
    ties: str = "order"

    def rows(self, buckets: Buckets, batch_size: int | None) -> np.ndarray:
        """The samples in a batch of each bucket."""
        if buckets.rows is not None:
            return buckets.rows
        if batch_size is None:
            raise LoaderError("batch_size=None does not suit this loader. Pass a number of samples.")
        return np.full(len(buckets.sizes), batch_size)


@dataclass(frozen=True)
class ByFile(Batching):
    """A batch never mixes files, and with no `batch_size` it is a whole one."""

    def rows(self, buckets: Buckets, batch_size: int | None) -> np.ndarray:
        return buckets.sizes if batch_size is None else super().rows(buckets, batch_size)


class Sorting(Batching, abc.ABC):
    """Buckets for which the samples are sorted by their lengths."""

    @abc.abstractmethod
    def divide_in_parts(self, samples: InParts) -> Divided: ...

    def _chunks(self, samples: InParts, keys: Sequence[str | None]) -> Iterator[Columns]:
        for part in parts(samples.total):
            yield [*(samples.lengths(part, name) for name in keys), samples.members(part)]

    def _for_ties(self, chunks: Iterable[Columns], total: int) -> Iterable[Columns]:
        """In the order in which samples of equal length follow each other."""
        if self.ties == "order":
            return chunks
        drawn = (hashes(key("ties"), np.arange(part.start, part.stop)) for part in parts(total))
        return (chunk[1:] for chunk in Sorted([draws, *chunk] for draws, chunk in zip(drawn, chunks, strict=True)))


@dataclass(frozen=True)
class ByLength(Sorting):
    """Buckets by the lengths of the columns `keys`, each divided as its entry in `structure` says."""

    keys: tuple[str, ...]
    structure: tuple[int | tuple[int, ...], ...]

    def divide_in_parts(self, samples: InParts) -> Divided:
        chunks = self._for_ties(self._chunks(samples, self.keys), samples.total)
        return by_structure(chunks, samples.total, self.structure)


@dataclass(frozen=True)
class Budget(Sorting):
    """A batch's rows times its longest length is at most `budget`, which the user gave as `keyword`."""

    budget: int
    keyword: str
    fix: str = "Raise it"

    def _within_budget(self, samples: InParts) -> Iterator[Columns]:
        longest, number = self.budget, None
        for part, chunk in zip(parts(samples.total), self._chunks(samples, [None]), strict=True):
            if chunk[0].max() > longest:
                longest, number = chunk[0].max(), part.start + int(chunk[0].argmax())
            yield chunk
        if number is not None:
            raise LoaderError(
                f"{samples.shown(number)}: its length, {longest:,}, is over {self.keyword}={self.budget}. {self.fix}."
            )

    def divide_in_parts(self, samples: InParts) -> Divided:
        return by_budget_in_parts(self._for_ties(self._within_budget(samples), samples.total), self.budget)
