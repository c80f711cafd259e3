"""What a new node fetches of an index on S3, counted by the server."""

import dataclasses
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import raydata_loaders as rl
from raydata_loaders.cli.main import main
from raydata_loaders.files.location import resolve
from raydata_loaders.index import array_file
from raydata_loaders.index.store.manifest import read_manifest, write_manifest
from tests import inputs, speech
from tests.streams import same

DOCUMENTS = 200_000


def tokens(folder, count=DOCUMENTS):
    ends = np.random.default_rng(0).integers(2, 9, count).cumsum()
    values = (np.arange(ends[-1]) % 999 + 1).astype(np.uint16)
    values[ends - 1] = 0
    return inputs.write(folder / "tokens.bin", values.tobytes())


def load_tokens(path, **options):
    own = {"dtype": "uint16", "eos": 0}
    return rl.token_loader(
        path, seq_len=16, batch_size=2, engine="inline", limits={"staged_bytes": 1}, **own, **options
    )


def sentences(folder):
    lines = (f"{' '.join('abcdefg'[: 1 + at * at % 7])}\t{at % 3}\n" for at in range(DOCUMENTS))
    return inputs.write(folder / "rows.tsv", "text\tlabel\n" + "".join(lines))


def load_sentences(path):
    return rl.sentence_loader(path, text="text", columns="label", max_tokens=12, max_length=4, engine="inline")


def table(folder):
    ends = np.arange(DOCUMENTS + 1) * 5 // 2
    return pa.table({"x": pa.ListArray.from_arrays(ends.astype(np.int32), np.arange(ends[-1])), "y": ends[1:]})


def load_table(path):
    return rl.table_loader(path, 4, max_tokens=9, engine="inline")


def first_batch(bucket, load, store):
    """And the bytes of the manifest and the index that were fetched for it."""
    bucket.log.clear()
    batch = load(bucket.uri(store)).batch(0)
    return batch, bucket.fetched(f"{store}/index/") + bucket.fetched(f"{store}/manifest.json")


def whole(loader):
    return loader


def most(loader):
    return loader.split([0.99, 0.01])[0]


@pytest.mark.parametrize(
    ("make", "load", "choose", "shuffle"),
    [
        (tokens, load_tokens, whole, False),
        (tokens, load_tokens, most, False),
        (tokens, load_tokens, most, True),
        (sentences, load_sentences, whole, False),
        (table, load_table, whole, False),
        (table, load_table, most, True),
    ],
    ids=["tokens", "split", "laid-out split", "sentences", "table", "laid-out buckets"],
)
def test_a_first_batch_takes_under_two_bytes_of_index_a_document(
    bucket, tmp_path, monkeypatch, make, load, choose, shuffle
):
    wanted = choose(loader := load(make(tmp_path))).batch(0)
    rl.prepare(loader, store := tmp_path / "store", shuffle=shuffle)
    bucket.upload(store, tmp_path.name)
    assert sum(bucket.keys(f"{tmp_path.name}/index/").values()) > 20 * DOCUMENTS
    if shuffle:  # It has an order of its own, which a loader that builds its plans itself must find too.
        monkeypatch.setattr(array_file, "_WHOLE_BYTES", 0)  # At this size, its plans would be fetched whole.
        write_manifest(resolve(store), dataclasses.replace(read_manifest(resolve(store)), plans={}))
        wanted = choose(load(store)).batch(0)
    batch, fetched = first_batch(bucket, lambda path: choose(load(path)), tmp_path.name)
    assert same(batch, wanted) and fetched < 2 * DOCUMENTS


