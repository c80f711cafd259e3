"""A user's own format."""

from __future__ import annotations

import contextlib
import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np

from raydata_loaders import user_code
from raydata_loaders.arrays import Column, Ragged, groups, narrow
from raydata_loaders.columns.blobs import blobs
from raydata_loaders.digests import digest
from raydata_loaders.errors import BadData, LoaderError, StorageError, first_few
from raydata_loaders.files.listing import File
from raydata_loaders.files.streams import open_binary
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.protocols import Storage, damaged_rows
from raydata_loaders.index.reader import BadRows, Read, Reader, Request
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.options import strings
from raydata_loaders.plan.batching import Budget

_AHEAD_BYTES = 1 << 19
_LENGTH = "#length"
_PROBED_ROWS = 16


@runtime_checkable
class Source(Protocol):
    """A file format. `Loader(source, paths, batch_size=...)` gives it all the guarantees.

    Both methods run in Ray tasks, perhaps twice, and must depend on their arguments and the source's
    options alone. Raise `LoaderError` for bad data. Two attributes are optional: `extensions`, which picks
    the files of a folder, and `options`, a JSON-able value that stands for the source's settings in the
    cache and the fingerprint. It defaults to the public attributes.
    """

    def scan(self, file: BinaryIO) -> int | Sequence[int] | np.ndarray:
        """How many samples `file` has, or the length of each, which allows `max_tokens=`."""

    def read(self, file: BinaryIO, rows: np.ndarray, draws: np.ndarray) -> Mapping[str, np.ndarray | list[np.ndarray]]:
        """The samples numbered `rows` (`[N]` int64, ascending) of `file`.

        Each key is an array `[N, ...]`, or a list of N arrays that differ in their first axis. The loader
        pads those with zeros and adds `<key>_lengths`. `draws` `[N]` holds a float in [0, 1) for each
        sample, fixed by (seed, epoch, id): take crops and other random choices from it.
        """


def _attributes(source: Source) -> dict[str, Any]:
    slots = [name for kind in type(source).__mro__ for name in strings("slots", getattr(kind, "__slots__", ()))]
    names = [*getattr(source, "__dict__", ()), *slots]
    return {name: getattr(source, name) for name in names if hasattr(source, name) and not name.startswith("__")}


def _settings(source: Source) -> Any:
    public = {name: value for name, value in _attributes(source).items() if not name.startswith("_")}
    try:
        return json.loads(json.dumps(getattr(source, "options", public)))
    except (TypeError, ValueError) as error:
        raise LoaderError(
            f"{type(source).__name__}: its settings cannot be fingerprinted ({error}). Give it an `options` "
            "attribute that holds them as plain JSON values."
        ) from None


@contextlib.contextmanager
def _opened(file: File) -> Iterator[BinaryIO]:
    """A new stream for each call of the source, which may close it."""
    try:
        with open_binary(file) as stream:
            yield stream
    except StorageError:
        raise
    except LoaderError as error:
        raise BadData(str(error).rstrip(".")) from error
    except Exception as error:
        vars(error).setdefault("__notes__", []).append(f"The source was reading {file.location}.")
        raise


def _read(source: Source, file: File, rows: np.ndarray, draws: np.ndarray) -> tuple[dict[str, Any], Any]:
    """What the source returns, checked, and the form of each key as [dtype, shape, ragged]."""
    with _opened(file) as stream:
        values: dict[str, Any] = dict(source.read(stream, rows, draws))
    forms = {}
    for name, value in values.items():
        ragged = isinstance(value, list)
        values[name] = value = [np.asarray(row) for row in value] if ragged else np.asarray(value)
        arrays: Any = value if ragged else [value]
        kinds = {(array.dtype.name, array.shape[1:]) for array in arrays if array.ndim and array.dtype.kind in "biufc"}
        if name in ("id", "valid") or len(kinds) != 1 or len(value) != len(rows):
            raise LoaderError(
                f"{type(source).__name__}.read returned a wrong {name!r} for {len(rows)} rows. Return a numeric "
                'array or a list of arrays, with an item for each row, under any name but "id" and "valid".'
            )
        ((dtype, shape),) = kinds
        forms[name] = [dtype, list(shape), ragged]
    return values, forms


