"""What a mixture's state remembers of each dataset, so that they can go on in another mixture."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from raydata_loaders.batches.members import Member
from raydata_loaders.errors import LoaderError
from raydata_loaders.plan import state
from raydata_loaders.plan.state import Saved
from raydata_loaders.plan.timeline import Origin


def record(members: Sequence[Member], origin: Origin, reached: Origin) -> dict[str, Any]:
    fingerprints = {each.name: each.fingerprint() for each in members}
    return {"origin": vars(origin), "reached": vars(reached), "fingerprints": fingerprints}


def _parse(saved: Saved) -> tuple[Origin, Origin, dict[str, Any]]:
    """The origin, what was reached, and the fingerprint of each dataset that the run has ever had."""
    try:
        own = saved.identity.own
        origin = Origin(**own["origin"])
        return origin, Origin(**own["reached"]), {**origin.retired, **own["fingerprints"]}
    except (KeyError, TypeError):
        raise state.damaged() from None


def as_saved(each: Member, saved: Saved) -> Member:
    """The dataset with the buckets and values that it had in the saved run, if it took part."""
    stream = saved.identity.stream
    if stream.get("recipe") == "mixture":
        stream = _parse(saved)[2].get(each.name, {})
    if not stream or (batches := each.batches.as_saved(stream)) is each.batches:
        return each
    earlier = each.with_batches(batches)
    return each if state.differences(stream, earlier.fingerprint()) else earlier


def recall(members: Sequence[Member], saved: Saved) -> tuple[Origin, Origin]:
    """The saved mixture's origin, and what it had reached. A dataset that changed under its name is refused."""
    origin, reached, known = _parse(saved)
    for each in members:
        state.refuse_other_split(known.get(each.name, {}), each.fingerprint())
        if each.name in known and (found := state.differences(known.pop(each.name), each.fingerprint())):
            raise LoaderError(
                f"The dataset {each.name!r} is not what the state has under that name: {'; '.join(found.values())}. "
                "Restore it, and add any new files as a dataset of their own, with strict=False."
            )
    return origin, dataclasses.replace(reached, retired=known)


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
