"""What a mixture's state remembers of each dataset, so that they can go on in another mixture."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from raydata_loaders.batches.members import Member, seeded_apart
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.options import Options, Scope
from raydata_loaders.plan import state
from raydata_loaders.plan.state import Saved
from raydata_loaders.plan.timeline import Origin


def record(members: Sequence[Member], origin: Origin, reached: Origin) -> dict[str, Any]:
    fingerprints = {each.name: each.fingerprint() for each in members}
    return {"origin": vars(origin), "reached": vars(reached), "fingerprints": fingerprints}


def _origin(saved: Mapping[str, Any]) -> Origin:
    origin = Origin(**saved)
    counts = [origin.epoch, origin.place, origin.samples, *origin.cursors.values()]
    if not all(type(count) is int and 0 <= count < 1 << 62 for count in counts):
        raise state.damaged()
    return origin


def _parse(saved: Saved) -> tuple[Origin, Origin, dict[str, Any]]:
    """The origin, what was reached, and the fingerprint of each dataset that the run has ever had."""
    try:
        own = saved.identity.own
        origin = _origin(own["origin"])
        known = {name: {**stream} for name, stream in {**origin.retired, **own["fingerprints"]}.items()}
        return origin, _origin(own["reached"]), known
    except (AttributeError, KeyError, TypeError):
        raise state.damaged() from None


def _as_in(each: Member, stream: Mapping[str, Any]) -> Member | None:
    """With the seed, the buckets and the values of the fingerprint `stream`, if that is its own."""
    if state.differences(stream, each.fingerprint()).keys() & {"recipe", "data", "contents"}:
        return None
    earlier = each.with_seed(stream.get("seed"))
    earlier = earlier.with_batches(earlier.batches.as_saved(stream))
    ignored = Options.names(Scope.CUTS) if earlier.batches.batch_size else ()
    return earlier if state.differences(stream, earlier.fingerprint()).keys() <= {*ignored} else None


def _earlier_names(members: Sequence[Member], known: Mapping[str, Any]) -> dict[str, str]:
    """The name that the state has for each dataset that it knows. One that was renamed is known by its fingerprint."""
    names = {each.name: each.name for each in members if each.name in known}
    for each in members:
        gone = () if each.name in known else known.keys() - names.values()
        if len(alike := sorted(name for name in gone if _as_in(each, known[name]))) > 1:
            raise LoaderError(
                f"The dataset {each.name!r} is new to the state, and has the data of each of {first_few(alike)}. "
                "Give it the name of the one that it is to go on from, or another seed= to begin anew."
            )
        if alike:
            names[each.name] = alike[0]
    return names


def as_saved(members: Sequence[Member], saved: Saved) -> list[Member]:
    """Those that took part in the saved run as they were there, and the others with seeds that it has not used."""
    stream = saved.identity.stream
    if stream.get("recipe") == "mixture":
        known = _parse(saved)[2]
        streams = {name: known[earlier] for name, earlier in _earlier_names(members, known).items()}
    else:
        known = streams = {each.name: stream for each in itertools.islice((m for m in members if _as_in(m, stream)), 1)}
    taken = [stream.get("seed") for stream in known.values()]
    new = iter(seeded_apart([each for each in members if each.name not in streams], taken))
    return [
        _as_in(each, streams[each.name]) or each.with_seed(streams[each.name].get("seed"))
        if each.name in streams
        else next(new)
        for each in members
    ]


def recall(members: Sequence[Member], saved: Saved) -> tuple[Origin, Origin]:
    """The saved mixture's origin, and what it had reached. A dataset that changed under its name is refused."""
    origin, reached, known = _parse(saved)
    names = _earlier_names(members, known)
    for each in (each for each in members if each.name in names):
        stream = known.pop(names[each.name])
        state.refuse_other_split(stream, each.fingerprint())
        if found := state.differences(stream, each.fingerprint()):
            raise LoaderError(
                f"The dataset {each.name!r} is not what the state has under that name: {'; '.join(found.values())}. "
                "Restore it, and add any new files as a dataset of their own, with strict=False."
            )
    renamed = {earlier: name for name, earlier in names.items()}
    cursors = {renamed.get(name, name): count for name, count in reached.cursors.items()}
    return origin, dataclasses.replace(reached, cursors=cursors, retired=known)


def after_one_loader(members: Sequence[Member], saved: Saved, strict: bool) -> Origin:
    """A run on one loader can go on as a mixture that has it."""
    for each in () if strict else members:
        if state.differences(saved.identity.stream, each.batches.identity.stream).keys() <= {"batch_size"}:
            position, size = each.batches.resume(saved, True)[1], each.batches.batch_size
            within = position.batches * (size or 1) + position.offset
            cursor, rows = position.epoch * each.draws_a_pass + within, 1 if size else each.mean_rows
            return Origin(position.epoch, round(within * rows), round(cursor * rows), {each.name: cursor})
    raise LoaderError(
        "The state is of one loader, not of a mixture. To go on from it, put that loader in the mixture unchanged, "
        "and pass strict=False."
    )
