"""Stores that `prepare(shuffle=True)` lays out for a loader."""

import errno
import functools
import io
import itertools
import json
import shutil
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.batches import arrangement
from raydata_loaders.datasets import loader_store
from raydata_loaders.index.store import scatter
from raydata_loaders.plan import external_sort
from tests import documents as docs
from tests import inputs
from tests.conftest import ROOT
from tests.streams import assert_same, assert_stream, by_id, ids, run_ranks

UNSTAGED = {"staged_bytes": 1}


def dense(folder):
    folder.mkdir()
    torch.save({"x": torch.randn(1000, 512, generator=torch.Generator().manual_seed(0))}, folder / "data_1.pt")
    return folder


def words(folder):
    lengths = np.random.default_rng(0).integers(100, 300, 1500).tolist()
    return inputs.write(folder / "a.txt", "".join(f"w{at % 50} " * n + "\n" for at, n in enumerate(lengths))).parent


def web(folder, count=1500):
    """A third of the tokens are in documents that are longer than a row, and some of those fill their rows exactly."""
    lengths = np.random.default_rng(0).lognormal(4.6, 1.1, count).astype(int) + 2
    lengths[:4] = 512, 1024, 513, 1536
    return inputs.write(folder / "a.bin", np.array(docs.flat(docs.ended(lengths)), np.uint16).tobytes()).parent


inline = functools.partial(functools.partial, engine="inline")
tokens = inline(rl.token_loader, seq_len=512, batch_size=16, dtype="uint16", eos=0)
CASES = {
    "plain": (dense, inline(rl.chess_loader, batch_size=24)),
    "buckets": (words, inline(rl.sentence_loader, batch_size=32, bucket_order="text", bucket_structure=[4])),
    "budget": (words, inline(rl.sentence_loader, max_tokens=4000)),
    "best_fit": (web, tokens),
    "concat": (web, functools.partial(tokens, packing="concat")),
}


def laid_out(case, folder, **options):
    make, load = CASES[case]
    raw = load(make(folder / "raw"))
    rl.prepare(raw, folder / "store", shuffle=True, **options)
    return raw, load(folder / "store")


def samples(loader):
    """All that an epoch delivers, without its order and its padding."""
    if "input_ids" in loader.batch(0):
        return sorted(docs.documents(loader))
    rows = by_id(loader.iter_torch_batches(epoch=0))
    return [(int(row["id"]), row.get("text", row.get("x"))[: row.get("text_lengths")].tolist()) for row in rows]


def recurring(loader):
    one, other = (loader.with_options().iter_torch_batches(epoch=epoch) for epoch in (0, 1))
    return {frozenset(ids([batch])) for batch in one} & {frozenset(ids([batch])) for batch in other}


