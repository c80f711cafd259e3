"""The numeric arrays in .npy, .npz, .pt, HDF5 and MATLAB files, by name, and read by slices."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import computable
from raydata_loaders.errors import BadData, need
from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.stage import local_copy
from raydata_loaders.formats.numpy_files import NumpyArray, open_numpy
from raydata_loaders.formats.torch_files import TorchFile, as_column
from raydata_loaders.kinds.sessions import hdf5_storage, nwb
from raydata_loaders.options import Limits

EXTENSIONS = (".npy", ".npz", ".pt", ".pth", ".h5", ".hdf5", ".hdf", ".mat", ".nwb")
NEVER_LINKING = (".npy", ".npz", ".pt", ".pth", ".mat")

Slices = tuple[slice, ...]

TRIAL_MARK = "#trial#"  # In the .npz that a session in memory becomes, it stands between a key and a trial's number.


class Array(NamedTuple):
    """`offset` is where its values lie in the file, if they do so plainly and in C order.

    A list of arrays that differ in shape has them as `items`, and the `shape` that it would have if all were as the
    first. A `refusal` says why the values cannot be read. An NWB array with a conversion has it in `scaled`.
    MATLAB may have dropped axes of size 1: the last of any array `of_matlab`, and the first of one `in_lone_struct`.
    """

    shape: tuple[int, ...]
    read: Callable[[Slices], np.ndarray]
    offset: int | None = None
    items: Sequence[Array] | None = None
    refusal: BadData | None = None
    scaled: Array | None = None
    of_matlab: bool = False
    in_lone_struct: bool = False


def _held(values: np.ndarray, offset: int | None = None) -> Array:
    return Array(values.shape, values.__getitem__, offset)


def _numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf"


def _pickled() -> Array:
    problem = "it holds a pickled array of objects, and loading that could run code"
    fix = (
        'Save its trials with np.savez(path, *trials) and pass key="arr_*", or load it yourself and pass {name: trials}'
    )
    return _held(np.zeros(()))._replace(refusal=BadData(problem, fix))


def stacked(items: Sequence[Array]) -> Array:
    """The elements of a struct array, a cell array or a list, along a new first axis."""
    first = items[0].shape
    odd = next((number for number, item in enumerate(items) if item.shape != first), None)

    def read(at: Slices) -> np.ndarray:
        if odd is not None:
            raise BadData(
                f"its element {odd + 1} has shape {list(items[odd].shape)}, but the first has {list(first)}",
                "Only the trials of a session may differ, and in length only. Crop or pad the elements to one size",
            )
        return np.stack([item.read(at[1:]) for item in items[at[0]]])

    if len(items) == 1 and len(first) > 2:  # A lone struct is a container, not a list of one trial.
        return items[0]
    refusal = next((item.refusal for item in items if item.refusal), None)
    scaled = stacked([item.scaled or item for item in items]) if any(item.scaled for item in items) else None
    return Array((len(items), *first), read, None, None if odd is None else items, refusal, scaled)


def _gathered(name: str, elements: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """For each array that most `elements` have, the stack of them. If one lacks it, reading the stack is refused."""

    def item(key: str, number: int) -> Array:
        if key in elements[number]:
            return elements[number][key]
        lacks = BadData(f"its element {number + 1} lacks the numbers that the others have", "Put an empty array there")
        return _held(np.zeros((0, 0)))._replace(refusal=lacks)

    counts = collections.Counter(key for element in elements for key in element)
    common = [key for key, count in counts.items() if 2 * count > len(elements)]
    return {name + key: stacked([item(key, number) for number in range(len(elements))]) for key in common}


def _marked(arrays: Mapping[str, Array], **marks: Any) -> dict[str, Array]:
    return {name: array._replace(**marks) for name, array in arrays.items()}


def _numpy(members: Mapping[str, NumpyArray]) -> dict[str, Array]:
    arrays = {}
    trials = collections.defaultdict(list)
    for member, stored in members.items():
        name, marked, _ = member.partition(TRIAL_MARK)
        array = Array(stored.header.shape, stored.read, stored.offset)
        if stored.header.dtype == np.dtype(object):
            arrays[name] = _pickled()
        elif marked:
            trials[name].append(array)
        elif _numeric(stored.header.dtype):
            arrays[name] = array
    return arrays | {name: stacked(items) for name, items in trials.items()}


def _pt(file: TorchFile, value: Any, name: str = "") -> dict[str, Array]:
    if isinstance(value, Mapping):
        inner = (_pt(file, item, f"{name}.{key}" if name else str(key)) for key, item in value.items())
        return {key: array for arrays in inner for key, array in arrays.items()}
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        return _gathered(name, [_pt(file, item) for item in value])
    with contextlib.suppress(BadData):
        column = as_column(value, name)
        values = computable(column.values, column.coding.dtype)
        if _numeric(values.dtype):
            return {name: _held(values, file.offset_of(values))}
    return {}


def _mat5(value: Any) -> dict[str, Array]:
    """The arrays in a variable, by the field names that lead to them."""
    if hasattr(value, "toarray"):
        value = value.toarray()
    if not isinstance(value, np.ndarray):
        return {}
    elements = value.ravel(order="F") if value.dtype.names or value.dtype == object else ()
    if value.dtype.names:
        fields = [{f".{f}{k}": a for f in value.dtype.names for k, a in _mat5(e[f]).items()} for e in elements]
        return _marked(fields[0], in_lone_struct=True) if len(fields) == 1 else _gathered("", fields)
    if value.dtype == object:
        return _gathered("", [_mat5(element) for element in elements])
    return {"": _held(value)} if _numeric(value.dtype) else {}


def _mat73(node: Any, depth: int = 0) -> dict[str, Array]:
    """As `_mat5`. MATLAB writes its column-major arrays to HDF5 with their axes reversed."""
    holds = node.attrs.get("MATLAB_class")
    if depth > 20 or holds == b"char" or "MATLAB_object_decode" in node.attrs:  # An object's numbers only point at it.
        return {}
    if node.attrs.get("MATLAB_empty"):
        return {} if holds in (b"cell", b"struct") else {"": _held(np.zeros((0, 0)))}
    if "MATLAB_sparse" in node.attrs:
        shape = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
        parts: Any = tuple(node[part][:] if part in node else [] for part in ("data", "ir", "jc"))
        return {"": _held(need("scipy.sparse", "sessions").csc_array(parts, shape).toarray())}
    if hasattr(node, "keys"):
        fields = [field for field in node if not field.startswith("#")]
        arrays = {f".{field}{key}": array for field in fields for key, array in _mat73(node[field], depth + 1).items()}
        return _marked(arrays, in_lone_struct=True) if depth else arrays
    if node.dtype == object:
        return _gathered("", [_mat73(node.file[reference], depth + 1) for reference in node[()].ravel()])
    return {"": Array(node.shape[::-1], lambda at: node[at[::-1]].T)} if _numeric(node.dtype) else {}


def _dataset(node: Any, file: Any) -> Array | None:
    if not (isinstance(node, need("h5py", "sessions").Dataset) and node.shape and _numeric(node.dtype)):
        return None
    check = functools.cache(lambda: hdf5_storage.check_sources(node))

    def read(at: Slices) -> np.ndarray:
        check()
        return node[at]

    return Array(node.shape, read, hdf5_storage.offset_of(node, file))


class Hdf5Arrays(dict[str, Array]):
    """It lists a file's own arrays. One behind a link to another file is found only when it is asked for by name."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.is_nwb = nwb.is_nwb(file)
        file.visititems_links(self._add)

    def _add(self, name: str, link: Any) -> None:
        if not isinstance(link, need("h5py", "sessions").ExternalLink) and (array := self._array(name)):
            self[name] = array

    def __contains__(self, name: object) -> bool:
        node = self._file.get(name) if name else self._file
        return name in self._file if node is None else _dataset(node, self._file) is not None

    def __missing__(self, name: str) -> Array:
        if (array := self._array(name)) is None:
            raise BadData(f"{name} is a link to something that is not there", hdf5_storage.KEEP_TOGETHER)
        return array

    def matching(self, patterns: Sequence[re.Pattern[str]]) -> list[str]:
        """The arrays whose names fit `patterns`, one for each level, also behind links. A broken link is among them."""
        names = [""]
        for pattern in patterns:
            found = []
            for name in names:
                if (node := self._file.get(name or "/")) is None:
                    found.append(name)
                elif hasattr(node, "keys"):
                    found += [posixpath.join(name, member) for member in filter(pattern.fullmatch, node)]
            names = found
        return [name for name in names if name in self]

    def _array(self, name: str) -> Array | None:
        array = _dataset(self._file.get(name), self._file)
        if array is None or not self.is_nwb:
            return array
        stored = self._by_rows(name, array)
        if (convert := nwb.conversion_of(self._file, name)) is None:
            return stored
        scaled = Array(array.shape, lambda at: convert(array.read(at), at))
        return stored._replace(scaled=self._by_rows(name, scaled))

    def _by_rows(self, name: str, array: Array) -> Array:
        """A table's column with a list in each row, as a stack of those."""
        if f"{name}_index" not in self._file:
            return array
        edges = nwb.row_edges(self._file[name].parent, name.rpartition("/")[2]).tolist()
        return stacked([_rows(array, *span) for span in itertools.pairwise(edges)]) if len(edges) > 1 else array


