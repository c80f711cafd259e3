"""The members of `Loader`, and a user's own `Source`."""

import dataclasses
import io
import itertools
import weakref

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.arrays import narrow
from raydata_loaders.runtime.tensors import widen_tensor
from tests import inputs
from tests.streams import assert_same, assert_stream, by_id, ids, run_ranks, same


@pytest.fixture
def loader(tmp_path):
    return rl.byte_loader(inputs.byte_files(tmp_path / "data"), 16, 4, engine="inline")


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_tensors_are_the_callers_own(recipe, tmp_path):
    make, load = inputs.RECIPES[recipe]
    loader, kept = load(make(tmp_path), engine="inline"), []
    for k, batch in enumerate(loader):
        assert same(batch, loader.batch(k)) and batch["id"].dtype == torch.int64 and batch["valid"].dtype == torch.bool
        kept.append([tensor.fill_(k % 2) for tensor in batch.values()])
    assert all((tensor == k % 2).all() and tensor._version == 1 for k, batch in enumerate(kept) for tensor in batch)


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_another_device_gets_the_same_shapes_and_dtypes(recipe, tmp_path):
    make, load = inputs.RECIPES[recipe]
    loader = load(make(tmp_path), engine="inline")
    for k, batch in enumerate(loader.iter_torch_batches(device="meta")):
        assert [(t.shape, t.dtype, True) for t in loader.batch(k).values()] == [
            (t.shape, t.dtype, t.is_meta) for t in batch.values()
        ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
@pytest.mark.parametrize("scale", [1, 3, "dense"])
def test_widening_with_torch_as_on_a_gpu_is_exact(dtype, scale):
    values = torch.rand(5, 7, 9, generator=torch.Generator().manual_seed(0))
    values = (values * 9 if scale == "dense" else (values < 0.3) * scale).to(dtype)
    column = narrow((values.view(torch.int16) if dtype == torch.bfloat16 else values).numpy(), str(dtype)[6:])
    assert (column.coding.codec == "plain") == (scale == "dense" and dtype != torch.bool)
    wide = widen_tensor(torch.from_numpy(column.values), column.coding)
    assert wide.dtype == dtype and torch.equal(wide, values)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pin_memory_with_no_accelerator_warns_and_works(loader):
    with pytest.warns(UserWarning, match="no accelerator"):
        assert same(next(loader.iter_torch_batches(pin_memory=True)), loader.batch(0))


def test_pin_memory_is_left_out_on_mps(loader, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.warns(UserWarning, match="pin_memory=True does nothing"):
        assert same(next(loader.iter_torch_batches(pin_memory=True)), loader.batch(0))


def test_batches_made_under_inference_mode_can_be_trained_on_later(loader):
    batches = loader.iter_torch_batches(repeat=True)
    for _ in range(20):
        with torch.inference_mode():
            next(batches)
        assert not any(tensor.is_inference() for tensor in next(batches).values())


def test_torchs_default_device_does_not_decide_where_batches_go(loader):
    with torch.device("meta"):
        here, there = next(iter(loader)), next(loader.iter_torch_batches(device="meta"))
    assert same(here, loader.batch(0)) and there["source"].is_meta


def test_rank_and_world_size_come_from_the_environment(loader, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert same(next(iter(loader)), loader.batch(2)) and len(loader) == 3
    monkeypatch.delenv("RANK")
    assert len(loader) == 3  # Lightning asks before it has set RANK.
    with pytest.raises(rl.LoaderError, match="RANK"):
        iter(loader)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, rl.LoaderError, "batch_size=0"),
        ({"batch_size": 2.5}, TypeError, "whole number"),
        ({"shufle": False}, TypeError, "Did you mean 'shuffle'"),
        ({"engine": "spark"}, rl.LoaderError, "'inline'"),
        ({"on_error": "ignore"}, rl.LoaderError, "'skip'"),
        ({"shuffle_run": 0}, rl.LoaderError, "shuffle_run=0"),
        ({"batch_size": 999, "drop_last": True}, rl.LoaderError, "no full batch"),
        ({"limits": {"line_lenght": 1}}, TypeError, "line_length"),
        ({"ray_remote_args": {"num_cpu": 1}}, TypeError, "num_cpus"),
        ({"context_size": 1}, rl.LoaderError, "context_size=1"),
    ],
)
def test_bad_options_are_refused_at_construction(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        rl.byte_loader(
            inputs.byte_files(tmp_path), **{"context_size": 16, "batch_size": 4, "engine": "inline", **options}
        )


def test_bad_arguments_to_members_are_refused_at_the_call(loader):
    calls = [
        lambda: loader.iter_torch_batches(rank=2, world_size=2),
        lambda: loader.iter_torch_batches(world_size=2),
        lambda: loader.iter_torch_batches(epoch=-1),
        lambda: loader.with_options(drop_last=True).iter_torch_batches(rank=0, world_size=99),
        lambda: loader.batch(-1),
        lambda: loader.locate(loader.num_samples),
        lambda: loader.split([0.5, 0.4]),
        lambda: loader.split([0.5, 0.5], by="speaker"),
        lambda: loader.with_options(cache_dir="elsewhere"),
    ]
    for call in calls:
        with pytest.raises(rl.LoaderError):
            call()
    assert not hasattr(loader, "vocab")


def test_splits_are_disjoint_reproducible_and_keep_ids_and_draws(loader):
    whole = by_id(loader.iter_torch_batches(epoch=0))
    parts = loader.split([20, 5, 3])
    assert sorted(sum((ids(part) for part in parts), [])) == list(range(28))
    assert [part.num_samples for part in parts] == [20, 5, 3]
    assert all(same(row, whole[row["id"]]) for row in by_id(parts[1].iter_torch_batches(epoch=0)))
    assert_same(loader.split([20, 5, 3])[0], parts[0].iter_torch_batches(epoch=0))
    assert sorted(ids(parts[0].with_options(seed=5))) == sorted(ids(parts[0]))
    assert sorted(sum(map(ids, parts[0].split([0.5, 0.5])), [])) == sorted(ids(parts[0]))


def test_a_split_by_file_keeps_files_whole(loader):
    parts = loader.split([0.99, 0.01], by="file", stable=False)
    files = [{loader.locate(sample)["file"] for sample in ids(part)} for part in parts]
    assert [len(part) for part in files] == [4, 1] and not files[0] & files[1]


def test_map_batches_gets_writable_final_arrays_and_draws_by_batch(loader):
    def noisy(batch, rng):
        batch["source"] *= 2
        return {"source": batch["source"], "noise": rng.random((len(batch["id"]), 1 + batch["id"][0] % 3))}

    mapped = loader.map_batches(noisy, random=True).map_batches(lambda batch: {**batch, "valid": batch["id"] != 3})
    stream = list(mapped)
    assert all(torch.equal(batch["source"], loader.batch(k)["source"] * 2) for k, batch in enumerate(stream))
    assert len({float(batch["noise"][0, 0]) for batch in stream + list(mapped)}) == 2 * len(stream)
    assert sorted(ids(stream)) == [sample for sample in range(28) if sample != 3]
    assert_stream(run_ranks(mapped, 3, epoch=0)[0], stream)


def test_mapped_batches_may_differ_in_keys_and_a_reused_buffer_does_no_harm(loader):
    buffer = np.zeros(4, np.int64)

    def odd(batch):
        buffer[:] = batch["id"]
        return {"copy": buffer, f"key{batch['id'][0] % 2}": buffer}

    for batch in loader.map_batches(odd):
        assert torch.equal(batch["copy"], batch["id"]) and f"key{batch['id'][0] % 2}" in batch


@pytest.mark.parametrize("fn", [lambda b: None, lambda b: {"x": b["id"][:1]}, lambda b: {"id": b["id"][::-1]}])
def test_map_batches_must_keep_the_rows(fn, loader):
    with pytest.raises(rl.LoaderError, match="map_batches"):
        list(loader.map_batches(fn))


def test_a_source_gets_padding_budgets_and_stats(tmp_path):
    inputs.write(tmp_path / "a.num", "1 2 3\n4\n")
    inputs.write(tmp_path / "b.num", "5 6\n")
    loader = rl.Loader(inputs.Numbers(), tmp_path, 3, shuffle=False, engine="inline")
    (batch,) = loader
    assert batch["values"].tolist() == [[1, 2, 3], [4, 0, 0], [5, 6, 0]] and batch["values_lengths"].tolist() == [
        3,
        1,
        2,
    ]
    assert loader.locate(batch["id"][2]) == {"file": str(tmp_path / "b.num"), "row": 0}
    assert loader.stats()["padding_share"] == pytest.approx(1 / 3) and loader.stats()["samples_delivered"] == 3
    assert all(b["values"].numel() <= 4 for b in rl.Loader(inputs.Numbers(), tmp_path, max_tokens=4, engine="inline"))


def test_data_found_bad_by_the_scan_gets_no_id_and_later_keeps_a_zeroed_row(tmp_path):
    inputs.write(tmp_path / "a.num", "junk\n")
    inputs.write(tmp_path / "b.num", "1\n2\nbad\n4\n")
    loader = rl.Loader(inputs.Numbers(), tmp_path, 4, shuffle=False, on_error="skip", max_errors=2, engine="inline")
    for _ in range(3):
        (batch,) = loader
        assert batch["first"].tolist() == [1, 2, 0, 4] and batch["valid"].tolist() == [True, True, False, True]
    assert loader.stats()["skipped"] == [
        {"id": None, "file": str(tmp_path / "a.num"), "place": "", "reason": "it is junk"},
        {"id": 2, "file": str(tmp_path / "b.num"), "place": "row 2", "reason": "the line is bad"},
    ]
    with pytest.raises(rl.LoaderError, match="max_errors=1"):
        list(loader.with_options(max_errors=1))
    with pytest.raises(rl.LoaderError, match=r'a.num: it is junk.*on_error="skip"'):
        rl.Loader(inputs.Numbers(), tmp_path, 4, engine="inline")


def test_the_batches_before_a_bad_one_are_delivered(tmp_path):
    inputs.write(tmp_path / "a.num", "1\n" * 57 + "bad\n" + "1\n" * 40)
    loader, seen = rl.Loader(inputs.Numbers(), tmp_path, 2, shuffle=False, engine="inline"), []
    with pytest.raises(rl.LoaderError, match="a.num, row 57"):
        seen.extend(loader)
    assert len(seen) == loader.state_dict()["batches"] == 28


def test_an_error_that_does_not_come_again_is_still_raised(loader):
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        list(loader.map_batches(lambda batch: {"x": batch["id"] * (1 // (next(calls) - 4))}))


@dataclasses.dataclass(slots=True)
class Pieces:
    """It closes the file, and would lose a row that it was asked for twice."""

    width: int

    def scan(self, file):
        return int(io.TextIOWrapper(file).read()) // self.width

    def read(self, file, rows, draws):
        with file:
            by_row = dict(zip(rows, draws, strict=True))
        return {"draw": np.array([by_row[row] for row in rows])}


def test_an_ordinary_source_is_rescanned_when_its_settings_change_and_its_errors_name_the_file(tmp_path):
    path = inputs.write(tmp_path / "a", "60")
    coarse, fine = (rl.Loader(Pieces(width), path, 5, engine="inline") for width in (4, 2))
    assert (coarse.num_samples, fine.num_samples) == (15, 30)
    expected = [coarse.batch(k, epoch) for epoch in range(9) for k in range(3)]
    assert_same(itertools.islice(coarse.iter_torch_batches(repeat=True), 27), expected)
    with pytest.raises(ValueError) as caught:
        rl.Loader(Pieces(2), inputs.write(path, "sixty"), 5, engine="inline")
    assert str(path) in caught.value.__notes__[0]


def test_the_loader_keeps_no_batch_that_it_has_handed_out(tmp_path):
    batches = rl.byte_loader(inputs.byte_files(tmp_path, [4000]), 16, 4, engine="inline").iter_torch_batches()
    earlier = []
    for _ in range(40):
        latest = [weakref.ref(tensor) for tensor in next(batches).values()]
        assert all(tensor() is None for tensor in earlier)
        earlier = latest


class Buffered:
    """Each byte is a sample, and 0 a bad one. All that it returns are views of one buffer."""

    def __init__(self):
        self._buffer = np.zeros(8, np.uint8)

    def scan(self, file):
        return file.seek(0, 2)

    def read(self, file, rows, draws):
        values = self._buffer[: len(rows)]
        values[:] = np.frombuffer(file.read(), np.uint8)[rows]
        if not values.all():
            raise rl.LoaderError("it is 0")
        return {"plain": values, "listed": list(values[:, None])}


def test_a_source_may_use_its_buffers_again(tmp_path):
    (tmp_path / "a").write_bytes(bytes([1, 2]))
    (tmp_path / "b").write_bytes(bytes([3, 4, 0, 5]))
    (batch,) = rl.Loader(Buffered(), tmp_path, 6, shuffle=False, on_error="skip", engine="inline")
    assert batch["plain"].tolist() == batch["listed"][:, 0].tolist() == [1, 2, 3, 4, 0, 5]


@pytest.mark.parametrize("found", [[0.4, 1.5], [1, -1], -1, None])
def test_a_source_must_give_its_count_or_its_lengths_as_whole_numbers(found, tmp_path):
    class Wrong(Buffered):
        def scan(self, file):
            return found

    (tmp_path / "a").write_bytes(bytes([1, 2]))
    with pytest.raises(rl.LoaderError, match="a: Wrong.scan returned .* whole numbers"):
        rl.Loader(Wrong(), tmp_path, 2, engine="inline")
