import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.index import build
from tests import documents, inputs, processes
from tests.streams import assert_same, by_id, ids
from tests.test_stored import V2


def assert_equivalent(store, raw):
    """Equal, but for mels: a crop of a whole clip's mel differs a little from the mel of a span."""
    for one, other in zip(store, raw, strict=True):
        if "mel" in one:
            assert (one.pop("mel") - other.pop("mel")).abs().mean() < 0.002
        assert_same([one], [other])


@pytest.mark.parametrize("shard_bytes", [300, 1 << 20])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_store_gives_the_raw_stream_and_takes_its_state(recipe, shuffle, shard_bytes, tmp_path, cache):
    make, load = inputs.RECIPES[recipe]
    raw = load(make(tmp_path / "raw"), engine="inline")
    rl.prepare(raw, tmp_path / "out", shuffle=shuffle, shard_bytes=shard_bytes)
    expected, state, place = list(raw), raw.state_dict(), raw.locate(5)
    for gone in (tmp_path / "raw", cache):
        shutil.rmtree(gone)
    store = load(shutil.move(tmp_path / "out", tmp_path / "moved"), engine="inline")
    store = store.with_options(shuffle_run=1) if shuffle else store
    assert_equivalent(store, expected)
    assert store.state_dict() == state
    assert store.locate(5) == {**place, "file": os.path.relpath(place["file"], tmp_path / "raw")}
    for part in (store, store.split([0.7, 0.3])[0]):
        assert sorted(ids(part.with_options(shuffle_run=2))) == sorted(ids(part))


def test_shards_are_plain_arrow_with_masks_as_bits(tmp_path):
    done = rl.prepare(rl.chess_loader(inputs.chess_shards(tmp_path / "raw"), 4, engine="inline"), tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert manifest["version"] == 3 and [item["samples"] for item in manifest["inputs"]] == [9, 14, 6]
    table = pa.concat_tables(
        pa.ipc.open_file(tmp_path / "out" / shard["file"]).read_all() for shard in manifest["shards"]
    )
    table.validate(full=True)
    assert np.array_equal(
        np.unpackbits(np.array(table["all_outs"].to_pylist()[:9], np.uint8), axis=1), inputs.shard(9, 1)["all_outs"]
    )
    assert done["bytes"] < 29 * 720


def test_long_runs_of_a_pre_shuffled_store_mix_well_and_keep_their_values(tmp_path):
    raw = rl.byte_loader(inputs.byte_files(tmp_path / "raw", [16 * 5000]), 16, 100, shuffle_run=100, engine="inline")
    rl.prepare(raw, tmp_path / "out", shuffle=True, shard_bytes=9000)
    store = rl.byte_loader(tmp_path / "out", 16, 100, shuffle_run=100, engine="inline")
    assert raw.batch(0)["id"].float().std() < 30 and store.batch(0)["id"].float().std() > 1000
    assert all(torch.equal(a["source"], b["source"]) for a, b in zip(by_id(raw), by_id(store), strict=True))
    with pytest.raises(rl.LoaderError, match="store order"):
        store.load_state_dict(raw.state_dict())


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_rerun_redoes_only_changed_missing_or_damaged_shards(recipe, tmp_path):
    make, load = inputs.RECIPES[recipe]
    raw, out = make(tmp_path / "raw"), tmp_path / "out"
    frozen = {"vocab": load(raw, engine="inline").vocab} if recipe == "sentences" else {}

    def again():
        done = rl.prepare(load(raw, engine="inline", **frozen), out, shard_bytes=1)
        assert_equivalent(load(out, engine="inline"), load(raw, engine="inline", **frozen))
        assert len(list(out.rglob("*.arrow"))) == done["shards"]
        return done["written"]

    assert again() > 8 and again() == 0
    first, second = sorted(out.rglob("*.arrow"))[:2]
    first.unlink()
    with pytest.raises(rl.LoaderError, match=f"{first.name}: the shard is missing"):
        load(out, engine="inline")
    second.write_bytes(second.read_bytes()[::-1])
    assert again() == 2
    files = sorted(raw.rglob("*.*"))
    files[0].unlink()  # It shifts every id.
    os.utime(files[1], (1, 1))
    loader = load(raw, engine="inline", **frozen)
    assert again() == sum(loader.locate(at)["file"] == str(files[1]) for at in range(loader.num_samples))


def test_a_store_supplies_its_options_and_refuses_contradictions(tmp_path):
    audio = rl.audio_loader(
        inputs.clips(tmp_path / "a", 3), 8, features={"n_mels": 20}, speaker=lambda p: p[-6], engine="inline"
    )
    words = rl.sentence_loader(
        inputs.corpus(tmp_path / "s"), columns="label", tokenizer={"max_size": 9}, engine="inline"
    )
    windows = rl.byte_loader(inputs.byte_files(tmp_path / "b"), 16, 4, engine="inline")
    for name, loader in {"audio": audio, "words": words, "windows": windows}.items():
        rl.prepare(loader, tmp_path / name)
    assert rl.audio_loader(tmp_path / "audio", 30, engine="inline").batch(0)["mel"].shape == (3, 30, 20)
    assert rl.audio_loader(tmp_path / "audio", 30, engine="inline").speakers == ["0", "1", "2"]
    assert_same(rl.sentence_loader(tmp_path / "words", vocab=words.vocab, labels=words.labels, engine="inline"), words)
    refusals = {
        "n_mels=20, not 80": lambda: rl.audio_loader(tmp_path / "audio", 8, features={"n_mels": 80}, engine="inline"),
        "context_size=16, not 32": lambda: rl.byte_loader(tmp_path / "windows", 32, 4, engine="inline"),
        "another vocabulary": lambda: rl.sentence_loader(
            tmp_path / "words", vocab=rl.Vocab(["<pad>", "<unk>"]), engine="inline"
        ),
        "holds audio": lambda: rl.chess_loader(tmp_path / "audio", 4, engine="inline"),
        "straight from a recipe": lambda: rl.prepare(windows.split([0.5, 0.5])[0], tmp_path / "part"),
    }
    for message, call in refusals.items():
        with pytest.raises(rl.LoaderError, match=message):
            call()


def test_a_folder_that_is_not_a_store_is_never_written_to(tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path / "raw"), 16, 4, engine="inline")
    mine = inputs.write(tmp_path / "mine" / "manifest.json", "{}")
    for out in (mine, mine.parent, tmp_path / "raw"):
        with pytest.raises(rl.LoaderError, match="new or empty folder"):
            rl.prepare(loader, out)
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "{}"
    mine.unlink()
    assert rl.prepare(loader, mine.parent)["written"] == 1


