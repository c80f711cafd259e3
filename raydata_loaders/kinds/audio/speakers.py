"""Who speaks in each clip, and their embeddings."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.columns.schema import Schema
from raydata_loaders.digests import digest
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.files.listing import STORE_MARK, File, composed
from raydata_loaders.files.location import Location
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.stage import local_copy
from raydata_loaders.files.streams import open_binary
from raydata_loaders.formats.torch_files import TorchFile
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.store.manifest import read_manifest
from raydata_loaders.options import Limits, strings
from raydata_loaders.pickling import WithoutCaches

_AT_ONCE = 1 << 16


def load_embeddings(location: Location, limits: Limits) -> Any:
    stat = location.stat()
    if stat is None:
        raise LoaderError(f"{location}: there is no such file. Check speaker_embeddings=.")
    file = File.at(location.parent, location.name, stat)
    try:
        if file.suffix in (".pt", ".pth"):
            with local_copy(file) as path:
                return TorchFile(path, limits, file=file).value
        with open_binary(file) as stream, parsing("a .pt, .npz or .json file", file=file):
            return json.load(stream) if file.suffix == ".json" else dict(np.load(stream, allow_pickle=False))
    except BadData as bad:
        raise LoaderError(
            f"{location}: {bad.problem}. Pass speaker_embeddings= a dict, or such a file of one."
        ) from None


def _embedding_table(
    embeddings: Any, names: Sequence[str], used: Sequence[str], where: Callable[[str], str]
) -> np.ndarray:
    if not isinstance(embeddings, Mapping):
        raise LoaderError(f"speaker_embeddings holds {type(embeddings).__name__}. Pass a dict from name to vector.")
    by_name = {composed(str(name)): value for name, value in embeddings.items()}
    if missing := [name for name in used if name not in by_name]:
        raise LoaderError(
            f"{where(missing[0])}: speaker_embeddings has nothing for {first_few(list(map(repr, missing)))}. "
            f"It has {first_few(list(map(repr, by_name)))}. Add them, or map paths to these names with speaker=."
        )
    vectors = {}
    for name in used:
        value = by_name[name]
        try:
            vectors[name] = np.asarray(value.detach().cpu().float() if hasattr(value, "detach") else value, np.float32)
        except (TypeError, ValueError):
            raise LoaderError(f"speaker_embeddings: {name!r} has {value!r:.40}. Give it a vector of numbers.") from None
    first = next(iter(vectors))
    for name, vector in vectors.items():
        if vector.shape != vectors[first].shape or not np.isfinite(vector).all():
            raise LoaderError(
                f"speaker_embeddings: {name!r} has shape {list(vector.shape)} and {first!r} "
                f"{list(vectors[first].shape)}. All must be finite and of one shape."
            )
    return np.stack([vectors.get(name, np.zeros_like(vectors[first])) for name in names])


@dataclass(frozen=True)
class Speakers(WithoutCaches):
    """The speaker of each unit, which is a sample if the catalog is of utterances, and else a file.

    `fingerprint` leaves out the names, so that a flat folder of clips can be renamed. `numbering` is a digest of what
    decides a sample's number besides its own row. `nested` says why a split cannot go by them, if so. With
    `as_indexed`, the index has the numbers.
    """

    arrays: Arrays
    fingerprint: str
    numbering: str
    nested: str | None
    as_indexed: bool

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self.arrays.open()

    @functools.cached_property
    def names(self) -> list[str]:
        return json.loads(self._arrays["names"].tobytes())

    @property
    def of_unit(self) -> np.ndarray:
        return self._arrays["of_unit"]

    def numbers(self, catalog: Catalog, ids: np.ndarray) -> np.ndarray:
        if self.as_indexed:
            return catalog.index_column("speaker", ids)
        return self.of_unit[ids if "speaker" in catalog.about.index_columns else catalog.index.find(ids)[0]]

    def columns(self, catalog: Catalog, ids: np.ndarray) -> dict[str, np.ndarray]:
        speaker, embedding = self.numbers(catalog, ids), self._arrays.get("embedding")
        return {"speaker": speaker} | ({} if embedding is None else {"speaker_embedding": embedding[speaker]})


def _paths(catalog: Catalog, units: np.ndarray) -> Iterator[str]:
    if "speaker" not in catalog.about.index_columns:
        return (catalog.index.name(number) for number in units.tolist())
    parts = (units[at : at + _AT_ONCE] for at in range(0, len(units), _AT_ONCE))
    return (path for part in parts for path in Gatherer(catalog, stage=False).fetch(part, ["clip"]).strings("clip"))


def _named(catalog: Catalog, units: np.ndarray, speaker: Callable[[str], str] | None) -> tuple[list[str], np.ndarray]:
    """Some names, and which of them each unit has."""
    index, seen = catalog.index, dict[str, int]()
    if speaker is None and "speaker" in catalog.about.index_columns:
        return index.tables["speakers"], catalog.index_column("speaker")

    def name_of(path: str) -> str:
        assert speaker is not None
        if (name := speaker(composed(path))) is None:
            raise LoaderError(f"{path}: speaker= returned None for it. Return a name.")
        return composed(str(name))

    names = map(name_of, _paths(catalog, units)) if speaker else (index.text("speaker", at) for at in units.tolist())
    numbers = np.fromiter((seen.setdefault(name, len(seen)) for name in names), np.int64, len(units))
    return list(seen), numbers


def has_numbered_speakers(catalog: Catalog) -> bool:
    """Whether it is the store of a Dataset from `read_audio`, whose speakers are ids already."""
    if catalog.index.name(0) != STORE_MARK or catalog.about.prepared:
        return False
    columns = {field.name for field in Schema.parse(read_manifest(catalog.places.base).meta["schema"]).fields}
    are_ids = all(re.fullmatch("0|[1-9][0-9]{0,5}", name) for name in catalog.index.tables["speakers"])
    return are_ids and "speaker" in columns and not columns.isdisjoint({"valid", "audio_lengths", "mel_lengths"})


def _as_json(name: str, value: Any) -> dict[str, np.ndarray]:
    return {name: np.frombuffer(json.dumps(value).encode(), np.uint8)}


def _hash(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest() + str(array.shape)


def find_speakers(
    catalog: Catalog, speaker: Callable[[str], str] | None, frozen: Sequence[str] | None, embeddings: Any
) -> Speakers:
    """What takes a pass over all units is kept, unless it comes from the function `speaker`."""
    index, by_sample = catalog.index, "speaker" in catalog.about.index_columns

    @functools.cache
    def survey() -> tuple[np.ndarray, list[str], np.ndarray]:
        units = np.arange(index.num_samples) if by_sample else np.flatnonzero(np.diff(index.starts))
        return units, *_named(catalog, units, speaker)

    def in_use() -> dict[str, np.ndarray]:
        _, found, own = survey()
        return _as_json("names", sorted(found[number] for number in np.flatnonzero(np.bincount(own)).tolist()))

    def where(name: str) -> str:
        units, found, own = survey()
        unit = units[(own == found.index(name)).argmax()]
        return catalog.shown(int(index.find(unit)[0] if by_sample else unit))

    listed = in_use() if speaker else catalog.derived("speakers", None, in_use, portable=True).open()
    used: list[str] = json.loads(listed["names"].tobytes())
    if frozen is not None:
        names = [composed(name) for name in strings("speakers", frozen)]
    elif speaker is None and has_numbered_speakers(catalog):
        names = list(map(str, range(max(map(int, used)) + 1)))
    else:
        names = (speaker is None and index.tables.get("speakers")) or used
    numbers = {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        raise LoaderError("speakers= has a name twice. List each once.")
    for name in used:
        if name not in numbers:
            raise LoaderError(
                f"{where(name)}: its speaker, {name!r}, is not in speakers=. Add it, or leave out its files."
            )
    table = {} if embeddings is None else {"embedding": _embedding_table(embeddings, names, used, where)}
    as_indexed = by_sample and speaker is None and names == index.tables["speakers"]

    @functools.cache
    def numbered() -> dict[str, np.ndarray]:
        units, found, own = survey()
        of_unit = np.zeros(index.num_samples if by_sample else index.num_files, np.int64)
        of_unit[units] = np.array([numbers.get(name, 0) for name in found])[own]
        stream = [of_unit[units].astype("<i8"), table.get("embedding", np.zeros(0)).astype("<f4")]
        fingerprint = hashlib.sha256(b"".join(array.tobytes() for array in stream)).hexdigest()[:24]
        own_numbers = {} if as_indexed else {"of_unit": of_unit}
        return _as_json("names", names) | _as_json("fingerprint", fingerprint) | table | own_numbers

    by_function = _hash(numbered()["of_unit"]) if speaker else None
    key = [names, by_function, list(map(_hash, table.values()))]
    saved = catalog.derived("speaker-numbers", key, numbered, portable=speaker is None)
    fingerprint = json.loads(saved.open()["fingerprint"].tobytes())
    nested = None if speaker else index.tables.get("nested speakers")
    return Speakers(saved, fingerprint, digest([names, by_function]), nested, as_indexed)
