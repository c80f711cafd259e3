"""Damaged and outsized input: the only outcomes are right data or a `LoaderError`."""

import copy
import gzip
import json
import random
import struct
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from raydata_loaders.cli.main import main
from raydata_loaders.columns import sort
from raydata_loaders.columns.arrow_types import chunk_of
from raydata_loaders.files.location import resolve
from tests import inputs, processes
from tests.streams import assert_same, texts


def damaged(data, rng):
    at, size = rng.randrange(len(data)), rng.choice([1, 1, 8, 200])
    if rng.random() < 0.4:  # Headers and directories lie at the ends.
        at = rng.choice([at % 700, len(data) - 1 - at % 700])
    flipped = bytes(byte ^ (1 << rng.randrange(8)) for byte in data[at : at + size])
    return rng.choice([data[:at], data[:at] + data[at + size :], *[data[:at] + flipped + data[at + size :]] * 3])


def fuzz(path, load, check, rounds=60):
    rng, data, refused = random.Random(path.suffix), path.read_bytes(), 0
    for _ in range(rounds):
        path.write_bytes(damaged(data, rng))
        try:
            batches = list(load())
        except rl.LoaderError as error:
            assert path.name in str(error) or str(path.parent) in str(error)
            refused += 1
        else:
            check(batches)
    path.write_bytes(data)
    return refused


def test_damaged_chess_shards(tmp_path):
    def load():
        return rl.chess_loader(tmp_path, 4, engine="inline")

    inputs.chess_shards(tmp_path, [2])
    clean = list(load())
    assert fuzz(tmp_path / "data_1.pt", load, lambda batches: assert_same(batches, clean), 150) > 100


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_damaged_store_shards_and_manifests(recipe, tmp_path):
    make, loader = inputs.RECIPES[recipe]
    clean = loader(make(tmp_path / "raw"), engine="inline")
    rl.prepare(clean, store := tmp_path / "store")
    clean = list(clean)

    def load():
        return loader(store, engine="inline")

    def verified():
        try:
            main(["verify", str(store)])
        except SystemExit as error:
            raise rl.LoaderError(error) from None
        return []

    # A shard's schema and footer are not read for its rows, so damage there shows only to `verify`.
    manifest, shard = store / "manifest.json", min(store.rglob("*.arrow"))
    for path, refusals in ((manifest, 20), (shard, 10)):
        assert fuzz(path, load, lambda batches: assert_same(batches, clean), 30) > refusals
    assert fuzz(shard, verified, print, 30) == 30


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.json", "a.jsonl", "a.txt.gz", "a.parquet"])
def test_damaged_tables(name, tmp_path):
    rows, path = [text for text, _ in inputs.sentences(12)], tmp_path / name
    records = [{"text": row, "n": 1} for row in rows]
    contents = {
        "a.txt": "\n".join(rows),
        "a.csv": "text,n\n" + "".join(f'"{row}",1\n' for row in rows),
        "a.tsv": "text\tn\n" + "".join(f"{row}\t1\n" for row in rows),
        "a.json": json.dumps(records),
        "a.jsonl": "\n".join(map(json.dumps, records)),
        "a.txt.gz": gzip.compress("\n".join(rows).encode(), mtime=0),
    }
    if name in contents:
        inputs.write(path, contents[name])
    else:
        pq.write_table(pa.Table.from_pylist(records), path, write_page_checksum=True)

    def load():
        return rl.sentence_loader(path, engine="inline")

    def check(batches):
        """Plain text has no checksum, so there the right data is what the damaged file says."""
        found = texts(load())
        if name in ("a.txt.gz", "a.parquet"):
            assert found == rows
        else:
            whole = [
                row
                for row in rows
                if f"{row}{chr(34) if name[2:] in ('csv', 'json', 'jsonl') else ''}".encode() in path.read_bytes()
            ]
            assert len(set(whole) - set(found)) <= 2  # The damage may join the rows on its two sides.

    assert fuzz(path, load, check) > 5


@pytest.mark.parametrize("name", ["a.npz", "a.flac"])
def test_damaged_files_that_have_checksums(name, tmp_path):
    if name == "a.npz":
        np.savez_compressed(tmp_path / name, x=np.random.default_rng(0).random((5, 9, 9)))
    else:
        inputs.clip(tmp_path / name, 0.6)

    def load():
        return (
            rl.session_loader(tmp_path, engine="inline")
            if name == "a.npz"
            else rl.audio_loader(tmp_path, None, engine="inline")
        )

    clean = list(load())
    assert fuzz(tmp_path / name, load, lambda batches: assert_same(batches, clean)) > 40


def test_damaged_states_and_vocabularies(tmp_path):
    loader, rng = rl.sentence_loader(inputs.corpus(tmp_path / "raw"), 4, engine="inline"), random.Random(0)
    good = {**loader.state_dict(), "epoch": 2, "batches": 3, "samples": 12}
    junk = [None, -1, 10**30, 1.5, "3", [], {}, True]
    for _ in range(200):
        state = copy.deepcopy(good)
        identity = json.loads(state["fingerprint"])
        part = rng.choice([state, identity, identity["stream"]])
        key = rng.choice(list(part))
        part.pop(key) if rng.random() < 0.2 else part.update({key: rng.choice(junk)})
        if part is not state:
            state["fingerprint"] = json.dumps(identity)
        try:
            loader.load_state_dict(rng.choice([state, state, rng.choice(junk)]))
        except rl.LoaderError:
            continue
        assert loader.state_dict() == good
    loader.vocab.save(path := tmp_path / "vocab.json")
    assert fuzz(path, lambda: [rl.Vocab.load(path)], lambda vocabs: vocabs[0].encode("good")) > 30


