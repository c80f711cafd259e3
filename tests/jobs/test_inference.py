"""The jobs that embed texts and transcribe clips, against the same small models run on one sample after another."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from jobs import embed_texts, transcribe
from tests import inputs, speech

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Inline, as the job that embeds speakers has the same pool. It gives the rows, and what the job printed."""

    def run(job, data, *more):
        arguments = [data, tmp_path / "out", "--model", tmp_path / "model", "--set", "engine=inline", *more]
        monkeypatch.setattr(sys, "argv", ["job", *map(str, arguments)])
        job.main()
        return pq.read_table(tmp_path / "out").to_pylist(), capsys.readouterr().out

    torch.manual_seed(0)
    return run


def test_texts_are_embedded_in_order_beside_their_keys(run, tmp_path):
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *(f"w{at}" for at in range(40))]
    (tmp_path / "model").mkdir()
    inputs.write(tmp_path / "model" / "vocab.txt", "\n".join(vocab))
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(vocab), **SIZES)).eval()
    model.save_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    given = [{"id": f"k{at}", "body": text} for at, (text, _) in enumerate(inputs.sentences(30))]
    path = speech.manifest(tmp_path / "a.jsonl", given)

    rows, _ = run(embed_texts, path, "--text=body", "--batch-size=4", "--keep", "id", "body")
    assert [{"id": row["id"], "body": row["body"]} for row in rows] == given
    for row in rows:
        mean = model(**tokenizer(row["body"], return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        np.testing.assert_allclose(row["embedding"], mean / mean.norm(), atol=1e-5)
    assert (
        "30 texts in 2 parts, of which 2 were reused"
        in run(embed_texts, path, "--text=body", "--keep", "id", "body")[1]
    )


def test_clips_are_transcribed_and_each_counts_once_in_the_error_rate(run, tmp_path):
    letters = {name: at for at, name in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", "a", "b"])}
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(inputs.write(tmp_path / "vocab.json", json.dumps(letters))))
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    config = transformers.Wav2Vec2Config(vocab_size=7, conv_dim=[8] * 7, initializer_range=0.5, **SIZES)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    for part in (processor, model):
        part.save_pretrained(tmp_path / "model")
    given = speech.rows(tmp_path, 6)
    waves = (speech.sound(tmp_path / row["audio_filepath"]) for row in given)
    logits = (model(**processor(wave, sampling_rate=16000, return_tensors="pt")).logits for wave in waves)
    heard = [processor.batch_decode(each.argmax(-1))[0] for each in logits]
    assert len(set(heard)) > 3

    rows, printed = run(transcribe, tmp_path / "clips")
    assert [row["transcription"] for row in rows] == heard and "error rate" not in printed
    # Each transcript is what was heard and one word more.
    given = [row | {"text": f"{text.upper()}, c."} for row, text in zip(given, heard, strict=True)]
    rows, printed = run(transcribe, speech.manifest(tmp_path / "a.jsonl", given))
    assert [(row["transcription"], row["text"]) for row in rows] == [
        (a, b["text"]) for a, b in zip(heard, given, strict=True)
    ]
    assert f"(6 errors in {6 + sum(len(transcribe.words(text)) for text in heard)} words)" in printed
