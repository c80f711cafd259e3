"""What `inspect` finds, as JSON-able values and as text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.batches.by_class import ByClass
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.packed import Packed
from raydata_loaders.cli import choice
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.index.protocols import Describing, Previewing
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import SAMPLED, Guess, Kind, histogram
from raydata_loaders.loader import Loader, bookmark_of, maker_of
from raydata_loaders.options import check_int
from raydata_loaders.plan.batches import Plan
from raydata_loaders.plan.buckets import Buckets, by_budget
from raydata_loaders.plan.ranks import Position, Steps, count_steps
from raydata_loaders.transforms.padding import Rectangles

_PLACE = ("epoch", "rank", "file", "row", "line", "record")
_SHOWN_ERRORS = 20
_PARTICULARS = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|[^\s,:]*[\d/][^\s:]*"""
)  # quotes, and words with a digit or a slash
_ACCESS = {
    "local": "in place, from the local file system",
    "staged": "by ranged requests at first, while a copy is staged on each node",
    "ranged": "by ranged requests, as it is larger than staged_bytes",
}


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:,.{int(unit != 'B')}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def _padding(lengths: np.ndarray, buckets: Buckets) -> float:
    assert buckets.rows is not None
    plan = Plan(buckets.sizes, buckets.rows, seed=0, shuffle=True)
    places, sizes = plan.batches(0, np.arange(plan.num_batches))
    padded = Rectangles.around(lengths[places if buckets.order is None else buckets.order[places]], sizes).starts[-1]
    return round(1 - float(lengths.sum()) / padded, 4) if padded else 0.0


def _beside(taken: Collection[str], columns: Mapping[str, Any]) -> dict[str, Any]:
    """As in `locate`, a column whose name is taken gets an underscore."""
    return {f"{name}_" if name in taken else name: value for name, value in columns.items()}


@dataclass(frozen=True)
class Step:
    """The step that begins at `start`. With `repeat`, its later ranks may be in the next epoch."""

    loader: Loader
    world_size: int
    start: Position
    repeat: bool

    @classmethod
    def find(cls, loader: Loader, world_size: int, step: int, epoch: int, loop: str | None) -> Step:
        """So many steps after the loader's position, or after the top of `epoch` if it has not moved."""
        batches, step = maker_of(loader).batches, check_int("--batch", step, 0)
        start = max(bookmark_of(loader).start, Position(check_int("--epoch", epoch, 0), 0))
        if not count_steps(batches.num_batches, world_size, batches.options.drop_last and loop != "repeat"):
            raise LoaderError(f"With drop_last=True, the batches make no step for --world-size {world_size}.")
        by_epochs, repeated = (batches.schedule(start, each, 0, world_size).position(step) for each in (False, True))
        if loop is None and by_epochs != repeated:
            raise LoaderError(
                f"Step {step:,} lies past the end of an epoch. It begins at batch {by_epochs.batches:,} of epoch "
                f"{by_epochs.epoch} in a loop over epochs, and at batch {repeated.batches:,} of epoch {repeated.epoch} "
                "in an endless one (repeat=True). Pass --loop epochs or --loop repeat."
            )
        return cls(loader, world_size, repeated if loop == "repeat" else by_epochs, loop == "repeat")

    def _batch(self, rank: int) -> tuple[dict[str, Any], Steps]:
        from raydata_loaders.runtime.tensors import Delivery

        maker = maker_of(self.loader)
        schedule = maker.batches.schedule(self.start, self.repeat, rank, self.world_size)
        bookmark_of(self.loader).looked_at(schedule)
        steps = schedule.steps(0, 1, maker.batches.count_rows)
        return next(Delivery(None, False).batches(maker.make(steps))), steps

    def shown_batch(self) -> Batch:
        """Rank 0's. `locate` then knows its rows."""
        tensors = {name: t for name, t in self._batch(0)[0].items() if hasattr(t, "numpy")}
        return {name: (t.float() if t.is_floating_point() else t).numpy() for name, t in tensors.items()}

    def samples(self) -> list[dict[str, Any]]:
        batches = maker_of(self.loader).batches
        source = batches.source if isinstance(batches, ByClass) else batches
        assert isinstance(source, Indexed | Packed)
        samples = []
        for rank in range(self.world_size):
            batch, steps = self._batch(rank)
            _, ids, passes = batches.rows_of(steps)
            for row, sample in enumerate([] if steps.filler[0] else ids.tolist()):
                by_row = {"valid": batch["valid"]} if isinstance(source, Packed) else batch
                scalars = {name: values[row].tolist() for name, values in by_row.items() if values[row].numel() == 1}
                shown = {name: value for name, value in scalars.items() if not isinstance(value, complex)}
                place = {"epoch": int(steps.epochs[0]), "rank": rank}
                place |= {"id": sample, **_beside(place, batches.locate(sample, int(passes[row])))}
                samples.append(place | _beside([name for name in _PLACE if name in place], shown))
                if isinstance(source.reader, Previewing):
                    samples[-1]["preview"] = source.reader.preview(batch, row)
        return samples


