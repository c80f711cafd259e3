"""The `dataset_config` that gives each worker of Ray Train a shard with a loader's guarantees."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import ray.train
from typing_extensions import Unpack

from raydata_loaders.datasets.chain import maker_of_dataset
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.integrations.ray_train.shard import LoaderShard
from raydata_loaders.loader import Loader
from raydata_loaders.options import strings
from raydata_loaders.runtime.ray import internals


class RayKeywords(TypedDict, total=False):
    """Those of Ray's own `DataConfig`. The last needs a newer Ray than the oldest that we accept."""

    execution_options: Any
    enable_shard_locality: bool
    dataset_checkpoint_configs: Any


class DataConfig(ray.train.DataConfig):
    """Runs the Datasets and Loaders in a trainer's `datasets=` on the loader's runtime.

        TorchTrainer(loop, datasets={"train": rows}, dataset_config=DataConfig())

    Every worker gets all of a dataset that `datasets_to_split` leaves out. A Dataset with a step that a loader cannot
    take is an error, unless `on_ray_data` names it. Its shard is then Ray's own, which may drop or repeat rows, and
    any other keyword is for Ray's `DataConfig`, which makes that shard.
    """

    def __init__(
        self,
        datasets_to_split: Literal["all"] | list[str] = "all",
        on_ray_data: str | Sequence[str] = (),
        **kwargs: Unpack[RayKeywords],
    ) -> None:
        super().__init__(datasets_to_split, **kwargs)
        self._split = None if datasets_to_split == "all" else tuple(datasets_to_split)
        self._on_ray_data = strings("on_ray_data", on_ray_data)

    def _loader(self, name: str, dataset: Any) -> Loader:
        if isinstance(dataset, Loader):
            return dataset
        try:
            return Loader(maker_of_dataset(dataset))
        except LoaderError as error:
            raise LoaderError(
                f"datasets[{name!r}]: {error} Or pass on_ray_data=[{name!r}] to DataConfig, for a shard of Ray's own, "
                "which may drop or repeat rows and cannot resume."
            ) from error

    def _check(self, datasets: Mapping[str, Any]) -> None:
        for keyword, names in (("datasets_to_split", self._split or ()), ("on_ray_data", self._on_ray_data)):
            if unknown := [name for name in names if name not in datasets]:
                raise LoaderError(
                    f"{keyword} names {first_few(unknown)}, and datasets= has {first_few(list(datasets))}."
                )
        for name, dataset in datasets.items():
            if name not in self._on_ray_data and not callable(dataset):
                self._loader(name, dataset)

    def __deepcopy__(self, memo: dict[int, Any]) -> DataConfig:
        """`fit` copies its config first of all, which is the one chance to refuse a Dataset before workers start."""
        if datasets := internals.datasets_of_fit():
            self._check(datasets)
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def configure(
        self, datasets: Mapping[str, Any], world_size: int, worker_handles: Any, worker_node_ids: Any, **kwargs: Any
    ) -> list[dict[str, Any]]:
        """Each rank's shards by name. Ray Train calls this."""
        of_ray = {name: dataset for name, dataset in datasets.items() if name in self._on_ray_data}
        shards: list[dict[str, Any]] = super().configure(of_ray, world_size, worker_handles, worker_node_ids, **kwargs)
        for name in [name for name in datasets if name not in of_ray]:
            if internals.shard_has_state():
                raise LoaderError(
                    "Ray does not hand get_dataset_shard(state_dict=...) on to a DataConfig. Write "
                    f"shard = get_dataset_shard({name!r}) and then shard.load_state_dict(state)."
                )
            loader, split = self._loader(name, datasets[name]), self._split is None or name in self._split
            for rank, own in enumerate(shards):
                own[name] = LoaderShard(
                    loader, (rank, world_size) if split else (0, 1), isinstance(datasets[name], Loader)
                )
        return shards
