"""One value that the processes of a cluster find by name. It costs a process, so few runs ever make one."""

from __future__ import annotations

from typing import Any

import ray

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


def open_slot(name: str) -> Any:
    """The actor of that name, made if need be. It ends when the process that made it drops this handle."""
    actor: Any = ray.remote(_Slot)
    return actor.options(
        name=name, namespace=NAMESPACE, get_if_exists=True, num_cpus=0, scheduling_strategy="DEFAULT"
    ).remote()


def find_slot(name: str) -> Any | None:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None
