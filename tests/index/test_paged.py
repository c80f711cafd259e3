"""Arrays that are read by pages give what NumPy gives, and never wrong values."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pyarrow.fs as pafs
import pytest

import raydata_loaders as rl
from raydata_loaders.arrays import Chunked
from raydata_loaders.files import disk, maps
from raydata_loaders.files.location import resolve
from raydata_loaders.files.requests import metering
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.paged import Paged
from raydata_loaders.options import Limits

RNG = np.random.default_rng(0)
PLAIN = {
    "small": np.arange(7),
    "empty": np.zeros((0, 3), np.int64),
    "sample/start": RNG.integers(-(1 << 40), 1 << 40, 300_001),
    "sample/length": RNG.integers(1, 90, 300_001).astype(np.int32),
    "sorted": np.cumsum(RNG.integers(0, 2, 4_300_003) * (np.arange(4_300_003) % 9000 < 7000)).astype(np.int32),
    "wide": RNG.random((9_000, 3)),
}
NO_ROOM = Limits(staged_bytes=1)


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDATA_LOADERS_STAGING", str(tmp_path / "staging"))
    return tmp_path / "staging"


@pytest.fixture
def saved(tmp_path):
    """In a cache that counts as remote."""
    (tmp_path / "cache").mkdir()
    folder = resolve("cache", pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem()))
    values = PLAIN["sorted"]
    chunked = Chunked("int32", values.shape, lambda: np.array_split(values, [0, 5, 700, 700, 1_000_001]))
    return Cache(folder, Limits()).arrays("key", lambda: ({**PLAIN, "sorted": chunked}, []))


def in_new_process(saved, limits=None):
    return dataclasses.replace(saved, limits=limits or saved.limits).open()


def flip(path, at):
    status = os.stat(path)
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("limits", [None, NO_ROOM], ids=["kept", "no room"])
def test_it_gives_what_numpy_gives(saved, limits):
    arrays, rng = in_new_process(saved, limits), np.random.default_rng(1)
    assert list(arrays) == list(PLAIN) and np.array_equal(arrays["small"], PLAIN["small"])
    for name in ("sample/start", "sample/length", "wide"):
        paged, plain = arrays[name], PLAIN[name]
        assert isinstance(paged, Paged) and (paged.shape, paged.dtype) == (plain.shape, plain.dtype)
        asked = [0, -1, np.int64(170), [3, 1], slice(5, 5), slice(500, 3000), slice(-9, None), slice(None, None, -977)]
        asked += [rng.integers(-len(plain), len(plain), size) for size in (0, 1, 40, (3, 5), 9, 9, 9, 9, 20_000)]
        for at in [*asked, np.arange(len(plain)) % 3 == 0]:
            found = paged[at]
            assert type(found) is type(plain[at]) and found.dtype == plain.dtype and np.array_equal(found, plain[at])
        assert np.array_equal(paged > 0.5, plain > 0.5) and np.array_equal(np.diff(paged), np.diff(plain))
        assert (paged.min(), paged.max(), paged.sum()) == (plain.min(), plain.max(), plain.sum())
        with pytest.raises(IndexError):
            paged[np.array([0, len(plain)])]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_of_a_sorted_array_reads_a_few_pages(saved, side):
    paged, plain = in_new_process(saved)["sorted"], PLAIN["sorted"]
    with metering() as traffic:
        assert np.searchsorted(paged, 123_456, side) == plain.searchsorted(123_456, side)
    assert saved.summary("sorted") == (plain[0], plain[-1], plain.mean())
    assert traffic.bytes <= 4 * 4096
    values = np.concatenate([[-1, 0, plain[-1], plain[-1] + 1], plain[::3584], plain[8000::9000], plain[::901] + 1])
    assert np.array_equal(paged.searchsorted(values, side), plain.searchsorted(values, side))


def test_a_page_is_fetched_once_for_the_node_and_columns_that_go_together_come_together(saved):
    arrays, ids = in_new_process(saved), np.array([5, 100_000, 200_000])
    with metering() as first:
        arrays["sample/start"][ids], arrays["sample/length"][ids]
    assert first.bytes == 6 * 4096
    arrays["sample/start"][ids + 50_000]
    other = in_new_process(saved)
    with metering() as later:
        assert np.array_equal(arrays["sample/length"][ids + 50_000], PLAIN["sample/length"][ids + 50_000])
        assert np.array_equal(other["sample/start"][ids], PLAIN["sample/start"][ids])
    assert later.requests == 0


def test_requests_grow_so_that_an_epoch_takes_few(saved):
    paged = in_new_process(saved)["sample/start"]
    with metering() as traffic:
        for ids in np.random.default_rng(2).integers(0, len(paged), (400, 4)):
            assert np.array_equal(paged[ids], PLAIN["sample/start"][ids])
    assert traffic.requests < 80 and traffic.bytes < 1.2 * paged.nbytes  # It has 586 pages.


@pytest.mark.parametrize("harm", ["flipped", "cut short", "deleted", "full disk"])
def test_harm_to_the_nodes_copy_costs_only_requests(saved, staging, harm, monkeypatch):
    ids, plain = np.arange(0, 300_000, 20_000), PLAIN["sample/start"]
    running = in_new_process(saved)["sample/start"]
    running[ids[:5]]
    (copy,) = staging.glob("*.staged")
    if harm == "flipped":
        flip(copy, 0)
    elif harm == "cut short":
        os.truncate(copy, 0)
    elif harm == "deleted":
        copy.unlink()
    else:
        monkeypatch.setattr(disk, "spare_bytes", lambda folder: 0)
    assert np.array_equal(in_new_process(saved)["sample/start"][ids], plain[ids])
    assert np.array_equal(running[ids], plain[ids])


def test_copies_stay_within_the_budget(saved, staging):
    arrays = in_new_process(saved, Limits(staged_bytes=3_000_000))
    for name in ("sample/start", "sample/length"):
        assert np.array_equal(arrays[name], PLAIN[name])
    assert 2_400_000 < sum(path.stat().st_size for path in staging.glob("*.staged")) <= 3_000_000


@pytest.mark.parametrize("what", ["page", "checksum"])
def test_a_damaged_page_is_named_and_the_others_are_served(saved, tmp_path, what):
    paged, path = in_new_process(saved)["sorted"], tmp_path / "cache" / saved.file.name
    page = saved.contents["arrays"]["sorted"][0] // 4096 + 2000
    flip(path, 4096 * page + 17 if what == "page" else saved.file.size // 4100 * 4096 + 4 * page)
    assert paged[2001 * 1024] == PLAIN["sorted"][2001 * 1024]
    with pytest.raises(rl.LoaderError, match=f"{saved.file.name}: this file of the cache is damaged"):
        paged[2000 * 1024 + 900]
    assert not path.exists()


def test_a_local_file_is_a_plain_map_and_one_on_a_network_disk_is_checked_by_pages(tmp_path, monkeypatch):
    cache = Cache(resolve(tmp_path), Limits())
    saved = cache.arrays("key", lambda: (PLAIN, []))
    assert all(type(array) is np.ndarray and not array.flags.owndata for array in saved.open().values())
    monkeypatch.setattr(maps, "_is_on_network", lambda folder: True)
    flip(Path(saved.file.location.path), saved.contents["arrays"]["wide"][0])
    arrays = cache.arrays("key", None).open()
    assert arrays["sample/start"][77] == PLAIN["sample/start"][77]
    with pytest.raises(rl.LoaderError, match="is damaged"):
        arrays["wide"][0]
