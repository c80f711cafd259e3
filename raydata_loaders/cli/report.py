"""What `inspect` finds, as JSON-able values and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.packed import Packed
from raydata_loaders.errors import some
from raydata_loaders.index.protocols import Describing, Previewing
from raydata_loaders.kinds.drawing import Batch
from raydata_loaders.kinds.kind import SAMPLED, Guess, Kind, histogram
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import whole
from raydata_loaders.plan.batches import Plan
from raydata_loaders.plan.buckets import Buckets, by_budget
from raydata_loaders.plan.ranks import count_steps
from raydata_loaders.transforms.padding import Rectangles

_PLACE = ("epoch", "rank", "file", "row", "line", "record")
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


def _step(loader: Loader, batches: Indexed | Packed, step: int, world_size: int, epoch: int) -> list[dict[str, Any]]:
    steps = count_steps(batches.num_batches, world_size, batches.options.drop_last)
    later, step = divmod(whole("--batch", step, 0), steps)
    epoch += later
    samples = []
    for k in range(step * world_size, min((step + 1) * world_size, batches.num_batches)):
        batch = loader.batch(k, epoch)
        for row, sample in enumerate(batch["id"].tolist()):
            by_row = {"valid": batch["valid"]} if isinstance(batches, Packed) else batch
            scalars = {name: values[row].tolist() for name, values in by_row.items() if values[row].numel() == 1}
            shown = {name: value for name, value in scalars.items() if not isinstance(value, complex)}
            place = {"epoch": epoch, "rank": k % world_size}
            place |= {"id": sample, **_beside(place, loader.locate(sample, epoch=epoch))}
            samples.append(place | _beside([name for name in _PLACE if name in place], shown))
            if isinstance(batches.reader, Previewing):
                samples[-1]["preview"] = batches.reader.preview(batch, row)
    return samples


def _form(value: Any) -> dict[str, Any]:
    """Of a tensor, or of a Python number."""
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    return {"shape": list(getattr(value, "shape", ())), "dtype": dtype}


def shown_batch(loader: Loader, world_size: int, step: int | None, epoch: int) -> tuple[Batch, int]:
    """Rank 0's batch at a step that counts on through the epochs, and the epoch that it lies in."""
    batches = maker_of(loader).batches
    steps = count_steps(batches.num_batches, world_size, batches.options.drop_last)
    later, step = divmod(whole("--batch", step or 0, 0), steps)
    tensors = {name: t for name, t in loader.batch(step * world_size, epoch + later).items() if hasattr(t, "numpy")}
    return {name: (t.float() if t.is_floating_point() else t).numpy() for name, t in tensors.items()}, epoch + later


def of_loader(guess: Guess, loader: Loader, world_size: int, step: int | None, epoch: int) -> dict[str, Any]:
    batches = maker_of(loader).batches
    assert isinstance(batches, Indexed | Packed)
    reader, stats = batches.reader, loader.stats()
    index = reader.catalog.index
    ids = np.arange(0, loader.num_samples, -(-loader.num_samples // SAMPLED))
    batch = loader.batch(0, epoch)
    batch_size = batches.options.batch_size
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
        "steps": count_steps(batches.num_batches, world_size, batches.options.drop_last),
        "counts": stats["counts"],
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
    guess.kind.add_facts(found, guess, loader, *shown_batch(loader, world_size, step, epoch))
    if step is not None:
        found["batch"] = _step(loader, batches, step, world_size, epoch)
    return found


def render(kind: Kind, found: dict[str, Any]) -> list[str]:
    store = ", a prepared store" if found.get("prepared") else ""
    lines = [f"{found['path']}: {found['recipe']}{store}", f"  files      {found['files']:,} ({size(found['bytes'])})"]
    lines += kind.summary_lines(found) if "convert" in found else _contents(kind, found)
    if found["notes"]:
        lines += ["", "Notes:", *(f"  {note}" for note in found["notes"])]
    lines += ["", "Load it with:", "  import raydata_loaders as rl"]
    lines += ["  import transformers"] * ("=transformers." in found["python"])
    return [*lines, f"  loader = {found['python']}"]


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
        lines += ["", f"{name} ({len(table):,}):", "  " + some([f"{k} ({n:,})" for k, n in table.items()], 12)]
    lines += kind.detail_lines(found)
    if found["notices"]:
        lines += ["", "Notices:", *(f"  {notice}" for notice in found["notices"])]
    if found["bad"]:
        lines += ["", f"Bad ({len(found['bad']):,}; --json lists all):"]
        lines += [
            f"  {', '.join(filter(None, (b['file'], b['place'])))}: {b['reason']}. {b['fix']}."
            for b in found["bad"][:20]
        ]
    if "batch" in found:
        lines += ["", "Samples of the step:"]
        lines += ["  " + "  ".join(f"{name}={value!r}" for name, value in sample.items()) for sample in found["batch"]]
    return lines
