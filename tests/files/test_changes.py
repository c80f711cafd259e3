"""Files that change under a running loader, and bits that flip in the cache."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from raydata_loaders.files import maps, stage
from raydata_loaders.files.memory import InMemory
from tests import inputs, processes
from tests.streams import assert_same


def flip(path, at):
    """As a failing disk would: the size and the time stay."""
    before = path.stat()
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 4]), at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def token_files(folder, sizes):
    for number, size in enumerate(sizes):
        np.full(size, number + 1, np.uint16).tofile(folder / f"{number}.bin")
        os.utime(folder / f"{number}.bin", (1, 1))
    return rl.token_loader(folder, 128, 256, dtype="uint16", packing="concat", engine="inline")


def test_one_of_many_files_that_is_cut_short_is_named_and_kills_nothing(tmp_path):
    token_files(tmp_path, [200_000, *[2000] * 200])
    code = """
        import raydata_loaders as rl
        from raydata_loaders.files import maps
        maps._LOOK_SECONDS = 0  # As if there were no time to look at them all.
        loader = rl.token_loader(".", 128, 256, dtype="uint16", packing="concat", engine="inline")
        list(loader)
        open("77.bin", "wb").close()
        try:
            list(loader)
        except rl.LoaderError as error:
            print(error)
    """
    assert "77.bin: the file changed" in processes.run(processes.python(code), cwd=tmp_path)[1]


@pytest.mark.parametrize("during_the_copy", [False, True])
def test_a_small_file_that_is_overwritten_gives_no_batch_its_new_values(during_the_copy, tmp_path, monkeypatch):
    def overwrite():
        with open(tmp_path / "1.bin", "r+b") as file:
            file.write(np.full(300, 9, np.uint16))

    monkeypatch.setattr(maps, "_LOOK_SECONDS", 0)
    loader = token_files(tmp_path, [30_000, 300])
    list(loader)
    copy = InMemory.copy
    monkeypatch.setattr(InMemory, "copy", lambda *args: (overwrite(), copy(*args))) if during_the_copy else overwrite()
    with pytest.raises(rl.LoaderError, match="1.bin: the file changed"):
        next(iter(loader))


def test_an_index_that_is_cut_short_under_a_loader_is_named(tmp_path, cache):
    code = """
        import os, pathlib, sys, raydata_loaders as rl
        loader = rl.byte_loader(".", 16, 4, engine="inline")
        loader.batch(0)
        for path in pathlib.Path(sys.argv[1]).rglob("*.arrays"):
            os.truncate(path, 0)
        try:
            loader.batch(1)
        except rl.LoaderError as error:
            print(error)
    """
    printed = processes.run(processes.python(code, str(cache)), cwd=inputs.byte_files(tmp_path))[1]
    assert ".arrays: the file changed" in printed


def until_it_reads(load):
    """The batches of the first loader that is not told to be made again."""
    for _ in range(3):
        try:
            return list(load())
        except rl.LoaderError as error:
            assert "of the cache is damaged. Make the loader again" in str(error)
    raise AssertionError("the cache does not mend")


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_no_flipped_bit_in_the_cache_changes_a_batch(recipe, tmp_path, cache):
    make, loader = inputs.RECIPES[recipe]
    folder, rng = make(tmp_path), np.random.default_rng(0)
    clean = list(loader(folder, engine="inline"))
    for turn in range(24):
        paths = sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size)
        newest = {path.suffix: path for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)}
        path = newest[sorted(newest)[turn % len(newest)]]
        flip(path, int(rng.integers(path.stat().st_size)))
        for record in cache.rglob("index-*.record") if rng.random() < 0.5 else ():
            record.unlink()  # The index is then built from what the scan left.
        assert_same(until_it_reads(lambda: loader(folder, engine="inline")), clean)


@pytest.mark.parametrize("large", [False, True])
def test_a_flipped_bit_in_every_copy_of_a_value_is_mended(large, cache, monkeypatch):
    monkeypatch.setattr(stage, "_ALWAYS_CHECKED_BYTES", 0 if large else 1 << 20)
    values = np.arange(8) + (1 << 60)

    def load():
        return rl.table_loader({"x": values}, 8, shuffle=False, engine="inline")

    load().batch(0)
    for suffix in (".arrow", ".arrays"):
        wanted = values[3].tobytes() if suffix == ".arrow" else np.array([0, 8]).tobytes()
        copies = [path for path in cache.rglob(f"*{suffix}") if wanted in path.read_bytes()]
        assert copies
        for path in copies:
            flip(path, path.read_bytes().index(wanted))
        assert until_it_reads(load)[0]["x"].tolist() == values.tolist()


def test_a_changed_file_beyond_the_limit_on_maps_is_named_beside_a_remote_cache(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "MOST_MAPS", 0)
    monkeypatch.setattr(maps, "_LOOK_SECONDS", 0)
    for name in ("a.py", "b.py"):
        inputs.write(tmp_path / name, "a" * (1 << 22) + "the tail is copied to the cache")
    options = {"cache_dir": bucket.uri("beside-unmapped"), "limits": {"staged_bytes": 1}}
    loader = rl.byte_loader(tmp_path, 1 << 16, 130, engine="inline", **options)
    loader.batch(0)
    with open(tmp_path / "b.py", "r+b") as file:
        file.write(b"b")
    os.utime(tmp_path / "b.py", (1, 1))
    with pytest.raises(rl.LoaderError, match="b.py: the file changed"):
        loader.batch(0)


def test_a_damaged_part_in_the_cache_is_not_converted_to_the_types_of_other_files(tmp_path, cache):
    pq.write_table(pa.table({"x": np.array([1234567, 7], "i4"), "y": [[1, 2], [3, 4]]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": np.array([1, 2], "i4"), "y": [[1], [3, 4, 5]]}), tmp_path / "b.parquet")

    def values():
        return rl.table_loader(tmp_path / "*.parquet", 4, shuffle=False, engine="inline").batch(0)["x"].tolist()

    assert values() == [1234567, 7, 1, 2]
    for path in cache.rglob("*.arrow"):
        if (at := path.read_bytes().find(np.int32(1234567).tobytes())) >= 0:
            flip(path, at)
    for record in cache.rglob("index-*.record"):
        record.unlink()
    with pytest.raises(rl.LoaderError, match="this file of the cache is damaged"):
        values()
    assert values() == [1234567, 7, 1, 2]