def test_two_at_once_leave_a_whole_store(tmp_path):
    loaders = [
        rl.byte_loader(inputs.byte_files(tmp_path / str(n), [9000], seed=n), 16, 64, engine="inline") for n in (1, 2)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda loader: rl.prepare(loader, tmp_path / "out", shard_bytes=200), loaders * 2))
    winner = json.loads((tmp_path / "out" / "manifest.json").read_text())["inputs"][0]["mtime"]
    expected = loaders[winner == (tmp_path / "2" / "part0" / "f0.txt").stat().st_mtime_ns]
    assert_same(rl.byte_loader(tmp_path / "out", 16, 64, engine="inline"), expected)


def test_killed_midway_it_opens_as_nothing_or_as_the_old_store_and_a_rerun_completes_it(tmp_path):
    def load(name):
        return rl.byte_loader(tmp_path / name, 16, 64, engine="inline")

    def kill_midway(seed):
        inputs.byte_files(tmp_path / "raw", [16 * 1500], seed)
        before = len(list(tmp_path.glob("out/shards/*.arrow")))
        code = """
            import raydata_loaders as rl
            rl.prepare(rl.byte_loader("raw", 16, 64, engine="inline"), "out", shard_bytes=16)
        """
        with processes.started(processes.python(code), cwd=tmp_path):
            processes.until(lambda: len(list(tmp_path.glob("out/shards/*.arrow"))) > before + 5)
        return len(list(tmp_path.glob("out/shards/*.arrow"))) - before

    done = kill_midway(0)
    with pytest.raises(rl.LoaderError, match="not complete"):
        load("out")
    assert rl.prepare(load("raw"), tmp_path / "out", shard_bytes=16)["written"] == 1500 - done
    old = list(load("raw"))
    assert kill_midway(1) < 1500
    assert_same(load("out"), old)