class CustomScanner(Scanner):
    parses = False
    recipe = "custom"

    def __init__(self, source: Source) -> None:
        if not isinstance(source, Source) or isinstance(source, type):
            raise TypeError(f"source must be an object with scan() and read() methods, not {source!r}")
        self._source = source
        self._code = user_code.fingerprint(type(source), _attributes(source))
        endings = getattr(source, "extensions", None)
        self.extensions = endings and strings("extensions", endings)

    def options(self) -> dict[str, Any]:
        return {"source": type(self._source).__name__, "settings": _settings(self._source)}

    def identity(self) -> Any:
        """With the source's code and private settings, so that changing either makes for a new scan."""
        return [self.options(), self._code, _LENGTH]

    def reads_all(self, file: File) -> bool:
        return False

    def ahead(self, piece: Piece) -> list[tuple[int, int]]:
        return [(0, _AHEAD_BYTES)]

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        with _opened(piece.file) as stream:
            found: Any = self._source.scan(stream)
        given = np.asarray(found)
        if given.ndim > 1 or given.dtype.kind not in "iuf" or not ((given >= 0) & (given % 1 == 0)).all():
            raise LoaderError(
                f"{piece.file.location}: {type(self._source).__name__}.scan returned {found!r:.60}. Return the number "
                "of samples or the length of each, as whole numbers, 0 or more."
            )
        sized = given.ndim == 1
        count = len(given) if sized else int(given)
        # The first good row tells the keys' forms, which zeroed rows need.
        forms = None
        for row in range(count):
            try:
                forms = _read(self._source, piece.file, np.array([row]), np.zeros(1))[1]
                break
            except BadData:
                if row == count - 1:
                    raise
        if count and sized:
            out.write(count, {_LENGTH: Column.of(given.astype(np.int64))}, {})
        return Found(count, {"forms": forms, "sized": sized})

    def merge(self, draft: Draft, run: Runner) -> None:
        draft.meta = draft.keep_majority(lambda info: json.dumps(info, sort_keys=True))
        draft.index_columns, draft.blobs = [_LENGTH], True


