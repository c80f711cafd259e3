"""`Kind`: what a kind of data tells the command line about itself."""

from __future__ import annotations

import functools
import os
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raydata_loaders.errors import BadData, LoaderError, Skipped, need
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.files.location import is_uri, resolve
from raydata_loaders.files.text import Text
from raydata_loaders.index.store.manifest import Manifest
from raydata_loaders.kinds import figures
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import Limits

Given = Mapping[str, Any]  # the keywords that the user gave
Shapes = Mapping[str, tuple[int, ...]]  # of a file's arrays, by name

_PEEKS = 8
SAMPLED = 1_000_000  # Lengths and padding of larger data are estimated from this many samples.
_BINS = 10


class Advice(NamedTuple):
    """`keywords` go beside those that were given. `note` says what else could be chosen."""

    keywords: dict[str, Any]
    note: str = ""


class Kind:
    """How a kind is recognised, opened and shown. All but `name`, `loader` and `defaults` is optional.

    `recognise.py` says in which order the questions are asked.
    """

    name: ClassVar[str]  # as in its scanner's `recipe`, and after `--recipe`
    loader: ClassVar[Callable[..., Loader] | None] = None  # as a `staticmethod`
    defaults: ClassVar[Given] = {}  # for the keywords that the loader cannot do without
    endings: ClassVar[tuple[str, ...]] = ()  # of the files that only this kind reads, in lower case
    bucket_keywords: ClassVar[str] = ""  # those that turn on buckets, with `{}` for the budget

    def owns(self, listing: Listing, given: Given) -> bool:
        """Whether the keywords or the files leave no doubt."""
        return False

    def takes_arrays(self, file: File, shapes: Shapes, given: Given) -> bool:
        """Whether a file of arrays is of this kind."""
        return False

    def takes_records(self, listing: Listing, given: Given) -> bool:
        """Whether tables or archives list samples of this kind."""
        return False

    def takes_table_store(self, manifest: Manifest, given: Given) -> bool:
        """Whether the store of a table has columns for this kind."""
        return False

    def advise(self, listing: Listing, given: Given) -> Advice:
        """The keywords that a few of the files call for."""
        return Advice({})

    def keywords(self, advised: Given, given: Given) -> dict[str, Any]:
        """All that the loader is called with."""
        keywords = {**self.defaults, **advised, **given}
        name = keywords.get("tokenizer")
        if isinstance(name, str) and not (".json" in name or is_uri(name) or os.path.isfile(name)):
            keywords["tokenizer"] = Pretrained(name)
        return keywords

    def load(self, guess: Guess, keywords: Given) -> Loader:
        assert self.loader
        return self.loader(guess.path, **keywords)

    def conversion(self, guess: Guess) -> dict[str, Any] | None:
        """For files that must be converted before any loader reads them: the whole report."""
        return None

    def inspect(self, guess: Guess, engine: str | None) -> tuple[Guess, Loader]:
        """The loader to report on, and the guess that gives it."""
        return guess, guess.open(engine)

    def check_skipped(self, guess: Guess, bad: Sequence[Skipped]) -> None:
        """Raise if skipping these would be bad advice, as they are sound but need other keywords."""

    def fit(self, guess: Guess, loader: Loader) -> None:
        """Set those of the guess's keywords that depend on what the scan found."""

    def add_facts(self, found: dict[str, Any], guess: Guess, loader: Loader, batch: Batch, epoch: int) -> None:
        """Add JSON-able values to the report. `batch` is the one to show, and lies in `epoch`."""

    def summary_lines(self, found: Mapping[str, Any]) -> list[str]:
        """Its facts as lines for the top of the report."""
        return []

    def detail_lines(self, found: Mapping[str, Any]) -> list[str]:
        """Its facts as a section further down."""
        return []

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        figures.columns(figure, batch)


