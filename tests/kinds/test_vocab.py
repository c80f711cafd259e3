"""A vocabulary of transcripts splits a text as the loader that counted it did."""

import json

import numpy as np
import pytest
import soundfile

import raydata_loaders as rl
from tests.documents import jsonl


@pytest.mark.parametrize(
    ("text", "tokenizer", "tokens"),
    [
        ("ab ba", None, ["a", "b", " ", "b", "a"]),
        ("yes", {"characters": True, "lowercase": True}, ["y", "e", "s"]),
        ("今天 下雨", {"min_count": 1}, ["今", "天", "下", "雨"]),
    ],
)
def test_it_keeps_to_characters_or_words_in_another_loader_and_once_it_is_saved(text, tokenizer, tokens, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(16000), 16000)
    path = jsonl(tmp_path / "train.jsonl", [{"audio_filepath": "a.wav", "text": text}])
    vocab = rl.audio_loader(path, tokenizer=tokenizer, engine="inline").vocab
    vocab.save(tmp_path / "vocab.json")
    expected = [vocab.tokens.index(token) for token in tokens]
    for given in (vocab, rl.Vocab.load(tmp_path / "vocab.json")):
        assert given.encode(text) == expected
        for rules in (None, {"min_count": 1}):
            other = rl.audio_loader(path, vocab=given, tokenizer=rules, engine="inline")
            assert other.batch(0)["text"].tolist() == [expected]


def test_a_file_that_does_not_say_has_characters_if_a_space_is_among_them(tmp_path):
    rl.Vocab(["<pad>", "<unk>", " ", "a", "b"]).save(path := tmp_path / "vocab.json")
    assert "characters" not in json.loads(path.read_text())
    assert rl.Vocab.load(path).encode("ab a") == [3, 4, 2, 3]
