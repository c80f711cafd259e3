"""What the launcher says about this process: its rank, the world size and its device."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from raydata_loaders.errors import LoaderError
from raydata_loaders.groups import Group
from raydata_loaders.options import check_int
from raydata_loaders.runtime import accelerate, lightning


def _train_context() -> Any:
    """Ray Train's context, inside one of its workers."""
    if "ray.train" not in sys.modules:
        return None
    try:
        context = sys.modules["ray.train"].get_context()
        return context if context.get_world_size() is not None else None
    except (RuntimeError, DeprecationWarning):  # The second is what a Ray Tune trial raises.
        return None


def _from_library() -> tuple[int, int] | None:
    if place := lightning.data_parallel_rank() or accelerate.data_parallel_rank():
        return place
    if context := _train_context():
        return context.get_world_rank(), context.get_world_size()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment() -> tuple[int, int] | None:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    if size == "1" and rank in ("", "0"):
        return None
    if not (rank.isdigit() and size.isdigit()):
        raise LoaderError(f"RANK={rank!r} and WORLD_SIZE={size!r} must both be numbers. Or pass rank= and world_size=.")
    return int(rank), int(size)


def find_rank(rank: int | None, world_size: int | None, group: Group | None) -> tuple[int, int]:
    """The arguments, or else from the group, the running library, or RANK and WORLD_SIZE."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = group.rank_and_size() if group else _from_library() or _from_environment()
        if found is None and world_size is not None:
            raise LoaderError(f"world_size={world_size} needs a rank, and no launcher gives one. Pass rank= too.")
        found = found or (0, 1)
        rank, world_size = found[0] if rank is None else rank, found[1] if world_size is None else world_size
    rank, world_size = check_int("rank", rank, 0), check_int("world_size", world_size)
    if rank >= world_size:
        raise LoaderError(f"rank={rank} is not below world_size={world_size}. Pass both.")
    return rank, world_size


def find_world_size(group: Group | None) -> int:
    """As `find_rank`. Lightning and SLURM scripts set WORLD_SIZE before there is a rank."""
    size = os.environ.get("WORLD_SIZE", "")
    if not group and size.isdigit() and "RANK" not in os.environ and _from_library() is None:
        return check_int("WORLD_SIZE", int(size))
    return find_rank(None, None, group)[1]


def count_local_ranks() -> int:
    """Those on this machine. Lightning's launcher tells only the world size, so there the machine's GPUs bound it."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    size = os.environ.get("WORLD_SIZE", "")
    if "LOCAL_RANK" in os.environ and size.isdigit():
        cuda = sys.modules.get("torch.cuda")
        return max(1, min(int(size), (cuda and cuda.device_count()) or int(size)))
    on_first_node = re.match(r"\d+", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in "4(x2),3"
    return max(1, int(on_first_node[0])) if on_first_node else 1


def refuse_dataloader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info():
        raise LoaderError(
            "This loader is iterated in a DataLoader's worker. Each worker would give every sample, and the position "
            "would never move. Iterate the loader itself, which has its own workers, or pass num_workers=0."
        )


def under_ray_train() -> bool:
    return bool(_train_context())


def find_device(device: Any) -> Any:
    if device is None and _train_context():
        import ray.train.torch

        return ray.train.torch.get_device()
    return device
