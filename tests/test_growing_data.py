"""States and splits when the data changes or grows."""

import copy

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from tests import inputs
from tests.streams import by_id, ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def loader(tmp_path):
    return rl.byte_loader(inputs.byte_files(tmp_path / "data", [16 * 53]), 16, 4, engine="inline")


@pytest.mark.parametrize("recipe", ["bytes", "chess", "sentences", "sessions"])
def test_other_contents_of_the_same_size_are_refused_also_through_a_store(recipe, tmp_path):
    make, load = inputs.RECIPES[recipe]
    state = load(make(tmp_path / "raw"), engine="inline").state_dict()
    path = min((tmp_path / "raw").rglob("*.*"))
    if recipe == "chess":
        torch.save(inputs.shard(9, 77), path)
    elif recipe == "sessions":
        np.save(path, np.load(path)[::-1])
    else:
        head, *lines = path.read_bytes().splitlines(keepends=True) if recipe == "sentences" else (b"", b"x" * 70)
        path.write_bytes(b"".join([head, *lines[::-1]]))
    rl.prepare(changed := load(tmp_path / "raw", engine="inline"), tmp_path / "store")
    for each in (changed, load(tmp_path / "store", engine="inline")):
        with pytest.raises(rl.LoaderError, match="another stream: the files' contents differ"):
            each.load_state_dict(state)


def places(loader):
    return {tuple(where.values()) for where in loader.locate(ids(copy.copy(loader)))}


@pytest.mark.parametrize("by", [None, "file"])
def test_a_stable_split_is_moved_by_neither_new_files_nor_the_seed(by, tmp_path):
    def parts(**options):
        loader = rl.byte_loader(tmp_path, 16, 64, engine="inline", **options)
        return loader.split([0.8, 0.2], by=by)

    inputs.byte_files(tmp_path, [160] * 100)
    train, valid = map(places, parts())
    assert len(train | valid) == 1000 and not train & valid and 100 < len(valid) < 320
    for name in ("a.txt", "part0/f1.txt", "z/z.txt"):
        inputs.write(tmp_path / name, b"x" * 160)
    (tmp_path / "part0" / "f0.txt").unlink()
    later_train, later_valid = map(places, parts(seed=7))
    assert not later_train & valid and not later_valid & train and len(later_train | later_valid) == 1020
    assert places(parts()[0].split([0.5, 0.5], by=by, stable=True)[1]) < later_train
    other = rl.byte_loader(tmp_path, 16, 64, engine="inline").split([0.8, 0.2], by=by, seed=1, stable=True)[1]
    assert places(other) & later_train


def test_a_stable_split_holds_for_speakers_and_for_data_in_memory(tmp_path):
    def speakers(count):
        for number in range(count):
            inputs.clip(tmp_path / f"s{99 - number}" / "a.wav", 0.05)
        loader = rl.audio_loader(tmp_path, 2, engine="inline")
        valid = loader.split([0.5, 0.5], by="speaker", stable=True)[1]
        return {loader.speakers[row["speaker"]] for row in by_id(valid)}

    def rows(count):
        loader = rl.sentence_loader({"text": [[at] for at in range(count)]}, engine="inline")
        return set(ids(loader.split([0.5, 0.5], stable=True)[1]))

    assert speakers(8) == {name for name in speakers(12) if int(name[1:]) > 91}
    assert rows(40) == {row for row in rows(60) if row < 40}


def test_a_stable_split_refuses_counts_and_says_when_a_part_is_empty(loader):
    with pytest.raises(rl.LoaderError, match="fractions"):
        loader.split([50, 3], stable=True)
    with pytest.raises(rl.LoaderError, match="gives part . no file.*another seed="):
        loader.split([0.5, 0.5], by="file", stable=True)


def test_grown_data_goes_on_from_the_top_of_the_epoch_unless_the_split_would_leak(tmp_path):
    def train(paths=tmp_path / "data", **how):
        return rl.byte_loader(paths, 16, 4, engine="inline").split([0.7, 0.3], **how)[0]

    inputs.byte_files(tmp_path / "data")
    stable, unstable = ({**train(stable=each).state_dict(), "epoch": 2, "batches": 3} for each in (True, False))
    (unchanged := train(stable=True)).load_state_dict(stable, strict=False)
    assert unchanged.state_dict()["batches"] == 3
    inputs.write(tmp_path / "data" / "new.txt", b"x" * 160)
    with pytest.raises(rl.LoaderError, match="strict=False"):
        train(stable=True).load_state_dict(stable)
    with pytest.warns(UserWarning, match=r"5 files became 6; \d+ samples became \d+. .* top of epoch 2"):
        (grown := train(stable=True)).load_state_dict(stable, strict=False)
    assert (grown.epoch, len(ids(grown))) == (2, grown.num_samples)
    with pytest.raises(rl.LoaderError, match=r"Use the same data and options\.$"):
        train(stable=False).load_state_dict(unstable)
    with pytest.raises(rl.LoaderError, match="moves samples between the parts"):
        train(stable=False).load_state_dict(unstable, strict=False)
    with pytest.raises(rl.LoaderError, match="seed was"):
        train(stable=True).with_options(seed=1).load_state_dict(stable, strict=False)
    with pytest.raises(rl.LoaderError, match="deepest folder"):
        train(tmp_path, stable=True).load_state_dict(stable, strict=False)


