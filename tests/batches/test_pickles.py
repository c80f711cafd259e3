"""What a loader sends to its workers."""

import pickle

import raydata_loaders as rl
from raydata_loaders.loader import maker_of


def test_a_store_in_buckets_is_sent_without_its_order_and_alike_after_reading(tmp_path):
    count = 20_000
    texts = {"text": ["w " * (1 + at % 9) for at in range(count)]}
    rl.prepare(rl.sentence_loader(texts, max_tokens=400, engine="inline"), tmp_path / "store", shuffle=True)
    loader = rl.sentence_loader(tmp_path / "store", max_tokens=400, engine="inline")
    sent = pickle.dumps(maker_of(loader))
    assert len(sent) < count
    loader.batch(0)
    assert pickle.dumps(maker_of(loader)) == sent
