"""For `inspect`: a loader after the user's `--choose` and `--state`, and what the choice kept."""

from __future__ import annotations

import inspect
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc

from raydata_loaders.batches.by_class import ByClass
from raydata_loaders.choosing.choices import metadata_of
from raydata_loaders.choosing.metadata import Metadata, looked_up, plain
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.location import resolve
from raydata_loaders.kinds.kind import Kind
from raydata_loaders.kinds.registry import KINDS
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import Options
from raydata_loaders.plan import state as states

_IMPORTS = {"col": "from ray.data.expressions import col", "field": "from pyarrow.compute import field"}
_SHOWN_CLASSES = 40


def read_state(path: str) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """A state, and the fingerprint of its stream."""
    location = resolve(path)
    if location.stat() is None:
        raise LoaderError(f"{location}: there is no such file. Check --state.")
    try:
        state = json.loads(location.read())
        stream = states.parse(state).identity.stream
    except (ValueError, LoaderError):
        raise LoaderError(f"{location}: it is no state. Write one with json.dump(loader.state_dict(), file).") from None
    if not getattr(KINDS.get(str(stream.get("recipe"))), "loader", None):
        raise LoaderError(f"{location}: no one path has this state's data. In Python, load it, skip, and take a batch.")
    return state, stream


def keywords_in(stream: Mapping[str, Any], kind: Kind) -> dict[str, Any]:
    """The numbers and switches of the saved run that are keywords of its loader, unless they have their defaults."""
    parameters = inspect.signature(kind.loader).parameters if kind.loader else {}
    defaults = Options().fingerprint() | {name: each.default for name, each in parameters.items()}
    found = {name: stream[name] for name in defaults if isinstance(stream.get(name), int)}
    found |= {name: stream[name] for name in ("packing", "crop") if name in stream}
    found |= {name: None for name in kind.defaults if stream.get(name, 0) is None}
    return {name: value for name, value in found.items() if value != defaults.get(name) or name in kind.defaults}


def imports_of(code: str) -> list[str]:
    return [line for name, line in _IMPORTS.items() if f"{name}(" in code]


def _after_calls(loader: Loader, calls: str) -> Loader:
    """`calls` is Python that the user has typed on the command line."""
    names: dict[str, Any] = {"loader": loader}
    exec("\n".join(imports_of(calls)), names)
    try:
        found = eval(f"loader.{calls}", names)
    except (SyntaxError, NameError, AttributeError, IndexError, ValueError) as error:
        found = f"{type(error).__name__}: {error}"
    if not isinstance(found, Loader):
        raise LoaderError(
            f"--choose {calls!r} gives no loader ({found!s:.100}). Write calls of its members, as in "
            "--choose \"filter(col('length') < 50).resample('label')\"."
        )
    return found


def chosen(loader: Loader, typed: str | None, state: Mapping[str, Any] | None) -> tuple[Loader, list[str]]:
    """The loader at the state's position, and the calls that make it. A state brings its own splits."""
    calls, stream = [], states.parse(state).identity.stream if state else {}
    for note in () if "split(" in (typed or "") else stream.get("split") or ():
        sizes, part = note.get("sizes") or note.get("counts"), note.get("part")
        how = {"by": note.get("by"), "seed": note.get("seed"), "stable": bool(note.get("stable"))}
        parts = loader.split(sizes, **how)
        if part not in range(len(parts)):
            raise states.damaged()
        loader = parts[part]
        calls.append(f"split({sizes!r}, {', '.join(f'{name}={value!r}' for name, value in how.items())})[{part}]")
    if typed:
        calls.append(typed.strip().lstrip("."))
        loader = _after_calls(loader, calls[-1])
    if state:
        if not typed and stream.keys() & {"choice", "resample", "batch_by"}:
            raise LoaderError("The state is of a loader that chose its samples. Repeat those calls in --choose.")
        loader = loader.with_options()
        loader.load_state_dict(state)
    return loader, calls


def _counted(metadata: Metadata, name: str) -> Counter[str]:
    counts, column = Counter[str](), metadata.column(name)
    for ids in metadata.samples.chunks():
        for each in pc.value_counts(plain(looked_up(column, ids))).to_pylist():
            value = each["values"]
            counts[str(int(value) if isinstance(value, float) and value.is_integer() else value)] += each["counts"]
    return counts


def what_was_kept(whole: Loader, chosen: Loader) -> dict[str, Any]:
    """For tokens, the numbers that were kept are of documents."""
    batches, stats = maker_of(chosen).batches, chosen.stats()
    before, after = metadata_of(maker_of(whole).batches), metadata_of(batches)
    labels = batches.tables().get("labels", ())
    names = [name for name, column in before.declared.items() if name in labels or isinstance(column.key, list)]
    drawn = batches.classes.column if isinstance(batches, ByClass) else None
    classes: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys([drawn, *names] if drawn else names):
        kept = _counted(after, name)
        classes[name] = {value: {"kept": kept[value], "of": n} for value, n in _counted(before, name).most_common()}
    for value, each in stats.get("classes", {}).items():
        classes[drawn or ""][value]["share"] = each["share"]
    return {
        "kept": len(after.samples),
        "of": len(before.samples),
        "epoch_samples": chosen.num_samples,
        "choices": stats["choices"],
        "classes": classes,
    }


def render(found: Mapping[str, Any]) -> list[str]:
    lines = ["", f"Chosen: {found['kept']:,} of {found['of']:,}, for {found['epoch_samples']:,} samples an epoch"]
    lines += [f"  {each['how']} kept {each['kept']:,} of {each['of']:,}" for each in found["choices"]]
    for name, classes in found["classes"].items():
        lost = sum(not each["kept"] for each in classes.values())
        lines.append(f"  by {name}" + (f", with none left of {lost:,} classes:" if lost else ":"))
        for value, each in list(classes.items())[:_SHOWN_CLASSES]:
            share = f", {each['share']:.1%} of an epoch" if "share" in each else ""
            lines.append(f"    {value:<24} {each['kept']:>9,} of {each['of']:,}{share}")
        lines += [f"    and {len(classes) - _SHOWN_CLASSES:,} more; --json lists all"] * (len(classes) > _SHOWN_CLASSES)
    return lines
