"""The keywords that decide what a row has of an utterance."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raydata_loaders.errors import LoaderError
from raydata_loaders.options import check_choice, check_int, strings
from raydata_loaders.transforms.normalize import Normalize
from raydata_loaders.transforms.spec_augment import SpecAugment

_SECONDS = ("min_seconds", "max_seconds")

Augment = Callable[[np.ndarray, np.random.Generator], Any]


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise LoaderError(f"{name}={value} must be a finite number, 0 or more.")
    return float(value)


def _several(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, Sequence | np.ndarray) else (value,)


@dataclass(frozen=True)
class RowOptions:
    len_crop: int | None = None
    max_frames: int | None = None
    normalize: Normalize = field(default_factory=Normalize)
    outputs: tuple[str, ...] = ("mel",)
    speed: tuple[float, ...] = ()
    augments: tuple[Augment, ...] = ()
    masks: tuple[SpecAugment, ...] = ()
    min_seconds: float | None = None
    max_seconds: float | None = None
    sync: int = 1

    @classmethod
    def checked(
        cls, len_crop: Any, max_frames: Any, normalize: Normalize, outputs: Any, given: Mapping[str, Any], sync: Any = 1
    ) -> RowOptions:
        """`given` has the keywords that the loader and the reader share."""
        speed, augment = given.get("speed"), given.get("augment")
        if len_crop is not None and max_frames is not None:
            raise LoaderError("max_frames is for whole clips. Pass len_crop=None with it, or drop it.")
        outputs = strings("outputs", outputs)
        for name in outputs or (None,):
            check_choice("outputs", name, ("mel", "audio"))
        speed = tuple(_positive("speed", factor) for factor in _several(speed))
        if not all(0.25 <= factor <= 4 for factor in speed):
            raise LoaderError(f"speed={speed} must have factors from 0.25 to 4, such as (0.9, 1.0, 1.1).")
        steps = _several(augment)
        if not all(callable(step) and not isinstance(step, type) for step in steps):
            raise TypeError(
                f"augment must be a function of (wave, generator), a SpecAugment or a list, not {augment!r}"
            )
        masks = tuple(step for step in steps if isinstance(step, SpecAugment))
        if masks and "mel" not in outputs:
            raise LoaderError('SpecAugment masks mels. Add "mel" to outputs=.')
        least, most = (_positive(name, given[name]) if given.get(name) is not None else None for name in _SECONDS)
        return cls(
            None if len_crop is None else check_int("len_crop", len_crop),
            None if max_frames is None else check_int("max_frames", max_frames),
            normalize,
            tuple(name for name in ("mel", "audio") if name in outputs),
            speed,
            tuple(step for step in steps if not isinstance(step, SpecAugment)),
            masks,
            least,
            most,
            check_int("sync_buckets", sync),
        )

    @property
    def needs_sound(self) -> bool:
        """Whether a mel that was made beforehand will not do."""
        return bool("audio" in self.outputs or self.speed or self.augments)

    def options(self) -> dict[str, Any]:
        """For the fingerprint, which has the later keywords only where they were given."""
        later = {
            "outputs": list(self.outputs) if self.outputs != ("mel",) else None,
            "speed": list(self.speed) or None,
            "min_seconds": self.min_seconds,
            "max_seconds": self.max_seconds,
            "sync_buckets": self.sync if self.sync > 1 and self.max_frames else None,
        }
        given = {name: value for name, value in later.items() if value is not None}
        return {"len_crop": self.len_crop, "max_frames": self.max_frames, **given}
