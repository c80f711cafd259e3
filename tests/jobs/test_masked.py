import pytest
import torch
import transformers

import raydata_loaders as rl
from jobs import train_masked
from tests import documents as docs

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
TEXTS = [" ".join("abc"[at % 3] * (4 + at % 9)) for at in range(80)]


@pytest.fixture
def published(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def masked_batch(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    loader = rl.token_loader({"text": TEXTS}, 16, 80, tokenizer, eos="[SEP]", packing="none", engine="inline")
    return loader.map_batches(rl.transforms.MaskTokens(tokenizer)).batch(0)


def own_loss(folder, batch):
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    return model(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss.item()


def test_the_reported_loss_is_the_models_own(published):
    batch, model = masked_batch(published), train_masked.Masked(published).eval()
    means = {name: values.double().mean().item() for name, values in model(batch).items()}
    assert model.summarise(means)["loss"] == pytest.approx(own_loss(published, batch))


@pytest.mark.cluster
@pytest.mark.filterwarnings("ignore")
def test_it_saves_a_model_that_has_learned(job, published, tmp_path):
    data = docs.jsonl(tmp_path / "texts.jsonl", TEXTS)
    flags = [data, "--model", published, "--seq-len=16", "--batch-size=8", "--lr=0.02", "--out", tmp_path / "tuned"]
    assert "at most 16" in job(train_masked, *flags, "--seq-len=17")
    assert job(train_masked, *flags) is None
    batch = masked_batch(tmp_path / "tuned")
    assert own_loss(tmp_path / "tuned", batch) < 0.6 * own_loss(published, batch)
