"""The head on a frozen encoder, against the same tiny model run on one sentence after another."""

import argparse

import pytest
import torch

from jobs import checkpoints, train_head
from tests import inputs
from tests.jobs.conftest import resuming
from tests.streams import by_id

ROWS = [("good " * (1 + n % 5) + "film", 1) if n % 2 else ("a " * (n % 7) + "bad film", 0) for n in range(60)]


def corpus(path, rows):
    return inputs.write(path, "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))


def tiny_model(folder):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "bad", "film", "good"]
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1)


@pytest.mark.cluster
def test_two_workers_learn_from_the_pool_and_report_the_loss_of_one_plain_pass(job, tmp_path, monkeypatch):
    encode, results, fit = tiny_model(tmp_path / "model"), [], train_head.training.fit
    monkeypatch.setattr(train_head.training, "fit", lambda *given, **more: results.append(fit(*given, **more)))
    data = [corpus(tmp_path / "train.csv", ROWS), "--valid", corpus(tmp_path / "valid.csv", ROWS[:13])]
    run = ["--name=run", "--workers=2", "--batch-size=4", "--lr=0.05", "--actors=1"]
    assert job(train_head, *data, "--model", tmp_path / "model", *run) is None

    head, metrics = train_head.Head(16, 2, "label"), results[0].metrics
    head.load_state_dict(
        checkpoints.latest(argparse.Namespace(storage=str(tmp_path / "runs"), name="run")).parts["model"]
    )
    with torch.no_grad():
        alone = [head({"vector": encode(text), "label": torch.tensor([y])})["loss"] for text, y in ROWS[:13]]
    assert (metrics["rows"], metrics["valid_rows"]) == (60, 13)
    assert metrics["valid_loss"] == pytest.approx(torch.cat(alone).mean().item(), abs=1e-4) and metrics["loss"] < 0.5
    assert "another --model" in job(train_head, *data, "--model", f"{tmp_path}/model/.", *run)
    assert "the model cannot be loaded" in job(train_head, *data, "--model", tmp_path / "runs")


def test_an_untrained_encoder_is_the_same_in_each_run_and_at_each_batch_size(job, unlaunched, tmp_path, monkeypatch):
    path = corpus(tmp_path / "train.csv", ROWS)
    for size in (1, 8):
        assert job(train_head, path, "--untrained=1", "--batch-size", size) is None
    one, other = (by_id(train.with_options(engine="inline")) for train, _ in unlaunched)
    torch.testing.assert_close(one, other, atol=1e-5, rtol=0)
    assert torch.stack([row["vector"] for row in one]).std(0).min() > 0.01
    resuming(monkeypatch, unlaunched[1][0], route="dataset", steps={"--untrained": 1})
    assert "another --untrained" in job(train_head, path, "--untrained=2")
