"""What a user's code depends on: their modules, and the functions and values that it names."""

from __future__ import annotations

import argparse
import contextlib
import dis
import functools
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.digests import digest

Names = tuple[str, ...]

_PLAIN = (str, bytes, bytearray, int, float, complex, range, slice, PurePath, np.generic, np.dtype)
_CONTAINERS = (set, frozenset, dict, list, tuple, deque, MappingProxyType, MappingView)
# Where decorators, methods, properties, partials and regular expressions keep what they were made of.
_WRAPPED = ("__wrapped__", "__func__", "fget", "func", "args", "keywords", "pattern")


def is_library(module: str) -> bool:
    """Whether it is installed, as opposed to being the user's own. This does not import it."""
    package = module.partition(".")[0]
    if package == "raydata_loaders" or package in sys.builtin_module_names:
        return True
    if package in sys.modules:
        loaded = sys.modules[package]
        origin = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", ())), "")
    elif spec := importlib.util.find_spec(package):
        origin = spec.origin or ""
    else:
        return False
    installed = not {"site-packages", "dist-packages"}.isdisjoint(origin.split(os.sep))
    return installed or origin.startswith(sysconfig.get_path("stdlib") + os.sep)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _with_nested(constant)


def _names(function: FunctionType) -> Names:
    """The globals and attributes that it mentions."""
    return tuple(sorted({name for code in _with_nested(function.__code__) for name in code.co_names}))


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def outer_values(function: FunctionType) -> list[Any]:
    """The globals that it names, its defaults and its closure."""
    values = [function.__globals__[name] for name in _names(function) if name in function.__globals__]
    return [*values, *_closure(function), function.__defaults__, function.__kwdefaults__]


def _imported_inside(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that its body imports."""
    for code in _with_nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and (level.argval or not is_library(step.argval)):
                with contextlib.suppress(ImportError):
                    yield __import__(step.argval, function.__globals__, None, members.argval, level.argval)


def _attributes(value: Any) -> dict[str, Any]:
    """Those in its dict and its slots, which can be had without running any of its code."""
    members = [each for base in type(value).__mro__ for each in vars(base).values()]
    slots = [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def _environment(function: FunctionType) -> list[str | None]:
    """The environment variables that it may look up."""
    if {"environ", "getenv"}.isdisjoint(_names(function)):
        return []
    constants = [each for code in _with_nested(function.__code__) for each in code.co_consts]
    return [os.environ.get(each) for each in [*constants, *outer_values(function)] if isinstance(each, str)]


def _pickled_state(value: Any) -> Any:
    """What a library's object holds, such as a DataFrame or a tokenizer, if its class says how to pickle it."""
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    if all(getattr(type(value), name, None) is getattr(object, name, None) for name in hooks):
        return None
    torch = sys.modules.get("torch")
    with contextlib.suppress(Exception):
        if torch and isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)  # Its pickle has an address in it.
            return str(value.dtype), tuple(value.shape), data.numpy()
        reduced = value.__reduce_ex__(4)
        return reduced if isinstance(reduced, str) else reduced[1:3]
    return None


def _file_checksum(module: str) -> str:
    try:
        return str(crc32(Path(sys.modules[module].__file__ or "").read_bytes()))
    except (OSError, AttributeError, KeyError):  # as in a notebook
        return ""


