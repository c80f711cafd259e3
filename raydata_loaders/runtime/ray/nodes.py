"""What the cluster's nodes offer, and why none of them can take a task."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ray

from raydata_loaders.runtime.ray import internals


class Shortage(NamedTuple):
    """No node is `offering` what a task asks for, or else reservations that do not end by themselves hold it."""

    offering: bool
    only_of_cpus: bool


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _bundles() -> Iterator[tuple[str, Mapping[str, float]]]:
    """The node and resources of each. Ray Train reserves those of its workers in a placement group."""
    for group in ray.util.placement_group_table().values():
        for bundle, node in group["bundles_to_node_id"].items() if group["state"] == "CREATED" else ():
            yield node, group["bundles"][bundle]


def _unreserved(nodes: list[dict[str, Any]], by_actors_too: bool) -> list[dict[str, float]]:
    free = {node["NodeID"]: collections.defaultdict(float, node["Resources"]) for node in nodes}
    for node, resources in [*_bundles(), *(internals.actors_outside_groups() if by_actors_too else ())]:
        for name, amount in resources.items() if node in free else ():
            free[node][name] -= amount
    return list(free.values())


def unreserved_cpus() -> list[float]:
    """For each node, those outside placement groups."""
    return [free.get("CPU", 0) for free in _unreserved(_alive(), by_actors_too=False)]


def demand(remote_args: Mapping[str, Any]) -> dict[str, float]:
    """The resources that Ray's options ask for, under the names that nodes list them by."""
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    asked = {name: remote_args.get(option) for name, option in named.items()} | dict(remote_args.get("resources") or {})
    return {name: amount for name, amount in asked.items() if amount}


def _lacking(asked: Mapping[str, float], resources: Mapping[str, float]) -> dict[str, float]:
    return {name: amount for name, amount in asked.items() if resources.get(name, 0) < amount - 1e-6}


def missing(asked: Mapping[str, float]) -> dict[str, float]:
    """What even the best node would lack if it were idle."""
    return min((_lacking(asked, node["Resources"]) for node in _alive()), key=len)


def held(asked: Mapping[str, float]) -> dict[str, float]:
    """What the cluster has too little of free just now."""
    return _lacking(asked, ray.available_resources())


def is_selected(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    """By Ray's `label_selector`, whose values are like `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    for key, term in selector.items():
        values = re.sub(r"^in\((.*)\)$", r"\1", term.removeprefix("!")).split(",")
        if (labels.get(key) in [value.strip() for value in values]) == term.startswith("!"):
            return False
    return True


def shortage(remote_args: Mapping[str, Any], by_actors_too: bool) -> Shortage | None:
    """None if a task with these options gets its turn once other tasks end."""
    asked = demand(remote_args)
    nodes = [node for node in _alive() if is_selected(node["Labels"], remote_args.get("label_selector") or {})]
    lacking = [_lacking(asked, free).keys() for free in _unreserved(nodes, by_actors_too)]
    if not all(lacking):
        return None
    offering = not all(_lacking(asked, node["Resources"]) for node in nodes)
    return Shortage(offering, only_of_cpus={"CPU"} in lacking)
