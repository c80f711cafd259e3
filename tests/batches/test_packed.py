"""Packed rows: the guarantees, both forms under a real model, splits, stores and mixtures."""

import copy
import json
import pickle
import random

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.batches import packed_mixture
from raydata_loaders.loader import maker_of
from raydata_loaders.plan.ranks import Steps
from raydata_loaders.runtime.tensors import widen_tensor
from tests import documents as docs
from tests import s3
from tests.conftest import ROOT
from tests.streams import assert_same, assert_stream, ids, real, run_ranks, same

PACKINGS = ["best_fit", "concat"]
TEXTS = docs.texts(60, 40)


def load(paths, seq_len=16, batch_size=4, **options):
    return rl.token_loader(paths, seq_len, batch_size, **{"engine": "inline", **options})


@pytest.fixture
def corpus(tmp_path):
    docs.jsonl(tmp_path / "data" / "a.jsonl", TEXTS[:25])
    return docs.jsonl(tmp_path / "data" / "b.jsonl", TEXTS[25:]).parent


def rows(batches):
    """The valid rows of padded batches."""
    return [row for batch in batches for row in batch["input_ids"][batch["valid"]].tolist()]


def plain(batches):
    return [{key: torch.as_tensor(value) for key, value in batch.items()} for batch in batches]


def assert_tokens(steps, stream):
    """The slices of a flattened batch are flattened too, so only their tokens add up to it."""
    steps = list(map(plain, steps))
    if "cu_seq_lens_q" not in stream[0]:
        return assert_stream(steps, stream)
    before = real(steps[:-1])
    assert all(map(same, before, stream))
    for key in ("id", "input_ids", "labels", "position_ids"):
        assert torch.equal(*(torch.cat([batch[key] for batch in each], dim=-1) for each in (real(steps), stream)))
    for batch in real(steps[-1:]):
        starts = (batch["position_ids"][0] == 0).nonzero().flatten().tolist()
        assert batch["cu_seq_lens_q"].tolist() == [*starts, batch["input_ids"].shape[1]]


