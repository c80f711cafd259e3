"""What a training loop is told: warnings, fillers, its rank and its waiting."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from tests import inputs
from tests.streams import ids, real, run_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def loader(tmp_path):
    return rl.byte_loader(inputs.byte_files(tmp_path / "data", [16 * 53]), 16, 4, engine="inline")


def sorted_corpus(**options):
    corpus = {"text": [[1] * min(3 + at % 40, 9) for at in range(2000)], "label": [at // 1000 for at in range(2000)]}
    buckets = {"bucket_order": "text", "bucket_structure": [8]}
    return rl.sentence_loader(corpus, columns="label", engine="inline", **buckets, **options)


def test_buckets_of_equal_lengths_mix_a_corpus_that_is_sorted_by_label():
    in_order, mixed = sorted_corpus(bucket_ties="order"), sorted_corpus()
    pure = [np.mean([len(batch["label"].unique()) == 1 for batch in each]) for each in (in_order, mixed)]
    assert pure[0] > 0.5 and pure[1] == 0 and sorted(ids(mixed)) == list(range(2000))
    assert mixed.stats()["padding_share"] < 0.05
    with pytest.raises(rl.LoaderError, match="bucket_ties"):
        in_order.load_state_dict(mixed.state_dict())


def test_a_run_with_buckets_in_file_order_goes_on_in_them_also_in_a_mixture():
    def mixture(**options):
        return rl.mix({"a": sorted_corpus(**options), "b": sorted_corpus(seed=1)}, {"a": 1, "b": 1})

    for make in (sorted_corpus, mixture):
        steps, states = run_ranks(make(bucket_ties="order"), 1)
        rest, later = run_ranks(make(), 1, states[4])
        assert ids(real(rest)) == ids(real(steps[5:])) and later == states[5:]
    steps, states = run_ranks(sorted_corpus(bucket_ties="order"), 1)
    with pytest.warns(UserWarning, match="The mixture changes"):
        (alone := rl.mix({"a": sorted_corpus()}, {"a": 1})).load_state_dict(states[4], strict=False)
    assert ids(alone)[:200] == ids(real(steps[5:]))[:200]


def test_sessions_that_drop_last_would_never_show_are_named_once(tmp_path):
    loader = rl.session_loader(inputs.recordings(tmp_path), batch_size=8, engine="inline")
    with pytest.warns(UserWarning, match="the sessions day1, day2 are never seen") as caught:
        loader.with_options(drop_last=True).with_options(seed=1)
    assert len(caught) == 1 and caught[0].filename == __file__


class SomeBad:
    def __init__(self, every):
        self.every = every

    def scan(self, file):
        return 200

    def read(self, file, rows, draws):
        if (rows % self.every == 1).any():
            raise rl.LoaderError("it is bad")
        return {"x": rows}


def test_bad_rows_that_pass_the_first_epoch_pass_them_all(tmp_path):
    verdicts = set()
    for rank in range(4):
        loader = rl.Loader(
            SomeBad(10), inputs.write(tmp_path / "a", ""), 5, on_error="skip", max_errors=5, engine="inline"
        )
        try:
            for _ in range(10):
                list(loader.iter_torch_batches(rank=rank, world_size=4))
            verdicts.add("passed")
        except rl.LoaderError:
            verdicts.add(loader.epoch)
    assert verdicts == {"passed", 0}


def test_map_batches_sees_a_filler_as_not_valid_and_may_return_rows_of_any_length(loader):
    def fn(batch):
        rows = [window[:length] for window, length in zip(batch["source"], batch["position"], strict=True)]
        return {"seen": batch["valid"].copy(), "rows": rows, "lists": [[7] * (at % 2) for at in batch["id"]]}

    last = run_ranks(loader.map_batches(fn), 13)[0][-1]
    assert all(torch.equal(batch["seen"], batch["valid"]) for batch in last) and not last[-1]["seen"].any()
    for k, batch in enumerate(loader.map_batches(fn)):
        source, lengths = loader.batch(k)["source"], loader.batch(k)["position"]
        masked = source * (torch.arange(16) < lengths[:, None])
        assert torch.equal(batch["rows"], masked[:, : lengths.max()]) and torch.equal(batch["rows_lengths"], lengths)
        assert torch.equal(batch["lists"].sum(1).long(), 7 * (batch["id"] % 2))
    with pytest.raises(rl.LoaderError, match="first axis only"):
        loader.map_batches(lambda batch: {"x": [np.ones((1, at + 1)) for at in range(4)]}).batch(0)


def test_many_ids_are_located_and_batches_count_on_past_the_epoch(loader):
    batch = loader.batch(2 * 14 + 3)
    assert torch.equal(batch["source"], loader.batch(3, epoch=2)["source"])
    assert [where["offset"] for where in loader.locate(batch["id"])] == (16 * batch["id"]).tolist()
    assert loader.locate([5]) == [loader.locate(torch.tensor([5]))]


class Mesh:
    def __init__(self, coordinate, **sizes):
        self.mesh_dim_names, self.shape, self.ndim = tuple(sizes), tuple(sizes.values()), len(sizes)
        self.get_coordinate = lambda: coordinate


def test_a_mesh_gives_the_rank_in_its_data_parallel_dimensions_and_does_not_travel(loader):
    grouped = loader.with_options(group=Mesh([1, 3, 0], dp_replicate=2, tp=4, dp_shard=3))
    assert len(grouped) == 3 and torch.equal(next(iter(grouped))["id"], loader.batch(3)["id"])
    with pytest.raises(rl.LoaderError, match="does not travel"):
        iter(pickle.loads(pickle.dumps(grouped)))
    with pytest.raises(rl.LoaderError, match="no data-parallel dimension"):
        loader.iter_torch_batches(group=Mesh([0, 0], x=2, y=2))


def test_stats_say_how_many_cpus_would_keep_the_trainer_fed(loader, monkeypatch):
    clock = {"now": 0.0, "cpu": 0.0}

    def spend(seconds, cpu=0.0):
        clock.update(now=clock["now"] + seconds, cpu=clock["cpu"] + cpu)

    monkeypatch.setattr("time.perf_counter", lambda: clock["now"])
    monkeypatch.setattr("time.process_time", lambda: clock["cpu"])
    calls = itertools.count()
    slow = loader.map_batches(lambda batch: spend(3 if next(calls) else 500, cpu=2) or batch)
    assert slow.stats()["cpus_needed"] is None
    for _ in range(40):
        for _ in slow.iter_torch_batches(rank=0, world_size=2):
            spend(1)
        spend(100)  # validation
    stats = slow.stats()
    assert stats["cpu_seconds_per_batch"] == 2 and stats["cpus_needed"] == pytest.approx(6)
    assert stats["wait_share"] == pytest.approx(0.75, abs=0.01) and stats["wait_seconds"] > 500


def test_valid_mean_leaves_out_rows_and_tokens_that_are_not_valid():
    losses = torch.tensor([[1.0, 3.0], [torch.nan, 9.0], [5.0, 7.0]])
    assert rl.valid_mean(losses, torch.tensor([True, False, True])) == 4
    assert rl.valid_mean(losses, losses < 6) == 3 and rl.valid_mean(losses, torch.zeros(3, dtype=bool)) == 0
    with pytest.raises(ValueError, match="reduction"):
        rl.valid_mean(losses.mean(), torch.ones(3, dtype=bool))