def test_a_split_by_counts_is_exact_and_holds_out_the_same_samples_at_any_shuffle_seed(loader):
    held_out = [sorted(ids(loader.with_options(seed=seed).split([40, 13])[1])) for seed in (0, 1)]
    assert held_out[0] == held_out[1] and len(held_out[0]) == 13


@pytest.mark.parametrize("sizes", [[0.8, 0.2], [40, 13]])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_state_of_a_split_that_is_not_stable_names_the_keyword(sizes, mixed, loader):
    def train(**how):
        part = loader.with_options(seed=3).split(sizes, **how)[0]
        return rl.mix({"only": part}, {"only": 1}) if mixed else part

    state = train(stable=False).state_dict()
    for strict in (True, False):
        with pytest.raises(rl.LoaderError, match="Pass stable=False to split"):
            train().load_state_dict(state, strict=strict)
    train(stable=False).load_state_dict(state)


EDITS = {
    "deleted": [*range(1, 200)],
    "inserted": [900, *range(200)],
    "swapped": [1, 0, *range(2, 200)],
    "deleted and appended": [*range(1, 300)],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("recipe", ["table", "sentences", "tokens"])
def test_a_file_under_a_stable_split_may_grow_at_its_end_and_change_nowhere_else(recipe, edit, tmp_path):
    def parts(rows, **how):
        inputs.write(tmp_path / "a.csv", "x,text\n" + "".join(f"{row},a b\n" for row in rows))
        inputs.write(tmp_path / "b.csv", "x,text\n" + "0,a b\n" * 9)
        if recipe == "tokens":
            return rl.token_loader(tmp_path, 8, 2, engine="inline").split([0.6, 0.4], **how)
        load = rl.table_loader if recipe == "table" else rl.sentence_loader
        return load(tmp_path, 8, columns="x", engine="inline").split([0.6, 0.4], **how)

    state = parts(range(200))[0].state_dict()
    with pytest.warns(UserWarning, match="The stream has changed"):
        parts(range(260))[0].load_state_dict(state, strict=False)
    with pytest.raises(rl.LoaderError, match=r"a\.csv: it has changed since the state was saved"):
        parts(EDITS[edit])[0].load_state_dict(state, strict=False)


def test_a_file_may_change_anywhere_if_the_split_keeps_files_whole(tmp_path):
    def train():
        return rl.byte_loader(tmp_path, 16, 4, engine="inline").split([0.5, 0.5], by="file")[0]

    inputs.byte_files(tmp_path, [160] * 10)
    state = train().state_dict()
    inputs.write(tmp_path / "part0" / "f0.txt", b"x" * 64)
    with pytest.warns(UserWarning, match="The stream has changed"):
        train().load_state_dict(state, strict=False)


def test_grown_data_is_refused_if_a_table_of_ids_moved_and_taken_if_it_only_grew(tmp_path):
    def words(**options):
        return rl.sentence_loader(tmp_path / "text", columns="label", engine="inline", **options)

    def sessions():
        return rl.session_loader(tmp_path / "days", engine="inline")

    inputs.corpus(tmp_path / "text"), inputs.recordings(tmp_path / "days")
    before, days = words(), sessions().state_dict()
    inputs.write(tmp_path / "text" / "new.tsv", "text\tlabel\n" + "fresh\tmeh\n" * 50)
    with pytest.raises(rl.LoaderError, match="ids of its tokens have moved.*vocab="):
        words().load_state_dict(before.state_dict(), strict=False)
    with pytest.raises(rl.LoaderError, match="'label' classes have moved"):
        words(vocab=before.vocab).load_state_dict(before.state_dict(), strict=False)
    with pytest.warns(UserWarning, match="2 'label' classes became 3"):
        words(vocab=before.vocab, labels={"label": ["neg", "pos", "meh"]}).load_state_dict(
            before.state_dict(), strict=False
        )
    np.save(tmp_path / "days" / "day9.npy", np.ones((2, 2, 2)))
    with pytest.warns(UserWarning, match="3 sessions became 4"):
        sessions().load_state_dict(days, strict=False)
    np.save(tmp_path / "days" / "day0.npy", np.ones((2, 2, 2)))
    with pytest.raises(rl.LoaderError, match="sessions have moved"):
        sessions().load_state_dict(days, strict=False)
