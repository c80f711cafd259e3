"""The loader's state: a position, and what it is a position in."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError
from raydata_loaders.plan import sketch
from raydata_loaders.plan.ranks import Position

VERSION = 2

_PHRASES = {
    "data": "the files' names, sizes or sample counts differ",
    "contents": "the files' contents differ",
    sketch.FLOATS: "the store's floats differ",
}
_LISTED_OTHERWISE = (
    " If the folder is as it was, pass a list of the files that the run read: earlier releases took READMEs and "
    "licences for data, and passed over .zstd files."
)
_SORTED_AS_TEXT = " Earlier releases read part10 before part2 in all but tables, as with natural_order=False."
_UNK_SPLIT = ' They made three tokens of a literal <unk>, as with tokenizer={"split_unk": True}.'
_READ_OTHERWISE = (
    " Earlier releases read a .tsv as with quoting=False, a .csv as with quoting=True, and let a tokenizer cut "
    "sentences as with truncation=True."
)


@dataclass(frozen=True)
class Identity:
    """`stream` has all that shapes a stream. The rest shows what became of the data, once that has changed."""

    stream: dict[str, Any]
    tables: dict[str, tuple[int, str]] | None = None  # the length and digest of each table of ids
    files: int | None = None
    some_files: Sequence[str] = ()
    own: dict[str, Any] = field(default_factory=dict)  # a mixture's stages and cursors, or a record of each file

    @property
    def stable_splits(self) -> bool:
        return all(split.get("stable") for split in self.stream.get("split") or ())

    @functools.cached_property
    def text(self) -> str:
        """One string, since `torch.distributed.checkpoint` loads only the keys that a fresh state has."""
        return json.dumps({each.name: getattr(self, each.name) for each in fields(self)})


@dataclass(frozen=True)
class Saved:
    """`samples` is None unless the stream can be cut into batches of another size."""

    epoch: int
    batches: int
    samples: int | None
    identity: Identity


def damaged() -> LoaderError:
    return LoaderError("This is not a loader's state, or it is damaged. Pass what state_dict() returned.")


def dump(position: Position, batch_size: int | None, identity: str) -> dict[str, Any]:
    samples = batch_size and position.batches * batch_size + position.offset
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "batches": position.batches,
        "samples": samples,
        "fingerprint": identity,
    }


def parse(state: Any) -> Saved:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int or state["version"] < 1:
        raise damaged()
    if state["version"] > VERSION:
        raise LoaderError(
            f"The state has version {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade raydata-loaders."
        )
    epoch, batches, samples = state.get("epoch"), state.get("batches"), state.get("samples")
    try:
        first = state["version"] == 1
        identity = Identity({**state["fingerprint"]}) if first else Identity(**json.loads(state["fingerprint"]))
    except (KeyError, TypeError, ValueError):
        raise damaged() from None
    numbers = (epoch, batches, 0 if samples is None else samples)
    if not isinstance(identity.stream, dict) or not all(type(n) is int and 0 <= n < 1 << 62 for n in numbers):
        raise damaged()
    for notes in (identity.stream.get(name) or [] for name in ("split", "choice")):
        if not isinstance(notes, list | tuple) or not all(isinstance(note, Mapping) for note in notes):
            raise damaged()
    return Saved(state["epoch"], state["batches"], samples, identity)


def _agree(name: str, saved: Any, now: Any) -> bool:
    if name in ("contents", sketch.FLOATS) and not (saved and now):  # Older states and stores lack them.
        return True
    if name == "choice" and saved and now:  # The same samples will do, however they were named.
        return all(saved[-1].get(key) == now[-1].get(key) for key in ("kept", "checksum"))
    return sketch.alike(saved, now) if name == sketch.FLOATS else saved == now


def _chosen(stream: Mapping[str, Any]) -> str:
    if not (notes := stream.get("choice")):
        return "not chosen"
    return f"the {notes[-1].get('kept')} of " + ".".join(str(note.get("how")) for note in notes)


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key in which two fingerprints differ."""
    found = {
        name: _PHRASES.get(name) or f"{name} was {saved.get(name)!r} and is {now.get(name)!r}"
        for name in {**now, **saved}
        if not _agree(name, saved.get(name), now.get(name))
    }
    if "choice" in found:
        found["choice"] = f"the samples were {_chosen(saved)}, and are {_chosen(now)}"
    if "pad_values" in found and "pad_values" not in saved:
        found["pad_values"] += ', and earlier releases padded labels as with pad_values={"labels": 0, "label_ids": 0}'
    return found