@pytest.mark.parametrize("trial", range(6))
@pytest.mark.parametrize("packing", PACKINGS)
def test_every_token_comes_once_on_any_world_size_and_a_resume_from_every_step_agrees(packing, trial, tmp_path):
    rng = random.Random(f"{packing}{trial}")
    texts = docs.texts(rng.choice([1, 3, 12, 25]), rng.choice([3, 20]), trial)
    options = {"packing": packing, "seed": rng.randrange(99), "shuffle": rng.random() < 0.8}
    arguments = (docs.jsonl(tmp_path / "a.jsonl", texts), rng.choice([5, 12, 32]), rng.choice([1, 2, 5]))
    for epoch in (0, 3):
        assert docs.documents(load(*arguments, **options), epoch) == docs.as_bytes(texts)
    loader = load(*arguments, flatten=trial % 3 == 2, **options)
    stream = plain(loader.with_options().iter_torch_batches(epoch=3))
    assert sorted(ids(stream)) == list(range(loader.num_samples))
    assert len(stream) == len(loader) == len(list(loader.with_options().iter_torch_batches(epoch=8)))
    assert_same(plain(loader.batch(k, epoch=3) for k in range(len(stream))), stream)
    for world_size in (2, 5):
        steps, states = run_ranks(loader, world_size, epoch=3)
        assert len(steps) == -(-len(stream) // world_size)
        assert_tokens(steps, stream)
        assert all((batch["labels"] == -100).all() for step in steps for batch in step if not batch["valid"].any())
        for taken, state in enumerate(states[:-1], 1):
            rest = run_ranks(loader, rng.choice([1, 3, 4]), json.loads(json.dumps(state)))[0]
            assert_tokens(rest, stream[taken * world_size :])


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_resume_at_another_batch_size_goes_on_at_the_same_row(packing, corpus):
    loader = load(corpus, packing=packing)
    whole, state = rows(copy.copy(loader)), run_ranks(loader, 2)[1][1]
    larger = load(corpus, batch_size=7, packing=packing)
    assert rows(real(run_ranks(larger, 3, state)[0])) == whole[16:]
    assert len(pickle.dumps(larger)) < 8000
    for other, differs in ((load(corpus, 17, packing=packing), "seq_len"), (load(corpus, eos=0), "eos")):
        with pytest.raises(rl.LoaderError, match=f"{differs} was"):
            other.load_state_dict(state)


@pytest.mark.parametrize("largest", [300, 65_435, 65_436, 65_535, (1 << 31) - 1])
def test_the_largest_ids_arrive_whole_on_the_host_and_by_the_path_of_a_device(largest):
    lists = [[1, largest, 0], [largest] * 14, [2, 3]]
    loader = load({"text": lists}, 11)
    assert docs.documents(loader) == lists
    (stack,) = maker_of(loader).make(Steps.one(0, 0)).stacks
    moved = {key: widen_tensor(torch.from_numpy(it.values), it.coding) for key, it in stack.columns.items()}
    assert_same([moved], [loader.batch(0)])


def test_stats_count_tokens_documents_cuts_padding_and_dropped_rows(corpus):
    loader, lengths = load(corpus), list(map(len, docs.as_bytes(TEXTS)))
    list(loader)
    stats = loader.stats()
    assert (stats["documents"], stats["tokens"], stats["files"]) == (60, sum(lengths), 2)
    assert stats["counts"] == {"cut_documents": sum(length > 16 for length in lengths)}
    assert stats["padding_share"] == pytest.approx(1 - sum(lengths) / (16 * loader.num_samples))
    assert loader.with_options(drop_last=True, batch_size=7).stats()["dropped"] == loader.num_samples % 7
    with pytest.raises(rl.LoaderError, match="There is no row"):
        loader.locate(loader.num_samples)


@pytest.mark.parametrize("seq_len", [16, 1 << 15, 70_000])
def test_the_flattened_form_is_what_transformers_collates_from_the_same_pieces(seq_len):
    from transformers import DataCollatorWithFlattening

    texts = [*TEXTS[:20], "x" * (2 * seq_len + 3)]
    loader, whole = load({"text": texts}, seq_len, 3, flatten=True), docs.as_bytes(texts)
    assert docs.documents(load({"text": texts}, seq_len, 3)) == whole
    mapped = loader.map_batches(lambda batch: batch)
    for batch, through_a_map in zip(loader, mapped, strict=True):
        located = [piece for row in batch["id"].tolist() for piece in loader.locate(row)["documents"]]
        given = [{"input_ids": whole[it["document"]][it["skip"] :][: it["stop"] - it["start"]]} for it in located]
        expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(given)
        for found in (batch, through_a_map):
            assert found.keys() == {*expected, "id", "valid"} and type(found["max_length_q"]) is int
            torch.testing.assert_close({key: found[key] for key in expected}, expected)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("prompts", [False, True])
def test_a_models_loss_on_a_packed_batch_is_that_of_its_documents_one_by_one(prompts, flatten):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, initializer_range=0.5, **sizes)).eval()
    asked, answers = docs.texts(9, 5, 1) if prompts else [""] * 9, docs.texts(9, 12, 2)
    loader = load({"q": asked, "text": answers}, 40, 9, prompt="q" if prompts else None, flatten=flatten)
    total = count = 0
    for question, answer in zip(asked, answers, strict=True):
        tokens = torch.tensor(docs.as_bytes([question + answer]))
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(question.encode()), -100)
        labelled = int((labels[:, 1:] != -100).sum())
        total, count = total + model(tokens, labels=labels).loss.item() * labelled, count + labelled
    (batch,) = ({key: value for key, value in batch.items() if key not in ("id", "valid")} for batch in loader)
    assert 1 < loader.num_samples < 9 and (batch["labels"] != -100).sum() == count
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(total / count, rel=1e-5)
    # With a cache the documents see each other, so the test can tell.
    assert model(**batch, use_cache=True).loss.item() != pytest.approx(total / count, rel=1e-4)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("how", [{}, {"stable": False}, {"by": "file", "stable": False}])