def test_speech_is_read_by_pages_too(bucket, tmp_path, monkeypatch):
    def load(path):
        return rl.audio_loader(path, max_frames=12, max_seconds=1, engine="inline")

    monkeypatch.setattr(array_file, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(array_file, "_SMALL_BYTES", 4096)
    for number, seconds in enumerate((0.06, 0.09)):
        inputs.clip(tmp_path / f"{number}.wav", seconds)
    rows = [
        {"audio_filepath": f"{at % 2}.wav", "text": speech.TEXTS[at % 6], "speaker": f"s{at % 5}"} for at in range(5000)
    ]
    rl.prepare(loader := load(speech.manifest(tmp_path / "train.json", rows)), tmp_path / "store")
    bucket.upload(tmp_path / "store", "speech-pages")
    batch, fetched = first_batch(bucket, load, "speech-pages")
    assert same(batch, loader.batch(0)) and fetched < sum(bucket.keys("speech-pages/index/").values()) / 5


def test_a_node_fetches_as_little_of_a_remote_cache(bucket, tmp_path):
    path = tokens(tmp_path)
    most(load_tokens(path, cache_dir=bucket.uri("paged-cache")))
    bucket.log.clear()
    batch = most(load_tokens(path, cache_dir=bucket.uri("paged-cache"))).batch(0)
    assert bucket.fetched("paged-cache") < 2 * DOCUMENTS and same(batch, most(load_tokens(path)).batch(0))


def test_a_page_that_is_damaged_on_the_way_is_fetched_again_and_one_in_the_store_is_named(bucket, tmp_path):
    def spoil_each_once(method, path):
        def spoil(data):
            first = data not in seen
            seen.add(data)
            return data[:100] + bytes([data[100] ^ 1]) + data[101:] if first else data

        return spoil if method == "GET" and "/index/" in path else None

    rl.prepare(loader := load_tokens(tokens(tmp_path, 60_000)), store := tmp_path / "store")
    bucket.upload(store, "spoilt")
    seen, bucket.fault = set(), spoil_each_once
    assert same(first_batch(bucket, load_tokens, "spoilt")[0], loader.batch(0)) and seen
    bucket.fault = lambda method, path: None
    (index,) = store.glob("index/index-*")
    data = np.fromfile(index, np.uint8)
    data[: len(data) // 4100 * 4096 : 4096] ^= 1
    data.tofile(index)
    bucket.upload(store, "spoilt")
    with pytest.raises(rl.LoaderError, match=f"{index.name}: the store's index is missing or damaged. Run prepare"):
        first_batch(bucket, load_tokens, "spoilt")


def test_plans_add_up_over_runs_of_prepare_and_a_damaged_one_is_mended(tmp_path):
    def load(path, max_tokens):
        return rl.sentence_loader(path, max_tokens=max_tokens, engine="inline")

    raw, store = inputs.corpus(tmp_path / "raw"), tmp_path / "store"
    rl.prepare(load(raw, 40), store)
    (first,) = store.glob("index/plan-*")
    assert rl.prepare(load(raw, 60), store)["written"] == 0 and len(list(store.glob("index/plan-*"))) == 2
    first.write_bytes(first.read_bytes()[::-1])
    with pytest.raises(SystemExit, match=first.name):
        main(["verify", str(store)])
    with pytest.raises(rl.LoaderError, match=f"{first.name}: the store's index is missing or damaged"):
        load(store, 40)
    rl.prepare(load(raw, 40), store)
    assert same(load(store, 40).batch(1), load(raw, 40).batch(1))
    shutil.rmtree(raw)
    rl.prepare(load(inputs.corpus(raw, 70), 40), store)
    assert len(list(store.glob("index/plan-*"))) == 1 and same(load(store, 60).batch(1), load(raw, 60).batch(1))


def test_the_manifest_does_not_list_many_inputs(tmp_path):
    for number in range(1200):
        inputs.write(tmp_path / "raw" / f"{number}.py", "x" * (number % 9))
    raw = rl.byte_loader(tmp_path / "raw", context_size=4, batch_size=8, engine="inline")
    rl.prepare(raw, tmp_path / "store")
    assert len(text := (tmp_path / "store" / "manifest.json").read_text()) < 3000 and not json.loads(text)["inputs"]
    stored = rl.byte_loader(tmp_path / "store", context_size=4, batch_size=8, engine="inline")
    assert stored.state_dict() == raw.state_dict() and same(stored.batch(5), raw.batch(5))
    assert raw.locate(777)["file"].endswith("/" + stored.locate(777)["file"])