class CustomReader(Reader):
    _freezes = False

    def __init__(self, catalog: Catalog, source: Source, max_tokens: int | None) -> None:
        super().__init__(catalog)
        self._source, self._max_tokens = source, max_tokens
        self._forms = catalog.about.meta["forms"]
        self.runs_users_code = not catalog.about.prepared
        if max_tokens is not None:
            if not catalog.about.meta["sized"]:
                raise LoaderError("max_tokens needs lengths. Return the length of each sample from scan().")
            self.batching = Budget(max_tokens, "max_tokens")

    def options(self) -> dict[str, Any]:
        given = self.catalog.about.options
        options = {"source": given["source"], "settings": digest(given["settings"]), "max_tokens": self._max_tokens}
        return options | ({"draws": "frozen in a store"} if self.catalog.index.tables.get("drawn") else {})

    def row_bytes(self) -> int:
        return sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape, _ in self._forms.values())

    def settings(self) -> Any:
        return [super().settings(), user_code.fingerprint_of([type(self._source), _attributes(self._source)])]

    def lengths(self, ids: np.ndarray | None, key: str | None = None) -> np.ndarray:
        return self.catalog.index_column(_LENGTH, ids)

    def length_options(self) -> Any:
        return None

    def metadata(self) -> dict[str, SampleColumn]:
        name = "length_" if "length" in self._forms else "length"
        return {name: SampleColumn(self.lengths)} if self.catalog.about.meta["sized"] else {}

    def ragged_keys(self) -> Sequence[str]:
        return [name for name, (_, _, ragged) in self._forms.items() if ragged]

    def _file(self, file: File, rows: np.ndarray, draws: np.ndarray) -> list[tuple[slice, Any]]:
        """Runs of `rows` with their values, or with what is wrong with them."""

        def attempt(at: slice) -> list[tuple[slice, Any]]:
            try:
                values, forms = _read(self._source, file, rows[at].copy(), draws[at].copy())
            except BadData as bad:
                if at.stop - at.start == 1:
                    return [(at, bad.at(str(file.location), f"row {rows[at.start]}"))]
                # Which rows are bad must not depend on which were read together.
                middle = (at.start + at.stop) // 2
                return copy.deepcopy(attempt(slice(at.start, middle))) + attempt(slice(middle, at.stop))
            if forms != self._forms:
                raise LoaderError(f"{file.location}: read() gave {forms}, and before {self._forms}.")
            return [(at, values)]

        return file.location.retry("read", lambda: attempt(slice(0, len(rows))))

    def _from_files(self, request: Request) -> tuple[dict[str, Any], BadRows]:
        """Each key as an array `[N, ...]`, or as a list of N if it is ragged."""
        count, forms = len(request.ids), self._forms
        files, rows = self.catalog.index.find(request.ids)
        draws = request.draws("source")
        held: dict[str, Any] = {
            name: [np.zeros((0, *shape), dtype)] * count if ragged else np.zeros((count, *shape), dtype)
            for name, (dtype, shape, ragged) in forms.items()
        }
        bad: BadRows = {}
        # Epoch by epoch, so that no call has a row twice.
        calls = [at for _, at in groups((request.epochs - request.epochs.min()) * self.catalog.index.num_files + files)]
        for blob, at in zip(
            blobs(request.gather, request.ids[[at[0] for at in calls]], _AHEAD_BYTES), calls, strict=True
        ):
            at = at[np.argsort(rows[at], kind="stable")]
            for run, values in self._file(blob.file, rows[at], draws[at]):
                if not isinstance(values, dict):
                    bad[int(at[run][0])] = values
                    continue
                for name, value in values.items():
                    if forms[name][2]:
                        for place, row in zip(at[run], value, strict=True):
                            held[name][place] = row.copy()  # The source may use its buffers again.
                    else:
                        held[name][at[run]] = value
        return held, bad

    def freezing(self) -> CustomReader:
        """The same reader, which lets a store keep one outcome of the source's draws."""
        reader = copy.copy(self)
        reader._freezes = True
        return reader

    def _in_epoch(self, ids: np.ndarray, gather: Gatherer, epoch: int = 0) -> tuple[dict[str, Any], BadRows]:
        return self._from_files(Request(ids, np.full_like(ids, epoch), np.array([len(ids)]), 0, gather))

    def _refuse_draws(self, ids: np.ndarray, gather: Gatherer, held: Mapping[str, Any]) -> None:
        """`held` has those samples in epoch 0."""
        if self._freezes:
            return
        again = self._in_epoch(ids, gather, 1)[0]
        pairs = {name: zip(held[name], again[name], strict=True) for name in held}
        if drawn := [name for name in held if any(one.tobytes() != other.tobytes() for one, other in pairs[name])]:
            raise LoaderError(
                f"{type(self._source).__name__} draws {first_few(drawn)} at random, and a store would keep one "
                "draw for all epochs. Return whole samples and draw in map_batches(random=True), or pass "
                "freeze_draws=True."
            )

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        """With the draws of seed 0 and epoch 0."""
        names = [*self._forms, *([_LENGTH] if self.catalog.about.meta["sized"] else [])]
        if self.catalog.about.prepared:
            return gather.whole(ids, names), damaged_rows(self.catalog, ids)
        held, bad = self._in_epoch(ids, gather)
        if user_code.uses_third_argument(self._source.read):  # It may do so for a few rows only.
            self._refuse_draws(ids, gather, held)
        samples: dict[str, Column | Ragged] = {
            name: Ragged(np.concatenate(rows), np.array(list(map(len, rows))))
            if isinstance(rows, list)
            else narrow(rows)
            for name, rows in held.items()
        }
        return samples | gather.whole(ids, names[len(held) :]), bad

    def storage(self) -> Storage:
        """A few rows are read, to learn their size and to refuse a source that draws before anything is written."""
        catalog, counts = self.catalog, np.diff(self.catalog.index.starts)
        ids, gather = (
            np.unique(np.linspace(0, counts.sum() - 1, _PROBED_ROWS).astype(np.int64)),
            Gatherer(catalog, False),
        )
        sizes = counts * (sum(column.values.nbytes for column in self.samples(ids, gather)[0].values()) // len(ids))
        if catalog.about.prepared:
            return Storage(sizes, catalog.index.tables)
        self._refuse_draws(ids, gather, self._in_epoch(ids, gather)[0])
        drawn = self._freezes and user_code.uses_third_argument(self._source.read)
        return Storage(sizes, {"drawn": drawn}, digest([CustomScanner(self._source).identity(), drawn]))

    def _from_store(self, request: Request) -> tuple[dict[str, Any], BadRows]:
        stored = request.gather.whole(request.ids, list(self._forms))
        held = {name: column.split() if isinstance(column, Ragged) else column for name, column in stored.items()}
        return held, damaged_rows(self.catalog, request.ids)

    def read(self, request: Request) -> Read:
        held, bad = self._from_store(request) if self.catalog.about.prepared else self._from_files(request)
        out = Read({}, bad)
        for name, (dtype, shape, ragged) in self._forms.items():
            if not ragged:
                out.columns[name] = held[name] if isinstance(held[name], Column) else narrow(held[name])
                continue
            lengths = np.array([len(row) for row in held[name]])
            items, starts = out.add_ragged(name, lengths, request, np.zeros(shape, dtype))
            for start, row in zip(starts, held[name], strict=True):
                items[start : start + len(row)] = row
        return out