def test_a_split_divides_whole_documents(how, packing, corpus):
    parts = [docs.documents(part) for part in load(corpus, packing=packing).split([0.5, 0.5], **how)]
    assert sorted(parts[0] + parts[1]) == sorted(docs.as_bytes(TEXTS))
    assert not how or sorted(map(len, parts)) == ([25, 35] if "by" in how else [30, 30])


def test_with_new_files_a_stable_split_keeps_its_documents_and_a_loose_resume_goes_on(corpus):
    train, valid = load(corpus).split([0.7, 0.3], stable=True)
    held_out, state = docs.documents(valid), run_ranks(train, 1, epoch=2)[1][0]
    docs.jsonl(corpus / "0.jsonl", ["new"] * 20)
    train, valid = load(corpus).split([0.7, 0.3], stable=True)
    assert [each for each in docs.documents(valid) if each != [*b"new", 256]] == held_out
    with pytest.raises(rl.LoaderError, match="strict=False"):
        train.load_state_dict(state)
    with pytest.warns(UserWarning, match="2 files became 3"):
        train.load_state_dict(state, strict=False)
    assert train.epoch == 2


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", ["texts", "prompts", "token files"])
def test_a_store_gives_the_stream_of_its_files_at_any_row_length(kind, shuffle, corpus, tmp_path):
    options = {"texts": {}, "prompts": {"prompt": "q"}, "token files": {}}[kind]
    if kind == "prompts":
        corpus = docs.jsonl(tmp_path / "p.jsonl", [{"q": text[:3], "text": text[:9]} for text in TEXTS])
    if kind == "token files":
        docs.megatron(tmp_path / "bins" / "a.bin", docs.ended([3, 50, 9]))
        corpus = docs.megatron(tmp_path / "bins" / "b.bin", docs.ended(range(1, 40))).parent
    assert rl.prepare(load(corpus, 32, **options), tmp_path / "store", shuffle=shuffle, shard_bytes=500)["shards"] > 1
    for more in ({"seq_len": 32}, {"seq_len": 50, "packing": "best_fit" if options else "concat"}):
        raw, stored = load(corpus, **options, **more), load(tmp_path / "store", shuffle_run=1, **more)
        assert stored.state_dict() == raw.state_dict()
        assert_same(stored, raw)
        for one, other in zip(raw.locate(1)["documents"], stored.locate(1)["documents"], strict=True):
            assert one.pop("file").endswith(other.pop("file")) and one == other
    assert_same(stored.split([0.5, 0.5], stable=True)[1], raw.split([0.5, 0.5], stable=True)[1])
    with pytest.raises(rl.LoaderError, match="prepared with .*eos=None, not 7"):
        load(tmp_path / "store", eos=7)


def test_runs_of_a_shuffled_store_keep_every_token_and_runs_of_best_fit_get_a_notice(corpus, tmp_path):
    rl.prepare(load(corpus), tmp_path / "store", shuffle=True)
    runs = load(tmp_path / "store", packing="concat", shuffle_run=4)
    assert docs.documents(runs) == docs.as_bytes(TEXTS)
    order = [piece["document"] for row in range(20) for piece in runs.locate(row)["documents"]]
    assert order != sorted(order)
    assert sorted(sum(map(docs.documents, runs.split([0.5, 0.5])), [])) == sorted(docs.as_bytes(TEXTS))
    with pytest.warns(UserWarning, match='Pass packing="concat"'):
        load(corpus, 64, shuffle_run=4)


def test_a_mixture_has_each_loaders_rows_and_refuses_ids_that_mean_two_things(corpus, tmp_path):
    bins = load(docs.megatron(tmp_path / "a.bin", docs.ended(range(2, 30)), "int32"), seed=1)
    mixed = rl.mix({"text": load(corpus), "bins": bins}, {"text": 1, "bins": 1}, epoch_samples=4 * bins.num_samples)
    drawn = [row for batch in mixed for row in batch["input_ids"][batch["dataset"] == 1].tolist()]
    assert drawn == rows(bins) + rows(bins) and mixed.stats()["mixed"] == "rows"
    for other in ({"tokenizer": docs.raw_tokenizer()}, {"eos": 0}):
        with pytest.raises(rl.LoaderError, match="number their tokens differently"):
            rl.mix({"bytes": load(corpus), "other": load(corpus, **other)}, {"bytes": 1, "other": 1})


