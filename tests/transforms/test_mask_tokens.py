import itertools

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.transforms import MaskTokens
from tests import documents as docs
from tests.streams import assert_same, assert_stream, run_ranks

MASK = 3  # which the tokenizer takes for a special token, as it does all ids below 5
TEXTS = [" ".join(f"w{word % 40}" for word in range(at, 2 * at + 3)) + " <assistant> w1" for at in range(40)]


def masking(**options):
    return MaskTokens(docs.raw_tokenizer(), mask_id=MASK, **options)


def sentences(batch_size=6):
    return rl.sentence_loader({"text": TEXTS}, batch_size=batch_size, tokenizer=docs.raw_tokenizer(), engine="inline")


def assert_share(hits, share):
    """Within four standard errors."""
    assert abs(hits.mean() - share) < 4 * (share * (1 - share) / hits.size) ** 0.5


@pytest.mark.parametrize("share", [0.15, 0.4])
def test_the_shares_are_berts_at_every_place_and_no_draw_follows_another(share):
    ids = np.random.default_rng(0).integers(0, 30_000, (2000, 203))
    transform = MaskTokens(mask_id=30_000, vocab_size=30_000, share=share, seed=0, epoch=0)
    out = transform({"id": np.arange(2000), "input_ids": ids.copy()})
    chosen, changed = out["labels"] != -100, out["input_ids"]
    assert (out["labels"] == ids)[chosen].all() and (changed == ids)[~chosen].all()
    for hits in (chosen, *chosen.T):
        assert_share(hits, share)
    assert_share(chosen[:, 1:] & chosen[:, :-1], share**2)
    assert_share(chosen[1:] & chosen[:-1], share**2)
    assert_share(changed[chosen] == 30_000, 0.8)
    assert_share((changed == ids)[chosen], 0.1)
    assert_share(changed[(changed != ids) & (changed != 30_000)] < 10_000, 1 / 3)


@pytest.mark.parametrize("packing", ["best_fit", "none", None])
@pytest.mark.parametrize("tokenizer", [docs.raw_tokenizer, docs.chat_tokenizer])
def test_padding_and_special_tokens_are_neither_chosen_nor_put_in(packing, tokenizer):
    key = "input_ids" if packing else "text"
    loader = sentences()
    if packing:
        loader = rl.token_loader({"text": TEXTS}, 64, 6, docs.raw_tokenizer(), packing=packing, engine="inline")
    ordinary_padding = loader.map_batches(lambda batch: batch | {key: np.where(batch[key], batch[key], 7)})
    masked = ordinary_padding.map_batches(MaskTokens(tokenizer(), mask_id=MASK, share=1))
    for before, after in zip(loader, masked, strict=True):
        words = before[key] >= 5
        assert torch.equal(after["labels"], before[key].where(words, -100))
        assert ((after[key] >= 5) | (after[key] == MASK))[words].all()
        assert torch.equal(after[key][~words], before[key].where(before[key] > 0, 7)[~words])


def test_a_prompt_is_spared():
    pairs = rl.token_loader({"q": ["ab"], "text": ["cd"]}, 6, 1, prompt="q", packing="none", engine="inline")
    batch = pairs.map_batches(MaskTokens(mask_id=257, vocab_size=256, share=1)).batch(0)
    assert batch["labels"].tolist() == [[-100, -100, 99, 100, -100, -100]]


def labels_by_id(batches):
    rows = (zip(batch["id"].tolist(), batch["labels"], batch["text_lengths"], strict=True) for batch in batches)
    return {sample: labels[:length].tolist() for each in rows for sample, labels, length in each}


@pytest.mark.parametrize("random", [False, True])
def test_masks_are_the_same_at_any_world_size_and_after_a_resume_and_new_in_each_epoch(random):
    def load(batch_size=6):
        return sentences(batch_size).map_batches(masking(), random=random)

    stream = list(load())
    for world_size in (2, 3):
        steps, states = run_ranks(load(), world_size)
        assert_stream(steps, stream)
    same, smaller = load(), load(4)
    for resumed in (same, smaller):
        resumed.load_state_dict(states[0])
    rest = list(same)
    assert 0 < len(rest) < len(stream)
    assert_same(rest, stream[-len(rest) :])
    assert labels_by_id(smaller) == labels_by_id(rest)
    assert labels_by_id(load().iter_torch_batches(epoch=1)) != labels_by_id(stream)


@pytest.mark.parametrize("kind", ["sentences", "prompts", "mixed rows", "mixed batches"])
def test_the_masks_are_the_same_whether_or_not_other_functions_run_too(kind):
    pairs = {"prompt": TEXTS, "text": TEXTS}
    prompts = rl.token_loader(pairs, 96, 6, docs.raw_tokenizer(), prompt="prompt", packing="none", engine="inline")

    def load(finish):
        if kind == "mixed rows":
            return rl.mix({"a": finish(prompts), "b": finish(prompts)}, {"a": 1, "b": 3}, epoch_samples=100)
        if kind == "mixed batches":
            return finish(rl.mix({"a": prompts, "b": prompts.with_options(batch_size=4)}, {"a": 1, "b": 1}))
        return finish(sentences() if kind == "sentences" else prompts)

    alone = load(lambda loader: loader.map_batches(masking()))
    followed = load(lambda loader: loader.map_batches(masking()).map_batches(lambda batch: batch))
    streams = [itertools.islice(each.iter_torch_batches(repeat=True), 40) for each in (alone, followed)]
    assert_same(*([dict(sorted(batch.items())) for batch in stream] for stream in streams))


@pytest.mark.cluster
def test_a_dataset_gets_the_loaders_masks_on_ragged_rows(ray_cluster):
    expected = labels_by_id(sentences().map_batches(masking()))
    rows = rl.read_sentences({"text": TEXTS}, tokenizer=docs.raw_tokenizer())
    assert labels_by_id(rl.dataset_loader(rows.map_batches(masking()), 7)) == expected
    pinned = rows.map_batches(masking(seed=0, epoch=0))
    batches = list(pinned.iter_torch_batches(batch_size=7, collate_fn=rl.collate))
    assert labels_by_id(batches) == expected
    assert all((batch["labels"][batch["text"] == 0] == -100).all() for batch in batches)


def test_what_cannot_be_masked_is_refused():
    with pytest.raises(rl.LoaderError, match="mask_id="):
        MaskTokens(docs.chat_tokenizer())
    with pytest.raises(rl.LoaderError, match="share=15"):
        masking(share=15)
    ids = np.full((2, 30), 9)
    for batch, message in [
        ({"text": np.array(["a", "b"], object)}, "rows of token ids"),
        ({"input_ids": ids, "labels": np.array([0, 1])}, "rename it"),
        ({"input_ids": ids, "labels": ids % 2}, "rename it"),
        ({"input_ids": ids, "cu_seq_lens_q": np.array([0, 60])}, "flatten"),
    ]:
        with pytest.raises(rl.LoaderError, match=message):
            masking(share=1)(batch)