def _rows(array: Array, start: int, stop: int) -> Array:
    return Array((stop - start, *array.shape[1:]), lambda at: array.read((slice(start, stop),))[at])


@contextlib.contextmanager
def open_arrays(file: File, limits: Limits) -> Iterator[dict[str, Array]]:
    """The file's arrays. One that has no name is called "". Faults in reading them become `BadData`."""
    with local_copy(file) as path, parsing(f"a readable {file.suffix} file", file=file):
        head = file.location.read(0, 16)
        if file.suffix in (".npy", ".npz"):
            with open_numpy(path, file.suffix, limits) as members:
                yield _numpy(members)
        elif file.suffix in (".pt", ".pth"):
            loaded = TorchFile(path, limits, file)
            yield _pt(loaded, loaded.value)
        elif file.suffix == ".mat" and not head.startswith((b"MATLAB 7.3", b"\x89HDF")):
            variables = need("scipy.io", "sessions").loadmat(path, appendmat=False)
            arrays = {name + key: array for name, value in variables.items() for key, array in _mat5(value).items()}
            yield _marked(arrays, of_matlab=True)
        elif head.startswith(b"MATLAB"):
            with hdf5_storage.open_file(path) as opened:
                yield _marked({key[1:]: array for key, array in _mat73(opened).items()}, of_matlab=True)
        else:
            with hdf5_storage.open_file(path) as opened:
                yield Hdf5Arrays(opened)