@pytest.mark.parametrize("kind", ["texts", "prompts", "files"])
def test_a_mixture_built_in_one_go_is_that_of_each_dataset_built_apart(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_loaders.kinds.tokens.scan.LONGEST", 7)
    loaders = {}
    for seed, count in enumerate([3, 30, 11]):
        texts = docs.texts(count, 4 if kind == "prompts" else 40, seed)
        if kind == "files":
            paths = docs.megatron(tmp_path / f"{seed}.bin", docs.as_bytes(texts))
        else:
            paths = {"text": texts, "q": ["ab"] * count}
        more = {"prompt": "q"} if kind == "prompts" else {"packing": PACKINGS[seed % 2]}
        loaders[str(seed)] = load(paths, seed=seed, **more)
    weights = {"0": 2, "1": 3, "2": 1}
    mixed = rl.mix(loaders, weights)
    apart = rl.mix({name: loader.map_batches(lambda batch: batch) for name, loader in loaders.items()}, weights)
    assert packed_mixture.alike(maker_of(mixed).batches.members)
    for rank in range(3):
        assert_same(*(each.iter_torch_batches(epoch=2, rank=rank, world_size=3) for each in (mixed, apart)))
    assert mixed.stats()["padding_share"] == apart.stats()["padding_share"]


def test_in_a_mixture_a_bad_id_spoils_only_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_loaders.kinds.tokens.file_scan.PROBED_TOKENS", 2)
    options = {"tokenizer": docs.raw_tokenizer(), "on_error": "skip"}
    good, bad = docs.ended([16] * 2), [*docs.ended([16]), [5, 999, 6]]
    loaders = {
        name: load(docs.megatron(tmp_path / f"{name}.bin", it), **options)
        for name, it in zip("ab", (good, bad), strict=True)
    }
    mixed = rl.mix(loaders, {"a": 1, "b": 1})
    assert sum(batch["valid"].sum() for batch in mixed) == 3
    assert [item["dataset"] for item in mixed.stats()["skipped"]] == ["b"]


def test_on_s3_the_stream_is_the_local_one_and_a_batch_fetches_only_its_rows(corpus, tmp_path):
    tokens = docs.ended([700] * 600)
    docs.megatron(tmp_path / "indexed" / "a.bin", tokens)
    np.save(tmp_path / "data" / "ended.npy", np.array(docs.flat(tokens), np.uint16))
    cases = {"data/*.jsonl": {}, "data/ended.npy": {"eos": 0}, "indexed/a.bin": {"packing": "concat"}}
    with s3.serve() as bucket:
        bucket.upload(tmp_path, "raw")
        remote = {"cache_dir": bucket.uri("cache"), "limits": {"staged_bytes": 1}}
        for name, options in cases.items():
            local, loader = (
                load(tmp_path / name, 1024, **options),
                load(bucket.uri(f"raw/{name}"), 1024, **options, **remote),
            )
            assert loader.stats()["access"] == "ranged" and loader.state_dict() == local.state_dict()
            bucket.log.clear()
            assert_same([loader.batch(0, 1)], [local.batch(0, 1)])
            assert bucket.fetched("raw") < 40_000
        rl.prepare(loader, bucket.uri("store"))
        assert_same([load(bucket.uri("store"), 1024, packing="concat").batch(7)], [local.batch(7)])


STORED = ROOT / "tests/stored/v2/tokens"


@pytest.mark.parametrize("case", json.loads((STORED / "cases.json").read_text()), ids=lambda case: case["path"])
def test_a_stored_state_resumes_at_the_same_rows(case):
    loader = load(STORED / case["path"], **case["options"])
    loader = loader.split(**{"stable": False, **case["split"]})[0] if case["split"] else loader
    loader.load_state_dict(case["state"])
    assert {key: value.tolist() for key, value in next(iter(loader)).items()} == case["batch"]


def test_on_ray_the_stream_is_the_inline_one_and_a_dataset_has_its_rows(ray_cluster, tmp_path):
    texts = [f"w{at % 40} " * (1 + at % 9) for at in range(50)]
    path, tokenizer = (
        docs.jsonl(tmp_path / "a.jsonl", [{"q": "w1", "text": text} for text in texts]),
        docs.raw_tokenizer(),
    )
    options = {"tokenizer": tokenizer, "prompt": "q"}
    assert_same(*(plain(load(path, flatten=True, engine=engine, **options)) for engine in ("ray", "inline")))
    train = load(path, seed=3, **options).split([0.8, 0.2])[0]
    dataset = rl.read_tokens(path, 16, subset=train, shuffle=True, seed=3, epoch=2, narrow=True, **options)
    (batch,) = dataset.iter_torch_batches(batch_size=100, collate_fn=rl.collate)
    expected = train.with_options(batch_size=100).batch(0, epoch=2)
    for key in ("input_ids", "labels", "position_ids"):
        assert torch.equal(batch[key][batch["id"].argsort()], expected[key][expected["id"].argsort()])
    found = sorted(rl.read_tokens(path, **options).take_all(), key=lambda row: row["id"])
    assert [list(row["input_ids"]) for row in found] == [docs.ids_of(f"<s> w1 {text} </s>") for text in texts]
    assert list(found[1]["label_mask"]) == [False, False, True, True, True]


def test_without_packing_each_document_has_rows_of_its_own_and_a_mask(corpus, tmp_path):
    pieces = [ids[at : at + 16] for ids in docs.as_bytes(TEXTS) for at in range(0, len(ids), 16)]
    loader = load(corpus, packing="none")
    rl.prepare(loader, tmp_path / "store", shuffle=True)
    halves = dict(zip("ab", loader.split([0.5, 0.5]), strict=True))
    mixed = rl.mix(halves, {name: half.num_samples for name, half in halves.items()})
    for each in (loader, load(tmp_path / "store", packing="none", shuffle_run=2), mixed):
        found = []
        for batch in each:
            assert batch.keys() - {"dataset"} == {"input_ids", "labels", "attention_mask", "id", "valid"}
            for tokens, labels, mask in zip(
                *(batch[key].tolist() for key in ("input_ids", "labels", "attention_mask")), strict=True
            ):
                spare = mask.count(0)
                found.append(tokens[: 16 - spare])
                assert mask == [1] * (16 - spare) + [0] * spare
                assert labels == [-100, *found[-1][1:], *[-100] * spare]
        assert sorted(found) == sorted(pieces)
    assert_stream(run_ranks(loader.with_options(), 3)[0], list(loader.with_options()))
    with pytest.raises(rl.LoaderError, match="Drop one"):
        load(corpus, packing="none", flatten=True)


def test_without_packing_a_prompt_has_no_labels_and_is_never_cut():
    pairs = {"prompt": ["ab", "abcdefgh", "a"], "text": ["c", "i", "bc"]}
    batch = load(pairs, 5, prompt="prompt", packing="none", shuffle=False, on_error="skip").batch(0)
    assert batch["labels"].tolist() == [[-100, -100, 99, 256, -100], [-100, 98, 99, 256, -100]]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_row_that_a_map_clears_in_a_flat_batch_loses_its_labels_and_no_other_does(mixed, corpus):
    def clear_the_first(batch):
        return {**batch, "valid": np.arange(len(batch["id"])) > 0}

    flat = load(corpus, flatten=True, packing="concat")
    loader = rl.mix({"only": flat}, {"only": 1}) if mixed else flat
    for before, after in zip(list(loader), loader.map_batches(clear_the_first), strict=True):
        length = flat.locate(int(before["id"][0]))["documents"][-1]["stop"]
        before["labels"][0, :length] = -100
        assert torch.equal(after["labels"], before["labels"])
    if mixed:
        with pytest.raises(rl.LoaderError, match="Clear it in that map"):
            list(rl.mix({"only": flat.map_batches(lambda batch: batch)}, {"only": 1}).map_batches(clear_the_first))
