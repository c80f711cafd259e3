"""`connect`: the Ray that a loader would use, for a program that needs it first."""

from __future__ import annotations

from raydata_loaders.runtime.ray import cluster


def connect() -> bool:
    """Join the Ray that a loader would use, or start the embedded one. Returns whether it is the embedded one.

    Loaders do this by themselves. Call it before other code that would start a Ray of its own, such as Ray Train.
    """
    cluster.connect()
    return cluster.embedded()