def _form(value: Any) -> dict[str, Any]:
    """Of a tensor, or of a Python number."""
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    return {"shape": list(getattr(value, "shape", ())), "dtype": dtype}


def of_loader(guess: Guess, loader: Loader, step: Step) -> dict[str, Any]:
    """The data is that of `loader`, and the batches are those of the step's, which may have chosen among it."""
    batches, chosen, world_size = maker_of(loader).batches, maker_of(step.loader).batches, step.world_size
    assert isinstance(batches, Indexed | Packed)
    reader, stats = batches.reader, loader.stats()
    index = reader.catalog.index
    ids = np.arange(0, loader.num_samples, -(-loader.num_samples // SAMPLED))
    batch = step.loader.batch(0, step.start.epoch)
    batch_size = chosen.options.batch_size
    described = reader.describe(ids) if isinstance(reader, Describing) else None
    classes = described.classes if described else {}
    found = {
        "path": guess.shown(),
        "recipe": guess.kind.name,
        "prepared": reader.catalog.about.prepared,
        "files": int(np.count_nonzero(np.diff(index.starts))),
        "bytes": int(index.arrays["sizes"][np.diff(index.starts) > 0].sum()),
        "access": stats["access"],
        "helpful_run": batches.helpful_run() if stats["access"] == "ranged" else None,
        "samples": loader.num_samples,
        "keys": {name: _form(value) for name, value in batch.items()},
        "batch_size": batch_size,
        "world_size": world_size,
        "steps": count_steps(chosen.num_batches, world_size, chosen.options.drop_last),
        "counts": step.loader.stats()["counts"],
        "notices": stats["notices"],
        "notes": list(guess.notes),
        "bad": [item._asdict() for item in batches.skipped()],
        "tables": {name: dict(Counter(values).most_common()) for name, values in classes.items()},
        "python": guess.line(**({"on_error": "skip"} if stats["skipped"] else {})),
    }
    if len(stats["skipped"]) > 100:
        found["python"] = guess.line(on_error="skip", max_errors=len(stats["skipped"]))
    if described:
        unit, lengths = described.unit, described.lengths
        found["lengths"] = histogram(lengths, unit)
        if guess.kind.bucket_keywords and batch_size:
            budget = max(int(lengths.max()), round(batch_size * float(lengths.mean())), 1)
            found["padding"] = {
                "without_buckets": _padding(lengths, Buckets(None, np.array([len(lengths)]), np.array([batch_size]))),
                "with_buckets": _padding(lengths, by_budget(lengths, budget)),
                "using": guess.kind.bucket_keywords.format(budget),
            }
    own = step if step.loader is loader else Step(loader, 1, Position(step.start.epoch, 0), False)
    guess.kind.add_facts(found, guess, loader, own.shown_batch(), own.start.epoch)
    return found


def render(kind: Kind, found: dict[str, Any]) -> list[str]:
    store = ", a prepared store" if found.get("prepared") else ""
    lines = [f"{found['path']}: {found['recipe']}{store}", f"  files      {found['files']:,} ({size(found['bytes'])})"]
    lines += kind.summary_lines(found) if "convert" in found else _contents(kind, found)
    if found["notes"]:
        lines += ["", "Notes:", *(f"  {note}" for note in found["notes"])]
    lines += ["", "Load it with:", "  import raydata_loaders as rl"]
    lines += [f"  {line}" for line in choice.imports_of(found["python"]) if "chosen" in found]
    lines += ["  import transformers"] * ("=transformers." in found["python"])
    return [*lines, f"  loader = {found['python']}"]


def _bad_lines(bad: Sequence[Mapping[str, str]]) -> list[str]:
    """An error that comes again, with other numbers or quoted values at most, is shown once with its count."""
    alike: dict[str, list[Mapping[str, str]]] = {}
    for item in bad:
        alike.setdefault(_PARTICULARS.sub("", f"{item['reason']} {item['fix']}"), []).append(item)
    lines = []
    for first, *others in list(alike.values())[:_SHOWN_ERRORS]:
        again = f" ({len(others) + 1:,} times, last at {_where(others[-1])})" if others else ""
        lines.append(f"  {_where(first)}: {first['reason']}{again}. {first['fix']}.")
    return lines + [f"  and {len(alike) - _SHOWN_ERRORS:,} other errors"] * (len(alike) > _SHOWN_ERRORS)


def _where(item: Mapping[str, str]) -> str:
    return ", ".join(filter(None, (item["file"], item["place"])))


def _contents(kind: Kind, found: dict[str, Any]) -> list[str]:
    lines = [
        f"  samples    {found['samples']:,}",
        f"  steps      {found['steps']:,} an epoch, at batch size {found['batch_size']} "
        f"and world size {found['world_size']}",
    ]
    advice = "; a store from prepare --shuffle would take fewer" if found["helpful_run"] else ""
    lines.append(f"  read       {found['access']}: {_ACCESS[found['access']]}{advice}")
    lines += kind.summary_lines(found)
    if padding := found.get("padding"):
        lines.append(
            f"  padding    {padding['without_buckets']:.1%} of whole samples without buckets, "
            f"{padding['with_buckets']:.1%} with {padding['using']}"
        )
    lines += [f"  counted    {count:,} {name.replace('_', ' ')}" for name, count in found["counts"].items()]
    lines += ["", "First batch:"]
    lines += [f"  {name:<20} {key['dtype']:<8} {key['shape']}" for name, key in found["keys"].items()]
    if lengths := found.get("lengths"):
        of_what = " of documents" * ("packed" in found)
        lines += ["", f"Length{of_what} in {lengths['unit']}, median {lengths['median']:g}:"]
        most = max(item["samples"] for item in lengths["histogram"])
        for item in lengths["histogram"]:
            bar = "#" * -(-30 * item["samples"] // most)
            lines.append(f"  {item['from']:>7,} - {item['to']:<7,} {item['samples']:>9,} {bar}")
    for name, table in found["tables"].items():
        lines += ["", f"{name} ({len(table):,}):", "  " + first_few([f"{k} ({n:,})" for k, n in table.items()], 12)]
    lines += kind.detail_lines(found)
    lines += choice.render(found["chosen"]) if "chosen" in found else []
    if found["notices"]:
        lines += ["", "Notices:", *(f"  {notice}" for notice in found["notices"])]
    if found["bad"]:
        lines += ["", f"Bad ({len(found['bad']):,}; --json lists all):"]
        lines += _bad_lines(found["bad"])
    if "batch" in found:
        lines += ["", "Samples of the step:"]
        lines += ["  " + "  ".join(f"{name}={value!r}" for name, value in sample.items()) for sample in found["batch"]]
    return lines