@pytest.mark.parametrize("case", CASES)
def test_a_batch_costs_about_one_request_with_no_keyword_and_does_not_recur(case, bucket, tmp_path):
    raw, store = laid_out(case, tmp_path, shard_bytes=1 << 18)
    assert samples(store) == samples(raw) and len(store) == len(raw)
    assert recurring(store) <= recurring(raw)  # Those are the buckets that have only one batch.
    bucket.upload(tmp_path / "store", f"laid-{case}")
    remote = CASES[case][1](bucket.uri(f"laid-{case}"), limits=UNSTAGED)
    assert not bucket.fetched(f"laid-{case}/shards/")
    bucket.log.clear()
    assert_same([remote.batch(k) for k in range(len(remote))], store.iter_torch_batches(epoch=0))
    assert bucket.requests(f"laid-{case}") <= (2 if case == "best_fit" else 1.6) * len(remote)


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_anywhere_and_a_run_of_1_gives_the_raw_stream_as_does_a_raw_state(case, tmp_path):
    raw, store = laid_out(case, tmp_path)
    stream = list(store.with_options())
    states = run_ranks(store, 3)[1]
    assert_stream(run_ranks(store, 2, states[1])[0], stream[6:])
    if case not in ("buckets", "budget"):
        other = store.with_options(batch_size=7)
        other.load_state_dict(states[1])
        assert ids(other) == ids(stream[6:])
    assert_same(store.with_options(shuffle_run=1), raw.with_options())
    store.load_state_dict(run_ranks(raw, 2)[1][0])
    assert_same(store, list(raw)[2:])
    with pytest.raises(rl.LoaderError, match="store order"):
        raw.load_state_dict(states[1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shares", [[0.99, 0.01], [0.6, 0.4]])
def test_the_parts_of_a_split_have_the_samples_of_the_raw_parts(case, shares, tmp_path):
    raw, store = laid_out(case, tmp_path)
    for part, expected in zip(store.split(shares), raw.split(shares), strict=True):
        assert samples(part) == samples(expected)
        if case == "budget":
            assert max(batch["text"].numel() for batch in part) <= 4000
        if case == "best_fit":
            assert part.num_samples <= 1.04 * expected.num_samples
            assert all(part.stats()[name] == expected.stats()[name] for name in ("tokens", "documents", "counts"))


@pytest.mark.parametrize("case", CASES)
def test_a_choice_has_the_samples_of_the_raw_choice_and_resampling_its_stream(case, tmp_path):
    raw, store = laid_out(case, tmp_path)
    for choose in (lambda it: it.select([3, 5, 700], invert=True), lambda it: it.filter(pc.field("id") < 300)):
        chosen = choose(store)
        assert samples(chosen) == samples(choose(raw))
        assert_stream(run_ranks(chosen, 2, run_ranks(chosen, 3)[1][0])[0], list(chosen)[3:])
    if case not in ("buckets", "budget"):
        assert_same(*(itertools.islice(it.resample("file"), 5) for it in (store, raw)))


def test_best_fit_rows_keep_their_documents_also_in_most_of_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr(arrangement, "_CHUNK", 100)
    monkeypatch.setattr(external_sort, "PART", 100)
    monkeypatch.setattr(arrangement, "_INVERTED_AT_ONCE", 400)
    raw, store = laid_out("best_fit", tmp_path)
    assert samples(store) == samples(raw)
    rows = list(range(0, 400, 9))
    for loader in (store, store.split([0.99, 0.01])[0]):
        assert loader.locate(rows, epoch=0) == loader.locate(rows, epoch=1)
    fresh = store.with_options(shuffle_run=1)
    assert fresh.locate(rows, epoch=0) != fresh.locate(rows, epoch=1)


@pytest.mark.parametrize(
    ("case", "other"),
    [
        ("budget", {"max_tokens": 3000}),
        ("budget", {"max_length": 150}),
        ("budget", {"max_tokens": None, "batch_size": 8}),
        ("buckets", {"bucket_structure": [5]}),
        ("best_fit", {"seq_len": 256}),
        ("concat", {"packing": "best_fit"}),
    ],
)
def test_other_batching_gets_a_full_shuffle(case, other, tmp_path):
    laid_out(case, tmp_path)
    assert_same(*(itertools.islice(CASES[case][1](tmp_path / name, **other), 5) for name in ("store", "raw")))


def test_documents_that_would_fill_whole_batches_get_a_full_shuffle(tmp_path):
    path = inputs.write(tmp_path / "books.bin", np.array(docs.flat(docs.ended([70_000] * 3)), np.uint16).tobytes())
    rl.prepare(tokens(path), tmp_path / "store", shuffle=True)
    assert_same(tokens(tmp_path / "store"), tokens(path))


def test_prompts_that_fit_no_row_stay_skipped(tmp_path):
    rows = [{"ask": "q" * (1 + at % 7), "text": "a" * (1 + at * 7 % 40)} for at in range(200)]
    load = inline(rl.token_loader, seq_len=32, batch_size=4, prompt="ask", on_error="skip")
    raw = load(docs.jsonl(tmp_path / "raw" / "a.jsonl", rows))
    rl.prepare(raw, tmp_path / "store", shuffle=True)
    store = load(tmp_path / "store")
    assert sorted(docs.pieces(store, 0).items()) == sorted(docs.pieces(raw, 0).items())
    assert [item["place"] for item in store.stats()["skipped"]] == [item["place"] for item in raw.stats()["skipped"]]
    with pytest.raises(rl.LoaderError, match="do not fit in seq_len=32"):
        load(tmp_path / "store", on_error="raise")


@pytest.mark.parametrize("case", ["plain", "budget", "best_fit"])
def test_a_mixture_takes_about_one_request_a_batch_from_each_store(case, bucket, tmp_path):
    store = laid_out(case, tmp_path)[1]
    bucket.upload(tmp_path / "store", f"mixed-{case}")
    remote = CASES[case][1](bucket.uri(f"mixed-{case}"), limits=UNSTAGED)
    local, mixed = (rl.mix({"a": it, "b": it.with_options(seed=1)}, {"a": 1, "b": 1}) for it in (store, remote))
    bucket.log.clear()
    assert_same([mixed.batch(k) for k in range(20)], itertools.islice(local.with_options(), 20))
    assert bucket.requests(f"mixed-{case}") <= 20 * 2 * (2 if case == "best_fit" else 1.3)
    assert_stream(run_ranks(local, 2, run_ranks(local, 3)[1][0])[0], list(local)[3:])


@pytest.mark.parametrize("case", ["plain", "budget", "best_fit"])
def test_a_rerun_and_an_upgrade_in_place_keep_the_shards_and_the_stream(case, tmp_path, cache):
    raw, store = laid_out(case, tmp_path)
    load, expected = CASES[case][1], list(store.with_options())
    shutil.rmtree(cache)
    assert rl.prepare(load(tmp_path / "raw"), tmp_path / "store", shuffle=True)["written"] == 0
    for shuffle in (False, True):
        rl.prepare(load(tmp_path / "store"), tmp_path / "store", shuffle=shuffle)
        again = load(tmp_path / "store")
        assert again.state_dict() == store.state_dict()
        assert_same(again, expected)


def test_a_state_keeps_its_run_in_a_store_that_was_prepared_again_for_another_batch_size(tmp_path):
    raw, store = laid_out("plain", tmp_path)
    stream, state = ids(store.with_options()), run_ranks(store, 2)[1][0]
    assert rl.prepare(raw.with_options(batch_size=10), tmp_path / "store", shuffle=True)["written"] == 0
    again = rl.chess_loader(tmp_path / "store", 10, engine="inline")
    assert ids(again.with_options()) != stream
    again.load_state_dict(state)
    assert ids(again) == stream[48:]


def test_a_shuffled_store_of_an_earlier_release_keeps_its_order_until_it_is_overwritten(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v2/chess", tmp_path / "store")
    load = inline(
        rl.chess_loader, folder, 2, seed=json.loads((folder / "manifest.json").read_text())["shuffle"]["seed"]
    )
    expected = [ids(load(**options)) for options in ({}, {"shuffle_run": 2})]
    with pytest.warns(UserWarning, match="overwrite=True"):
        rl.prepare(load(), folder, shuffle=True)
    assert [ids(load(**options)) for options in ({}, {"shuffle_run": 2})] == expected
    rl.prepare(load(), folder, shuffle=True, overwrite=True)
    assert ids(load()) == ids(load(shuffle_run=2)) != expected[0]


def shards_of(folder):
    """Their rows, which a shard's key is no part of."""
    listed = json.loads((folder / "manifest.json").read_text())["shards"]
    return [pa.ipc.open_file(folder / shard["file"]).read_all().to_pydict() for shard in listed]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(loader_store, "_LEAST_PIECE_BYTES", 1)


@pytest.mark.parametrize(("case", "ways"), [("plain", 256), ("best_fit", 3)])
def test_remote_input_is_read_once_and_gives_the_same_store(case, ways, bucket, tmp_path, monkeypatch, small_pieces):
    monkeypatch.setattr(scatter, "_MOST_SLICES", ways)
    shard_bytes = 1 << (17 if case == "plain" else 15)
    laid_out(case, tmp_path, shard_bytes=shard_bytes)
    bucket.upload(tmp_path / "raw", name := f"input-{case}-{ways}")
    remote = CASES[case][1](bucket.uri(name))
    again = functools.partial(rl.prepare, remote, tmp_path / "out", shuffle=True, shard_bytes=shard_bytes)
    bucket.log.clear()
    done = again()
    assert done["shards"] > 12 and bucket.requests(name) <= 3 * done["shards"]
    assert bucket.fetched(name) <= 1.5 * sum(bucket.keys(name).values())
    assert shards_of(tmp_path / "out") == shards_of(tmp_path / "store") and not (tmp_path / "out" / "scratch").exists()
    first, second, third = sorted((tmp_path / "out").rglob("*.arrow"))[:3]
    first.unlink()
    second.unlink()
    third.write_bytes(b"damaged")
    assert again()["written"] == 3 and shards_of(tmp_path / "out") == shards_of(tmp_path / "store")


@pytest.mark.parametrize(("recipe", "shuffle"), [*((recipe, True) for recipe in inputs.RECIPES), ("sentences", False)])
def test_a_remote_store_of_any_kind_is_put_in_another_order(recipe, shuffle, bucket, tmp_path, small_pieces):
    make, load = inputs.RECIPES[recipe]
    load = inline(load, shuffle_run=1)
    rl.prepare(load(make(tmp_path / "raw"), seed=1), tmp_path / "store", shuffle=True)
    bucket.upload(tmp_path / "store", name := f"reordered-{recipe}-{shuffle}")
    size = sum(bucket.keys(f"{name}/shards").values())
    done = rl.prepare(load(bucket.uri(name)), tmp_path / "out", shuffle=shuffle, shard_bytes=size // 12)
    assert done["shards"] > 1
    assert_same(load(tmp_path / "out"), load(tmp_path / "store"))


def test_scattered_rows_keep_their_damage_and_their_values_in_any_narrow_form(bucket, tmp_path, small_pieces):
    class Masks:
        def scan(self, file):
            return 60

        def read(self, file, rows, draws):
            if 7 in rows:
                raise rl.LoaderError("it is torn")
            return {"x": np.where(rows[:, None] < 40, np.arange(64) < rows[:, None], np.arange(64)).astype(np.float32)}

    bucket.upload(inputs.write(tmp_path / "raw" / "a.txt", "masks").parent, "masks")
    load = inline(rl.Loader, Masks(), batch_size=4, on_error="skip", shuffle_run=1)
    done = rl.prepare(load(bucket.uri("masks")), bucket.uri("masks-store"), shuffle=True, shard_bytes=2000)
    store = load(bucket.uri("masks-store"))
    assert_same(store, load(tmp_path / "raw"))
    assert done["shards"] > 2 and len(done.skipped) == 1 and [item["id"] for item in store.stats()["skipped"]] == [7]
    assert not bucket.keys("masks-store/scratch")


@pytest.mark.cluster
def test_a_dataset_and_its_store_are_read_in_the_stores_runs(ray_cluster, bucket, tmp_path, small_pieces):
    import ray.data

    bucket.upload(web(tmp_path / "raw"), "on-ray")
    rl.prepare(tokens(bucket.uri("on-ray"), engine="ray"), tmp_path / "tokens", shuffle=True, shard_bytes=1 << 17)
    rl.prepare(tokens(tmp_path / "raw"), tmp_path / "inline", shuffle=True)
    expected = list(tokens(tmp_path / "inline"))
    assert_same(tokens(tmp_path / "tokens", engine="ray"), expected)
    rows = rl.read_tokens(tmp_path / "tokens", 512, shuffle=True, seed=0)
    assert ids(rl.dataset_loader(rows, 16)) == ids(expected)
    found = {row["id"]: row["input_ids"].tolist() for row in rows.take_all()}
    assert found == {int(row["id"]): row["input_ids"].tolist() for row in by_id(expected)}

    rl.prepare(ray.data.range(1024).rename_columns({"id": "n"}), tmp_path / "table", key="n", shuffle=True)
    table = rl.table_loader(tmp_path / "table", 16, engine="inline")
    assert sum(int(batch["id"].max() - batch["id"].min()) == 15 for batch in table.with_options()) >= 58
    assert table.batch(0)["n"].float().std() > 100 and sorted(ids(table.with_options())) == list(range(1024))
    assert not recurring(table)


def test_a_full_temporary_folder_is_named_with_the_way_out(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    loader = rl.table_loader({"x": [np.ones(length) for length in range(9)]}, 4, engine="inline")
    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(rl.LoaderError, match="No space left.*Set TMPDIR"):
        rl.prepare(loader, tmp_path / "store")
