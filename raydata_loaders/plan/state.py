"""The loader's state: a position, and a fingerprint of what it is a position in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raydata_loaders.errors import LoaderError
from raydata_loaders.plan.ranks import Position

VERSION = 1


def dump(position: Position, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, "epoch": position.epoch, "batches": position.batches, "fingerprint": dict(fingerprint)}


def load(state: Any, fingerprint: Mapping[str, Any], num_batches: int) -> Position:
    """The position in `state`, if it belongs to the stream that has this `fingerprint`."""
    foreign = LoaderError("This is not a loader's state, or it is damaged. Pass what state_dict() returned.")
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise foreign
    if state["version"] != VERSION:
        raise LoaderError(
            f"The state has version {state['version']}, and this release reads {VERSION}. Upgrade raydata-loaders."
        )
    epoch, batches, saved = state.get("epoch"), state.get("batches"), state.get("fingerprint")
    if type(epoch) is not int or type(batches) is not int or not isinstance(saved, Mapping):
        raise foreign
    differences = [
        "the files' names, sizes or sample counts differ"
        if name == "data"
        else f"{name} was {saved.get(name)!r} and is {fingerprint.get(name)!r}"
        for name in {**fingerprint, **saved}
        if saved.get(name) != fingerprint.get(name)
    ]
    if differences:
        raise LoaderError(
            f"The state is from another stream: {'; '.join(differences)}. Use the same data and options, "
            f"or call set_epoch({epoch}) to start that epoch afresh."
        )
    if not (0 <= epoch < 1 << 62 and 0 <= batches < num_batches):
        raise foreign
    return Position(epoch, batches)