@dataclass
class Guess:
    """A way to load some files. A store has no `listing`."""

    path: str
    kind: Kind
    given: Given
    keywords: dict[str, Any] = field(default_factory=dict)
    listing: Listing | None = None
    notes: list[str] = field(default_factory=list)  # what was left out, and what else could be chosen

    @functools.cached_property
    def tokenizer(self) -> Any:
        named = self.keywords.get("tokenizer")
        return named.load() if isinstance(named, Pretrained) else named

    def load(self, **defaults: Any) -> Loader:
        tokenizer = {"tokenizer": self.tokenizer} if "tokenizer" in self.keywords else {}
        return self.kind.load(self, {**defaults, **self.keywords, **tokenizer})

    def load_leniently(self, engine: str | None) -> Loader:
        """With all bad data skipped, so that the report can list it."""
        usual = "ray" if self.listing and self.listing.stats[:, 0].sum() > 10**9 else "inline"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # The report has the notices and the bad data.
            return self.load(on_error="skip", max_errors=None, engine=engine or usual)

    def open(self, engine: str | None) -> Loader:
        """As `load_leniently`, but it raises if what was skipped is not damaged."""
        loader = self.load_leniently(engine)
        if self.listing and "on_error" not in self.given:
            self.kind.check_skipped(self, maker_of(loader).batches.skipped())
        return loader

    def shown(self, path: str | None = None) -> str:
        """The path with no password in it."""
        path = path or self.path
        return str(resolve(path)) if is_uri(path) else path

    def line(self, path: str | None = None, **more: Any) -> str:
        keywords = [f"{name}={value!r}" for name, value in {**self.keywords, **more}.items() if name != "cache_dir"]
        assert self.kind.loader
        return f"rl.{self.kind.loader.__name__}({', '.join([repr(self.shown(path)), *keywords])})"


@dataclass(frozen=True)
class Pretrained:
    """A tokenizer of `transformers`, by its folder or name. Its `repr` is the code that loads it."""

    name: str

    def load(self) -> Any:
        try:
            return need("transformers", "trainer").AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise LoaderError(
                f"{self.name}: transformers loads no tokenizer from it ({error}). Give tokenizer= a tokenizer.json, "
                "or a folder that save_pretrained wrote."
            ) from None

    def __repr__(self) -> str:
        return f"transformers.AutoTokenizer.from_pretrained({self.name!r})"


def some_files(listing: Listing, endings: tuple[str, ...]) -> list[File]:
    found = listing.ending_in(endings)
    return list(map(found.file, range(0, len(found.names), max(1, len(found.names) // _PEEKS))))


def count_files(listing: Listing, endings: tuple[str, ...]) -> int:
    return sum(name.lower().endswith(endings) for name in listing.names)


def is_common(listing: Listing, endings: tuple[str, ...]) -> bool:
    """Whether a quarter of the files end so. Transcripts and notes lie beside data, and can be as many files."""
    return count_files(listing, endings) * 4 >= len(listing.names)


def flags(**keywords: Any) -> str:
    """The keywords as they are typed on the command line."""

    def flag(name: str, value: Any) -> str:
        text = f"{name}={value if isinstance(value, str) and value.isidentifier() else repr(value)}"
        plain = "'" in text and not set(text) & set('"$`\\!')
        return f'--set "{text}"' if plain else f"--set {shlex.quote(text)}"

    return " ".join(flag(name, value) for name, value in keywords.items())


def is_text(file: File, encoding: str | None) -> bool:
    try:
        next(Text(file, encoding, Limits()).blocks())
    except BadData:
        return False
    return True


def histogram(lengths: np.ndarray, unit: str) -> dict[str, Any]:
    low, high = int(lengths.min()), int(lengths.max())
    width = -(-(high - low + 1) // _BINS)
    counts = np.bincount((lengths - low) // width).tolist()
    bins = [
        {"from": low + at * width, "to": min(high, low + (at + 1) * width - 1), "samples": n}
        for at, n in enumerate(counts)
    ]
    return {"unit": unit, "min": low, "median": float(np.median(lengths)), "max": high, "histogram": bins}