class _Walk:
    """Follows names from a class through the user's code. A library counts by its version."""

    def __init__(self, package: str = "") -> None:
        """That `package` is followed even if it is installed."""
        self._follows = functools.cache(lambda module: module.partition(".")[0] == package or not is_library(module))
        self._marks: dict[tuple[int, Names], str] = {}
        self._kept: list[Any] = []  # so that no id is used twice

    def mark(self, value: Any, names: Names = ()) -> str:
        """A digest. `names` are those in the function that uses `value`, and pick the attributes that count."""
        if value is None or isinstance(value, _PLAIN):
            return repr(value)
        key = id(value), () if isinstance(value, type | FunctionType) else names
        if key not in self._marks:
            self._marks[key] = ""  # which ends a cycle
            self._kept.append(value)
            with contextlib.suppress(RecursionError):
                self._marks[key] = digest([self.mark(part, names) for part in self._parts(value, names)])
        return self._marks[key]

    def _version(self, module: str) -> str:
        if not self._follows(module):
            return str(getattr(sys.modules.get(module.partition(".")[0]), "__version__", ""))
        return _file_checksum(module)

    def _parts(self, value: Any, names: Names) -> Iterable[Any]:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, value.dtype, crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        if isinstance(value, _CONTAINERS):
            is_more = isinstance(value, defaultdict) or self._follows(type(value).__module__)
            return *self._items(value, names), *((type(value), _attributes(value)) if is_more else ())
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, ModuleType | type | FunctionType):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or "builtins"
            inside = self._inside(value, names) if self._follows(module) else ()
            return value.__name__, self._version(module), *inside
        attributes = _attributes(value)
        if self._follows(type(value).__module__):
            return type(value), attributes
        return self._of_library(value, attributes, names)

    def _items(self, value: Any, names: Names) -> Iterable[Any]:
        if isinstance(value, set | frozenset):
            return sorted(self.mark(item, names) for item in value)
        return (*value, *value.values()) if isinstance(value, Mapping) else value

    def _of_library(self, value: Any, attributes: dict[str, Any], names: Names) -> Iterable[Any]:
        """Of the parsed flags, say, only those that are used."""
        used = {name: attributes[name] for name in (*names, *_WRAPPED) if name in attributes}
        return type(value), used, _pickled_state(value)

    def _inside(self, value: ModuleType | type | FunctionType, names: Names) -> Iterable[Any]:
        if isinstance(value, ModuleType):
            return [vars(value)[name] for name in names if name in vars(value)]
        if isinstance(value, type):
            members = vars(value).items()
            return value.__bases__, {name: each for name, each in members if callable(each) or name[:2] != "__"}
        reached = [*outer_values(value), *_imported_inside(value), *_environment(value)]
        return value.__code__, self.mark(reached, _names(value))


class _ValueWalk(_Walk):
    """For work that is too dear to redo after any edit of a script: only the code that it reaches counts.

    It is often handed a library's objects, such as a model or a tokenizer, so all that those hold counts.
    """

    def _version(self, module: str) -> str:
        """What is installed may be the user's own package, whose version does not change with each edit."""
        if self._follows(module):
            return ""
        return super()._version(module) + ("" if module.startswith("raydata_loaders.") else _file_checksum(module))

    def _parts(self, value: Any, names: Names) -> Iterable[Any]:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return value.shape, value.tolist()
        if isinstance(value, FunctionType) and not self._follows(value.__module__ or "builtins"):
            return *super()._parts(value, names), *_closure(value)  # It may wrap the user's function.
        return super()._parts(value, names)

    def _of_library(self, value: Any, attributes: dict[str, Any], names: Names) -> Iterable[Any]:
        if isinstance(value, argparse.Namespace) and names:
            return super()._of_library(value, attributes, names)
        state = _pickled_state(value)
        wrapped = [attributes.get(name) for name in _WRAPPED]
        return type(value), attributes if state is None else state, wrapped


def fingerprint_of(value: Any) -> str:
    """A digest of some functions, classes and their arguments, which is the same in another process."""
    return _ValueWalk().mark(value)


def fingerprint(kind: type, attributes: dict[str, Any]) -> str:
    """A digest that changes when the methods of a `kind` with those `attributes` may give other results."""
    methods = [each for base in kind.__mro__ for each in vars(base).values() if isinstance(each, FunctionType)]
    names = sorted({name for method in methods for name in _names(method)})
    return _Walk(kind.__module__.partition(".")[0]).mark([kind, attributes], tuple(names))


def uses_third_argument(method: Callable[..., Any]) -> bool:
    """False only if its code never mentions it."""
    code = getattr(method, "__code__", None)
    if code is None or code.co_argcount < 3 + inspect.ismethod(method):
        return True
    name = code.co_varnames[2 + inspect.ismethod(method)]
    # Some instructions name two variables.
    used = [step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code)]
    return any(name in each for each in used)
