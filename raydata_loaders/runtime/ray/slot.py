"""One value that the processes of a cluster find by name. It costs a process, so few runs ever make one."""

from __future__ import annotations

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

NAMESPACE = "raydata_loaders"


class _Slot:
    def __init__(self) -> None:
        self._value: Any = None
        self._claimed = False

    def claim(self) -> bool:
        """True for the first caller only."""
        first, self._claimed = not self._claimed, True
        return first

    def set(self, value: Any) -> None:
        self._value = value

    def get(self) -> Any:
        return self._value


def on_this_node() -> NodeAffinitySchedulingStrategy:
    """For an actor that reserves nothing. Ray would put it on any node, which an autoscaler then cannot remove."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)


def open_slot(name: str) -> Any:
    """The actor of that name, made if need be. It ends when the process that made it drops this handle."""
    actor: Any = ray.remote(_Slot)
    return actor.options(
        name=name, namespace=NAMESPACE, get_if_exists=True, num_cpus=0, scheduling_strategy=on_this_node()
    ).remote()
