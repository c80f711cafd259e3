import sys

import pytest
import torch

import raydata_loaders as rl
from jobs import train_gpt
from tests import documents as docs


def test_the_models_loss_is_that_of_a_rows_documents_one_by_one():
    torch.manual_seed(0)
    model, texts = train_gpt.Gpt(257, 32, 64, 2), ["one", "and another", "three"]

    def total(some):
        batch = rl.token_loader({"text": some}, 32, 1, engine="inline").batch(0)
        return model(batch)["loss"].item() * sum(map(len, some))

    assert total(texts) == pytest.approx(sum(total([text]) for text in texts), rel=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_it_learns_and_resumes_on_a_changed_mixture(ray_cluster, tmp_path, monkeypatch):
    paths = [docs.jsonl(tmp_path / f"{seed}.jsonl", docs.texts(count, 20, seed)) for seed, count in enumerate([90, 20])]
    results, fit = [], train_gpt.training.fit
    monkeypatch.setattr(train_gpt.training, "fit", lambda *given, **more: results.append(fit(*given, **more)))
    flags = [paths[0], "--seq-len=32", "--batch-size=4", "--epoch-rows=48", "--width=32", "--layers=1", "--lr=0.02"]
    flags += ["--name=gpt", "--storage", tmp_path / "runs", "--cache-dir", tmp_path / "cache", "--add", "b", paths[1]]
    for more in ([1, "--epochs=1", "--route=dataset"], [3, "--epochs=2", "--new-data", "--workers=1"]):
        monkeypatch.setattr(sys, "argv", list(map(str, ["train_gpt", *flags, *more])))
        train_gpt.main()
    first, second = (result.metrics for result in results)
    assert [(each["epoch"], each["rows"], each["steps"]) for each in (first, second)] == [(0, 48, 6), (1, 48, 12)]
    assert second["loss"] < first["valid_loss"] < first["loss"] and second["valid_loss"] < 3