def test_other_files_with_the_same_names_sizes_and_times_are_not_taken_for_done(tmp_path):
    for name in "ab":
        os.utime(inputs.write(tmp_path / name / "x.txt", name * 100), (1, 1))
        raw = rl.byte_loader(tmp_path / name, 16, 4, engine="inline")
        rl.prepare(raw, tmp_path / "out")
        assert_same(rl.byte_loader(tmp_path / "out", 16, 4, engine="inline"), raw)


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_store_of_a_users_source_needs_no_files_and_freezes_draws_only_if_asked(shuffle, tmp_path):
    def load(path):
        return rl.Loader(inputs.Numbers(), path, max_tokens=6, on_error="skip", engine="inline")

    raw = load(inputs.write(tmp_path / "raw" / "a.num", "1 2 3\n4\nbad\n5 6\n7 8 9\n").parent)
    expected = list(raw)
    with pytest.raises(rl.LoaderError, match="draws draw at random.*freeze_draws=True"):
        rl.prepare(raw, tmp_path / "store")
    assert not (tmp_path / "store").exists()
    rl.prepare(raw, tmp_path / "store", shuffle=shuffle, freeze_draws=True, shard_bytes=40)
    shutil.rmtree(tmp_path / "raw")
    store = load(tmp_path / "store").with_options(shuffle_run=1)
    assert_same(store, expected)
    assert [item["id"] for item in store.stats()["skipped"]] == [2]
    with pytest.raises(rl.LoaderError, match="draws was None"):
        store.load_state_dict(raw.state_dict())
    table = rl.table_loader(tmp_path / "store", 2, on_error="skip", engine="inline")
    assert [row["values"][: row["values_lengths"]].tolist() for row in by_id(table)] == [
        [1, 2, 3],
        [4],
        [5, 6],
        [7, 8, 9],
    ]


def test_a_source_is_refused_if_it_draws_for_one_row_and_not_if_its_draws_change_nothing(tmp_path):
    class Crops:
        def __init__(self, long_row):
            self.long_row = long_row

        def scan(self, file):
            return 1000

        def read(self, file, rows, draws):
            return {"start": np.where(rows == self.long_row, draws, 0)}

    def load(long_row, path):
        return rl.Loader(Crops(long_row), path, 8, engine="inline")

    path = inputs.write(tmp_path / "a", "a")
    rl.prepare(load(501, path), tmp_path / "store", freeze_draws=True)
    with pytest.raises(rl.LoaderError, match="draws start at random"):
        rl.prepare(load(501, path), tmp_path / "store")
    rl.prepare(load(None, path), tmp_path / "store")
    load(None, tmp_path / "store").load_state_dict(load(None, path).state_dict())


def test_an_older_store_with_frozen_draws_opens_and_resumes():
    folder = V2 / "proc_defaults"
    case = json.loads((folder / "case.json").read_text())
    with pytest.warns(UserWarning, match="one draw for all epochs"):
        loader = rl.Loader(inputs.Numbers(), folder / "frozen_draws", 2, engine="inline")
    loader.load_state_dict(case["state"])
    assert {key: values.tolist() for key, values in next(iter(loader)).items()} == case["batch"]


def test_a_change_in_the_second_of_two_aligned_files_reaches_the_state_and_the_store(tmp_path):
    paths, states = {"en": inputs.write(tmp_path / "a.en", "a b\nb a\n"), "de": tmp_path / "a.de"}, []
    for text in ("c d\nd c\n", "d c\nc d\n"):
        inputs.write(paths["de"], text)
        states.append((raw := rl.sentence_loader(paths, engine="inline")).state_dict())
        rl.prepare(raw, tmp_path / "store")
        assert_same(rl.sentence_loader(tmp_path / "store", engine="inline"), raw)
    with pytest.raises(rl.LoaderError, match="contents differ"):
        raw.load_state_dict(states[0])


@pytest.mark.parametrize("form", ["store", "parquet"])
def test_a_rerun_follows_a_tokenizer_whose_rules_changed_and_whose_vocabulary_did_not(form, tmp_path):
    from tokenizers import normalizers

    path, out = inputs.write(tmp_path / "a.txt", "w1 colour\n"), tmp_path / "out"
    for word in ("w2", "w3"):
        tokenizer = documents.raw_tokenizer()
        tokenizer.normalizer = normalizers.Replace("colour", word)
        rl.prepare(rl.sentence_loader(path, tokenizer=tokenizer, engine="inline"), out, format=form)
        loader = (rl.sentence_loader if form == "store" else rl.table_loader)(out, batch_size=1, engine="inline")
        assert loader.batch(0)["text"].tolist() == [tokenizer.encode(f"w1 {word}").ids]


@pytest.mark.parametrize("form", ["store", "parquet"])
def test_nothing_is_reused_from_a_release_that_scanned_in_another_way(form, tmp_path, monkeypatch):
    raw = inputs.corpus(tmp_path / "raw")

    def reused():
        return rl.prepare(rl.sentence_loader(raw, engine="inline"), tmp_path / "out", format=form)["reused"]

    assert not reused() and reused()
    monkeypatch.setattr(build, "_SCAN_VERSION", build._SCAN_VERSION + 1)
    assert not reused()