def test_each_limit_can_be_moved(tmp_path):
    inputs.write(tmp_path / "a.txt.gz", gzip.compress(b"word " * 50))
    inputs.write(tmp_path / "a.jsonl", '{"text": "[[[[", "x": [[[1]]]}')
    inputs.clip(tmp_path / "a.wav", 3)
    cases = [
        ("line_length", 250, lambda **k: rl.sentence_loader(tmp_path / "a.txt.gz", **k)),
        ("decompressed_bytes", 250, lambda **k: rl.sentence_loader(tmp_path / "a.txt.gz", **k)),
        ("batch_bytes", 400, lambda **k: rl.sentence_loader(tmp_path / "a.txt.gz", **k)),
        ("json_depth", 4, lambda **k: rl.sentence_loader(tmp_path / "a.jsonl", **k)),
        ("clip_seconds", 3, lambda **k: rl.audio_loader(tmp_path / "a.wav", 8, **k)),
    ]
    for name, enough, load in cases:
        assert list(load(limits={name: enough}, engine="inline"))
        with pytest.raises(rl.LoaderError, match=name):
            list(load(limits={name: enough - 1}, engine="inline"))


def test_past_a_default_limit_the_refusal_fits_a_cap_on_memory_and_time(tmp_path):
    inputs.write(tmp_path / "line.txt.gz", gzip.compress(b"a" * 2**24) * 256)  # 4 GiB
    inputs.write(tmp_path / "record.json.gz", gzip.compress(b'["') + gzip.compress(b"a" * 2**24) * 256)
    inputs.write(tmp_path / "deep.jsonl", "[" * 10**6)
    inputs.write(tmp_path / "deep.json", "[" * 10**6)
    with open(tmp_path / "long.wav", "wb") as file:
        size = 2 * 8000 * 86400
        file.write(
            b"RIFF"
            + struct.pack("<I4s4sIHHIIHH4sI", size + 36, b"WAVE", b"fmt ", 16, 1, 1, 8000, 16000, 2, 16, b"data", size)
        )
        file.truncate(size + 44)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6,) * 3})
    code = """
        import resource, psutil, scipy.signal, soundfile, torch, raydata_loaders as rl
        rl.sentence_loader({"text": ["warm"]}, engine="inline")
        used = psutil.Process()
        resource.setrlimit(resource.RLIMIT_DATA, (used.memory_info().data + 2**29,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (int(sum(used.cpu_times()[:2])) + 20,) * 2)
        cases = [(rl.sentence_loader, name) for name in ("line.txt.gz", "record.json.gz", "deep.jsonl", "deep.json")]
        cases += [(rl.audio_loader, "long.wav", None), (rl.session_loader, "huge.npz")]
        cases += [(rl.byte_loader, "deep.json", 10**11, 1)]
        for load, *arguments in cases:
            try:
                load(*arguments, engine="inline")
            except rl.LoaderError as error:
                print(str(error).split('limits={"')[1].split('"')[0])
    """
    expected = ["line_length"] * 2 + ["json_depth"] * 2 + ["clip_seconds", "decompressed_bytes", "batch_bytes"]
    assert processes.run(processes.python(code), cwd=tmp_path)[1].split() == expected


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    def load(path):
        return rl.byte_loader(path, 16, 64, engine="inline")

    rl.prepare(load(inputs.byte_files(tmp_path / "raw", [30_000])), tmp_path / "store")
    old = list(load(tmp_path / "store"))
    inputs.byte_files(tmp_path / "raw", [40_000], seed=1)
    code = """
        import resource, raydata_loaders as rl
        def attempt(action):
            resource.setrlimit(resource.RLIMIT_FSIZE, (9000, -1))  # Writes past this fail, as on a full disk.
            try:
                action()
            except rl.LoaderError as error:
                print(error)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        load = lambda: rl.byte_loader("raw", 16, 64, engine="inline")
        attempt(load)
        loader = load()
        attempt(lambda: rl.prepare(loader, "store"))
    """
    assert processes.run(processes.python(code), cwd=tmp_path)[1].count("has free space") == 2
    assert_same(load(tmp_path / "store"), old)
    assert not list(tmp_path.rglob("*.partial"))
    rl.prepare(load(tmp_path / "raw"), tmp_path / "store")
    assert_same(load(tmp_path / "store"), load(tmp_path / "raw"))


def test_damage_to_a_temporary_file_of_the_sort_never_reaches_the_rows(tmp_path):
    table = pa.table({"k": np.arange(40)[::-1], "x": np.arange(40) / 2})
    how = sort.SortOptions(resolve(tmp_path), "k", False, 1 << 20)
    (stretch,) = sort.stretches([sort.start_run(chunk_of(table), how)], how.shard_bytes)
    schema = stretch.files[0].schema
    assert sort.merged(stretch, schema, how).table.select(["k", "x"]).to_pylist() == table.to_pylist()[::-1]
    (path,) = tmp_path.glob("*.arrow")
    clean = path.read_bytes()
    for at in range(0, len(clean), 37):
        path.write_bytes(clean[:at] + bytes([clean[at] ^ 1]) + clean[at + 1 :])
        with pytest.raises(rl.LoaderError, match="temporary file is damaged"):
            sort.merged(stretch, schema, how)
