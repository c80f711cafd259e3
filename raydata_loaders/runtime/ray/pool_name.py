"""The name by which the ranks of a job find the same pool of actors."""

from __future__ import annotations

import hashlib
import os
import socket
import sys
from typing import Any

import ray
from ray import cloudpickle

from raydata_loaders.digests import digest
from raydata_loaders.runtime.ray.shipment import pickling


class _Hash:
    def __init__(self) -> None:
        self.state = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.state.update(data.raw() if hasattr(data, "raw") else data)


class _Canonical(cloudpickle.CloudPickler):
    """Leaves out what differs between processes that made the same value. The result cannot be unpickled."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # Pickle tells equal strings apart unless they are one object.
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset) and all(type(item) is str for item in value):
            return type(value), sorted(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) in (torch.UntypedStorage, torch.TypedStorage):  # Their pickles have an address.
            storage = getattr(value, "_untyped_storage", value)  # The public method warns of deprecation.
            data = torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy()
            return tuple, ((getattr(value, "dtype", None), str(storage.device), data),)
        reduced = super().reducer_override(value)
        if not isinstance(value, type) or reduced is NotImplemented or len(reduced) < 3:
            return reduced
        # A class that goes by value has a random id, and notes its slots once an instance was pickled.
        members = [(name, member) for name, member in sorted(reduced[2][0].items()) if name != "__slotnames__"]
        choices = [(name, member.value) for name, member in getattr(value, "__members__", {}).items()]
        return tuple, ((type(value), value.__qualname__, value.__bases__),), (members, choices)


def content_hash(value: Any) -> str:
    """Values that differ in their pickled code or data never have the same."""
    file = _Hash()
    with pickling():
        _Canonical(file, protocol=5).dump(value)
    return file.state.hexdigest()


def _job() -> list[str]:
    """Under torchrun each rank is a Ray job of its own. There they know each other by where they meet."""
    context = ray.get_runtime_context()
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if context.worker.mode == ray.WORKER_MODE or not (host and port and os.environ.get("WORLD_SIZE", "1") != "1"):
        return [context.get_job_id()]
    host = socket.gethostname() if host in ("localhost", "127.0.0.1", "::1") else host
    return [host, port, os.environ.get("TORCHELASTIC_RUN_ID", "")]


def pool_name(model: Any) -> str:
    """Another job gets another pool, since a module or a file of the same name may hold something else for it."""
    return f"pool-{digest([*_job(), content_hash(model)])}"