def summarize(tables: Mapping[str, Sequence[str]]) -> dict[str, tuple[int, str]]:
    return {name: (len(entries), digest(list(entries))) for name, entries in tables.items()}


def refuse_other_split(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Name the keyword, if `stable=False` may be all that the fingerprint `now` lacks."""
    for old, new in zip(saved.get("split") or (), now.get("split") or (), strict=False):
        by_loaders_seed = old.get("seed") != new["seed"] and old.get("seed") == saved.get("seed", old.get("seed"))
        if not old.get("stable") and (new.get("stable") or by_loaders_seed):
            raise LoaderError(
                "The state is from a split that is not stable, and this one holds out other samples. Pass "
                "stable=False to split(), also wherever this model is evaluated."
            )


def refuse_other_choice(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A choice may give other samples only if it is the same choice, among other data, and does not go by ids."""
    found = differences(saved, now)
    old, new = ([note.get("key") for note in stream.get("choice") or ()] for stream in (saved, now))
    other_data = not found.keys().isdisjoint(("data", "contents", "items"))
    way_out = 'To go on with other samples from the top of its epoch, call set_epoch(state["epoch"]) instead'
    if "choice" in found and not (other_data and old == new):
        raise LoaderError(f"The state is from another choice: {found['choice']}. Choose the same. {way_out}.")
    if other_data and any(note.get("by ids") for note in now.get("choice") or ()):
        raise LoaderError(
            "The data has changed, so the ids that chose its samples may stand for others now. A filter on a key "
            f"outlives new files. {way_out}."
        )


def refuse_leaks(saved: Identity, now: Identity, tables: Mapping[str, Sequence[str]], files: Collection[str]) -> None:
    """Refuse to go on with changed data if held-out samples would be trained on, or an id would mean something else."""
    if not saved.stable_splits:
        raise LoaderError(
            "The data has changed, and that moves samples between the parts of this split. Go back to the old files "
            "and add the new ones with mix(), or start a new run whose split is by fractions, and stable."
        )
    if saved.some_files and not any(name in files for name in saved.some_files):
        raise LoaderError(
            f"No file is called {saved.some_files[0]!r} or the like any more, and a stable split goes by those names. "
            "They count from the deepest folder that holds all the paths: pass that folder as it was."
        )
    refuse_moved_ids(saved, now, tables)


def refuse_moved_ids(saved: Identity, now: Identity, tables: Mapping[str, Sequence[str]]) -> None:
    for name, entries in tables.items():
        # A state of version 1 has one digest of a sentence loader's tables, and nothing of any other.
        known = now.stream.get("vocabulary and labels", False) == saved.stream.get("vocabulary and labels")
        count, before = (saved.tables or {}).get(name, (0, ""))
        if not known and digest(list(entries[:count])) != before:
            raise LoaderError(
                f"The data has changed, and the ids of its {name} {'have' if before else 'may have'} moved, so the "
                "model would misread them. Freeze them with vocab=, labels= or speakers=, and name new sessions so "
                "that they sort last."
            )


def earlier_records(saved: Identity, now: Identity) -> str:
    """How to get the samples of a release that listed or read files of records in another way, if that may be it."""
    found = differences(saved.stream, now.stream)
    advice = _LISTED_OTHERWISE if "data" in found and saved.files != now.files else ""
    if "data" in found and saved.files in (None, now.files) and (now.files or 0) > 1:
        advice += _SORTED_AS_TEXT
    same_files = saved.files in (None, now.files) and "contents" not in found
    if same_files and found.keys() & {"data", "tokens", "labels", "vocabulary and labels"}:
        advice += _READ_OTHERWISE + _UNK_SPLIT * ("vocabulary and labels" in now.stream)
    return advice


def what_changed(saved: Identity, now: Identity) -> str:
    pairs = {
        "files": (saved.files, now.files),
        "samples": (saved.stream.get("samples"), now.stream.get("samples")),
        **{name: ((saved.tables or {}).get(name, [None])[0], table[0]) for name, table in (now.tables or {}).items()},
    }
    counted = [f"{old:,} {name} became {new:,}" for name, (old, new) in pairs.items() if old not in (None, new)]
    return "; ".join(counted or differences(saved.stream, now.stream).values())
