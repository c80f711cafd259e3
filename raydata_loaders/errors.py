"""The errors that the package raises on purpose."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple


class LoaderError(Exception):
    """Base of every error that the package raises on purpose. Each argument is one line of its message."""

    def lines(self) -> list[str]:
        """A line break inside one of them comes from the data, so the command line prints it as an escape."""
        return list(map(str, self.args))

    def __str__(self) -> str:
        return "\n".join(self.lines())


class StorageError(LoaderError):
    """Reading or writing failed. The data may be fine, so this is never skipped."""


class Outage(StorageError):
    """A server is away. Whoever catches this may try again, for `patience` seconds in all."""

    def __init__(self, message: str, patience: float) -> None:
        super().__init__(message, patience)
        self.patience = patience

    def lines(self) -> list[str]:
        return [self.args[0]]


class BadData(LoaderError):
    """The contents of a file are wrong. Whoever catches this knows which file, and adds its name."""

    def __init__(self, problem: str, fix: str = "Replace the file") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def lines(self) -> list[str]:
        return [f"{self.problem}. {self.fix}."]

    def at(self, file: str, place: str = "") -> Skipped:
        return Skipped(file, place, self.problem, self.fix)


class Skipped(NamedTuple):
    """Bad data that `on_error="skip"` may pass over."""

    file: str
    place: str
    reason: str
    fix: str

    def __str__(self) -> str:
        return f"{self.file}{', ' if self.place else ''}{self.place}: {self.reason}"

    def reported(self) -> dict[str, str]:
        """As `stats()` and `prepare` list it."""
        return {"file": self.file, "place": self.place, "reason": self.reason}


def enforce_budget(skipped: Sequence[Skipped], on_error: str, max_errors: int | None) -> None:
    """Raise unless the options allow training without all of `skipped`."""
    if skipped and on_error == "raise":
        raise LoaderError(f'{skipped[0]}. {skipped[0].fix}, or pass on_error="skip" to train without it.')
    if max_errors is not None and len(skipped) > max_errors:
        raise LoaderError(
            f"More data is bad than max_errors={max_errors} allows. Mend it, or raise max_errors:",
            *(f"  {item}" for item in skipped[:10]),
        )


def first_few(names: Sequence[object], most: int = 10) -> str:
    """The first few of `names`, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def need(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LoaderError(
            f"This needs {module}, which cannot be imported ({error}). On every node, run "
            f'`pip install ".[{extra}]"` in a checkout of raydata-loaders.'
        ) from error
