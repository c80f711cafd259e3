"""Plain rows, loaders of several kinds over them, and checks of streams that go by class."""

import json
import random
from collections import Counter

import raydata_loaders as rl
from tests import inputs
from tests.streams import assert_stream, run_ranks


def plain_rows(count=48, seed=0):
    rng = random.Random(seed)
    return [
        {
            "text": " ".join(["w"] * rng.randint(1, 6)),
            "label": "abcd"[at % 4] if at < 16 else rng.choices("abcd", [9, 4, 1, 0])[0],
            "author": f"u{rng.randrange(12)}",
            "score": rng.choice([None, *range(9)]),
            "n": at,
        }
        for at in range(count)
    ]


def as_files(rows, folder):
    for number, start in enumerate(range(0, len(rows), 20)):
        inputs.write(folder / f"p{number}.jsonl", "".join(json.dumps(row) + "\n" for row in rows[start : start + 20]))
    return folder


def loader_over(kind, rows, folder, batch_size=4, **options):
    """Whatever the kind, a sample's id is its row's place."""
    options = {"engine": "inline", **options}
    if kind == "sentences":  # `author` and `score` are fetched from the files.
        return rl.sentence_loader(as_files(rows, folder), batch_size, columns=["label", "n"], **options)
    if kind == "dict":
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return rl.sentence_loader(columns, batch_size, columns="n", **options)
    if kind == "table":
        return rl.table_loader(as_files(rows, folder), batch_size, columns=["label", "n"], **options)
    return rl.dataset_loader([{**row, "text": [1]} for row in rows], batch_size, collate_fn=_numbers, **options)


def _numbers(items):
    return {"n": [item["n"] for item in items]}


def epoch(loader, number=0):
    return list(loader.with_options().iter_torch_batches(epoch=number))


def assert_passes(drawn, members):
    """No sample comes again before all `members` have come."""
    for start in range(0, len(drawn), len(members)):
        one_pass = drawn[start : start + len(members)]
        assert len(set(one_pass)) == len(one_pass) and set(one_pass) <= set(members)


def assert_shares(classes, weights):
    counts = Counter(classes)
    for name, weight in weights.items():
        assert abs(counts[name] - len(classes) * weight / sum(weights.values())) < 1, name


def assert_guarantees(loader, rng):
    """An exact length, equal steps, one order at any world size, and a resume from every step."""
    first, second = epoch(loader, 1), epoch(loader, 2)
    assert len(loader) == len(first) == len(second)
    for world_size in (1, rng.choice([2, 3, 5])):
        steps, states = run_ranks(loader, world_size, epoch=1)
        assert len(steps) == -(-len(first) // world_size)
        assert_stream(steps, first)
        for taken, state in enumerate(states, 1):
            rest = run_ranks(loader, rng.choice([1, 2]), json.loads(json.dumps(state)))[0]
            assert_stream(rest, first[taken * world_size :] or second)
