"""Checksums of pieces, `verify`, and upgrading a store of version 1."""

import json
import shutil

import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.cli.main import main
from raydata_loaders.index.index import NO_CHECKSUM
from raydata_loaders.loader import maker_of
from tests import inputs
from tests.streams import assert_same
from tests.test_stored import V1, cases


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


@pytest.fixture
def store(tmp_path):
    rows = {"x": torch.randn(60, 1024), "y": torch.arange(60), "z": torch.randn(60, 40)}
    torch.save(rows, tmp_path / "a.pt")
    rl.prepare(rl.chess_loader(tmp_path / "a.pt", 1, engine="inline"), tmp_path / "store", shard_bytes=100_000)
    return tmp_path / "store", rows


def served(folder, rows):
    """The rows that are served, which must be right, and the errors for the others."""
    loader, errors = rl.chess_loader(folder, 1, shuffle=False, engine="inline"), []
    for k in range(60):
        try:
            assert all(torch.equal(loader.batch(k)[key][0], rows[key][k]) for key in rows)
        except rl.LoaderError as error:
            errors.append(str(error))
    return 60 - len(errors), errors


def test_a_flipped_bit_costs_its_own_row_and_verify_and_prepare_find_it(store, tmp_path, capsys):
    folder, rows = store
    main(["verify", str(folder)])
    assert "all 3 shards are sound" in capsys.readouterr().out
    flip(shard := min(folder.rglob("*.arrow")), 30_000)
    count, (error,) = served(folder, rows)
    assert count == 59 and shard.name in error and "Run prepare again" in error
    with pytest.raises(SystemExit, match=f"{shard.name}: it is damaged"):
        main(["verify", str(folder)])
    again = rl.prepare(rl.chess_loader(tmp_path / "a.pt", 1, engine="inline"), folder, shard_bytes=100_000)
    assert again["written"] == 1 and served(folder, rows)[0] == 60


def test_sound_shards_that_changed_places_are_not_served(store):
    folder, rows = store
    one, other = sorted(folder.rglob("*.arrow"))[:2]
    one.rename(folder / "spare"), other.rename(one), (folder / "spare").rename(other)
    assert served(folder, rows)[0] == 20


def test_damage_to_rows_that_were_served_before_is_noticed(store):
    folder, _ = store
    loader = rl.chess_loader(folder, 60, engine="inline")
    list(loader)
    flip(shard := min(folder.rglob("*.arrow")), 30_000)
    with pytest.raises(rl.LoaderError, match=shard.name):
        loader.batch(0)


def test_a_damaged_or_missing_index_is_named(tmp_path):
    rl.prepare(rl.sentence_loader(inputs.corpus(tmp_path / "raw"), engine="inline"), folder := tmp_path / "store")
    (index,) = (folder / "index").iterdir()
    for spoil in (lambda: flip(index, -3), index.unlink):
        spoil()
        with pytest.raises(rl.LoaderError, match=f"{index.name}: the store's index is missing or damaged"):
            rl.sentence_loader(folder, engine="inline")
        with pytest.raises(SystemExit, match=index.name):
            main(["verify", str(folder)])


@pytest.mark.parametrize("case", cases(V1), ids=lambda case: case["store"])
def test_prepare_upgrades_a_store_in_place_and_its_states_still_resume(case, tmp_path):
    folder = shutil.copytree(V1 / case["store"], tmp_path / "store")
    main(["verify", str(folder)])

    def resumed(path):
        loader = getattr(rl, case["recipe"])(path, engine="inline", **case["options"])
        loader = loader.split(case["split"], stable=False)[0] if case["split"] else loader
        loader.load_state_dict(case["state"])
        return loader

    main(["prepare", str(folder), str(folder), "--engine=inline"])
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["version"] == 3 and len(list(folder.rglob("*.arrow"))) == len(manifest["shards"])
    assert_same(resumed(folder), resumed(V1 / case["store"]))


@pytest.mark.parametrize("case", cases(V1), ids=lambda case: case["store"])
def test_a_shards_checksum_is_not_taken_for_that_of_an_input(case):
    loader = getattr(rl, case["recipe"])(V1 / case["store"], engine="inline", **case["options"])
    assert set(maker_of(loader).batches.catalog.index.arrays["file_checksums"]) == {NO_CHECKSUM}
