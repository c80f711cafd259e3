import collections
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch

import raydata_loaders as rl
from raydata_loaders.kinds.sentences import scan as sentence_scan
from tests import inputs
from tests.streams import assert_same, by_id, ids, texts


def load(paths, **options):
    return rl.sentence_loader(paths, engine="inline", **options)


@pytest.mark.parametrize(
    ("a", "order", "structure", "expected"),
    [
        ([5, 1, 3, 8, 2, 3, 7], ("a",), (3,), [{1, 4, 2}, {5, 0, 6}, {3}]),
        ([5, 1, 3, 8, 2, 3, 7], ("a",), ([2, 5],), [{1, 4}, {2, 5, 0}, {6, 3}]),
        ([5, 1, 3, 8, 2, 3, 7], ("a", "b"), (2, [3]), [{4, 2}, {1, 5}, {0, 6}, {3}]),
        ([1, 9, 9, 9], ("a",), ([2, 5],), [{0}, {1, 2, 3}]),
    ],
)
def test_bucket_examples(a, order, structure, expected):
    data = {"a": [[7] * n for n in a], "b": [[8] * n for n in [1, 4, 2, 6, 1, 5, 2][: len(a)]]}
    loader = load(
        data, text=("a", "b"), bucket_order=order, bucket_structure=structure, shuffle=False, bucket_ties="order"
    )
    assert [set(batch["id"].tolist()) for batch in loader] == expected


def test_ids_stand_as_they_are_and_each_batch_is_padded_to_its_own_longest():
    data = {"text": [[5, 0, 9], [], [4], [-3, 2]], "y": np.array([0.5, 1.25, -2, 3]), "tags": np.eye(4, 2, dtype=int)}
    first, second = load(data, batch_size=2, columns=("y", "tags"), pad=-1, shuffle=False)
    assert first["text"].tolist() == [[5, 0, 9], [-1, -1, -1]] and second["text"].tolist() == [[4, -1], [-3, 2]]
    assert (
        first["text_lengths"].tolist() == [3, 0] and first["text"].dtype == first["text_lengths"].dtype == torch.int64
    )
    assert first["y"].tolist() == [0.5, 1.25] and first["tags"].tolist() == [[1, 0], [0, 1]]
    assert load({"text": torch.ones(3, 2, dtype=torch.int64)}).vocab is None
    with pytest.raises(rl.LoaderError, match="text has 4, y has 1"):
        load({**data, "y": [1]}, columns="y")


def test_max_tokens_bounds_every_batch_with_little_padding():
    lengths = np.clip(np.random.default_rng(0).lognormal(2.9, 0.5, 4000).astype(int), 1, 90)
    data = {"text": [[2] * n for n in lengths]}
    batches = list(load(data, max_tokens=1024))
    assert max(batch["text"].numel() for batch in batches) <= 1024
    assert lengths.sum() / sum(batch["text"].numel() for batch in batches) >= 0.95
    with pytest.raises(rl.LoaderError, match="record .*over max_tokens=64.*max_length="):
        load(data, max_tokens=64)
    cut = load(data, max_tokens=64, max_length=50)
    assert [int(row["text_lengths"]) for row in by_id(cut)] == np.minimum(lengths, 50).tolist()
    assert cut.stats()["counts"]["cut_texts"] == (lengths > 50).sum()


def test_words_and_punctuation_are_split_in_any_script():
    rows = {
        "Don't stop, 3.5x!": "Don ' t stop , 3 . 5x !",
        "नमस्ते दुनिया।": "नमस्ते दुनिया ।",
        "我爱你。안녕하세요?": "我 爱 你 。 안녕하세요 ?",
        "a\u00a0b\tc\u2028d  «e»": "a b c d « e »",
        "cafe\u0301 ที่นี่": "café ที่นี่",
    }
    assert texts(load({"text": list(rows)})) == list(rows.values())


def test_the_vocabulary_is_ranked_by_count_and_has_its_options(tmp_path):
    rows = [text for text, _ in inputs.sentences(200)]
    counts = collections.Counter(" ".join(rows).split())
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    assert rl.build_vocab({"text": rows}, engine="inline").tokens == ("<pad>", "<unk>", *ranked)
    assert load({"text": rows}, tokenizer={"max_size": 9}).vocab.tokens[2:] == tuple(ranked[:7])
    loader = load({"text": ["The the cat", "a cat"]}, tokenizer={"lowercase": True, "min_count": 2, "start_end": True})
    assert texts(loader) == ["<s> the the cat </s>", "<s> <unk> cat </s>"]
    assert loader.stats()["counts"]["unknown_tokens"] == 1 and loader.vocab.encode("A Cat") == [2, 1, 4, 3]
    loader.vocab.save(tmp_path / "vocab.json")
    assert texts(load({"text": ["THE dog"]}, vocab=tmp_path / "vocab.json")) == ["<s> the <unk> </s>"]
    with pytest.raises(rl.LoaderError, match="lowercase=True"):
        load({"text": ["x"]}, vocab=loader.vocab, tokenizer={"lowercase": False})
    with pytest.raises(rl.LoaderError, match="pad=1"):
        load({"text": ["x"]}, pad=1)


@pytest.mark.parametrize("name", ["c.txt", "c.tsv", "c.jsonl", "c.parquet"])
def test_vocabulary_stream_and_places_do_not_depend_on_how_a_file_is_split(name, tmp_path, monkeypatch):
    rows = [text + " é" for text, _ in inputs.sentences(40)]
    if name == "c.parquet":
        pq.write_table(pa.table({"text": rows}), tmp_path / name, row_group_size=7)
    else:
        lines = {"c.txt": rows, "c.tsv": ["A title", "", "n\ttext", *(f"1\t{row}" for row in rows)]}
        ends = ["\n", "\r\n", "\r", "\r\n\r\n"]
        lines = lines.get(name, [json.dumps({"text": row}) for row in rows])
        inputs.write(tmp_path / name, "\ufeff" + "".join(line + ends[at % 4] for at, line in enumerate(lines)))
    options = {"batch_size": 8, "stray_cr": "newline" if name == "c.txt" else None}
    whole = load(tmp_path, **options)
    assert texts(whole) == rows
    for size in (7, 64, 301):
        monkeypatch.setattr(sentence_scan, "PIECE_BYTES", size)
        split = load(tmp_path, **options)
        assert split.vocab == whole.vocab and split.state_dict()["fingerprint"] == whole.state_dict()["fingerprint"]
        assert_same(split, whole.iter_torch_batches(epoch=0))
        assert [split.locate(at) for at in range(40)] == [whole.locate(at) for at in range(40)]


def test_frozen_labels_number_validation_like_training_and_an_unknown_one_is_named(tmp_path):
    train = load(inputs.write(tmp_path / "train.csv", "text,y\na,no\nb,yes\nc,maybe\n"), columns="y")
    assert train.labels == {"y": ["maybe", "no", "yes"]}
    path = inputs.write(tmp_path / "valid.csv", "text,y\na,yes\nb,-\nc,no\n")
    with pytest.raises(rl.LoaderError, match="valid.csv, line 3: y is '-'"):
        load(path, columns="y", labels=train.labels)
    valid = load(path, columns="y", labels=train.labels, on_error="skip")
    assert [int(row["y"]) for row in by_id(valid)] == [2, 1] and len(valid.stats()["skipped"]) == 1
    assert valid.locate(1) == {"file": str(path), "line": 4}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-20"], [1, -20]),
        (["1", "2.5", "1e2", "+.25"], [1.0, 2.5, 100.0, 0.25]),
        (["0,5", "-1,250", "3"], [0.5, -1.25, 3.0]),
        (["007", "7", "NA"], [0, 1, 2]),
        (["1,234", "5"], "decimal point or a thousands mark"),
        (["0.5", "-"], "line 3"),
        (["5", "10", "-", "1"], "mixed values"),
        (["1", "null"], "mixed values"),
        (["0.5", "0,5"], "mixed values"),
        (["1", " "], "line 3: it has no usable y"),
    ],
)
def test_labels_are_numbers_or_classes_and_doubt_is_an_error(cells, expected, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "text;y\n" + "".join(f"x;{cell}\n" for cell in cells))
    if isinstance(expected, str):
        with pytest.raises(rl.LoaderError, match=expected):
            load(path, columns="y")
    else:
        values = load(path, columns="y", shuffle=False).batch(0)["y"]
        assert values.tolist() == expected and values.dtype == torch.tensor(expected).dtype


def test_in_json_quoted_decimals_are_numbers_and_quoted_integers_are_classes(tmp_path):
    path = inputs.write(tmp_path / "a.jsonl", '{"text": "a", "x": "0.5", "y": "7"}')
    with pytest.raises(rl.LoaderError, match="'y' has numbers written as strings"):
        load(path, columns=["x", "y"])
    loader = load(path, columns=["x", "y"], labels={"y": [7]})
    assert loader.batch(0)["x"].tolist() == [0.5] and loader.labels == {"y": ["7"]}


def test_empty_text_keeps_its_row_and_is_counted_and_a_column_called_id_is_renamed(tmp_path):
    loader = load(inputs.write(tmp_path / "a.csv", "id,text\n7,a b\n8,\n9, \n"), columns="id", shuffle=False)
    batch = loader.batch(0)
    assert (
        batch["text_lengths"].tolist() == [2, 0, 0] and batch["id_"].tolist() == [7, 8, 9] and ids([batch]) == [0, 1, 2]
    )
    assert loader.stats()["counts"]["empty_texts"] == 2
    assert load({"text": ["", "a"]}, batch_size=1, shuffle=False).batch(0)["text"].shape == (1, 0)


def test_a_hugging_face_tokenizer_keeps_its_special_tokens_and_loses_its_padding(tmp_path):
    added = {"SpecialToken": {"id": "[CLS]", "type_id": 0}}
    spec = {
        "version": "1.0",
        "truncation": None,
        "padding": {
            "strategy": "BatchLongest",
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [added, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"[CLS]": {"id": "[CLS]", "ids": [2], "tokens": ["[CLS]"]}},
        },
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 99,
            "vocab": {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "play": 3, "##ing": 4, "we": 5},
        },
    }
    path = inputs.write(tmp_path / "tokenizer.json", json.dumps(spec))
    for tokenizer in (path, tokenizers.Tokenizer.from_file(str(path))):
        batch = load({"text": ["We playing now", "play"]}, tokenizer=tokenizer, shuffle=False).batch(0)
        assert batch["text"].tolist() == [[2, 5, 3, 4, 1], [2, 3, 0, 0, 0]] and batch["text_lengths"].tolist() == [5, 2]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (["İ ΟΔΟΣ", None, "Cafe\u0301 A", " "], ["i̇ οδος", "", "café a", ""]),
        ([["ΟΣ", "a B"], None, ["E\u0301"], []], ["ος a b", "", "é", ""]),
        ([[7, -1], None, [2**31 - 1], []], [[7, -1], [], [2**31 - 1], []]),
    ],
)
def test_clean_typed_files_are_scanned_with_no_python_rows(name, text, expected, tmp_path, monkeypatch):
    labels = {
        "n": [1, 0, -7, 2**40],
        "x": [0.5, 1.0, -2.5e-7, 3.0],
        "ok": [True, False] * 2,
        "hot": [[0, 1], [1, 1]] * 2,
    }
    table = pa.table({"text": text, "word": pa.array(["b ", "a", "b", "a"]).dictionary_encode(), **labels})
    pq.write_table(table, tmp_path / "a.parquet")
    inputs.write(tmp_path / "a.jsonl", "".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    monkeypatch.delattr(sentence_scan.ChunkWriter, "_kind")
    loader = load(tmp_path / name, columns=["word", *labels], tokenizer={"lowercase": True}, shuffle=False)
    batch = loader.batch(0)
    cut = [row[:length].tolist() for row, length in zip(batch["text"], batch["text_lengths"], strict=True)]
    assert (texts(loader) if loader.vocab else cut) == expected and loader.stats()["counts"]["empty_texts"] == 2
    assert batch["word"].tolist() == [1, 0, 1, 0]
    for key, values in labels.items():
        assert torch.equal(batch[key], torch.tensor(values, dtype=torch.float32 if key == "x" else torch.int64))


def test_a_bad_value_in_a_typed_file_costs_only_its_row(tmp_path):
    rows = {"text": [[1], [2**31], [3, None], [4], [5], [6]], "y": [0.5, 1, 1, None, float("inf"), 2]}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    loader = load(tmp_path, columns="y", on_error="skip", shuffle=False)
    assert [item["place"] for item in loader.stats()["skipped"]] == [f"record {n}" for n in (2, 3, 4, 5)]
    assert loader.batch(0)["text"].tolist() == [[1], [6]] and loader.batch(0)["y"].tolist() == [0.5, 2]


def test_a_tokenizer_cuts_no_text_unless_it_is_asked_to(tmp_path):
    from transformers import PreTrainedTokenizerFast

    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped, data = PreTrainedTokenizerFast(tokenizer_object=plain), {"text": ["a a a a a", "a"]}
    fresh = load(data, tokenizer=wrapped).state_dict()
    wrapped("a a a", truncation=True, max_length=2)
    loader = load(data, tokenizer=wrapped)
    assert [int(row["text_lengths"]) for row in by_id(loader.iter_torch_batches(epoch=0))] == [5, 1]
    assert (
        load(data, tokenizer=wrapped).state_dict() == fresh and wrapped.backend_tokenizer.truncation["max_length"] == 2
    )
    assert load(data, tokenizer=wrapped, max_length=3).stats()["counts"]["cut_texts"] == 1
    plain.enable_truncation(2)
    plain.save(str(tmp_path / "tokenizer.json"))
    for tokenizer in plain, tmp_path / "tokenizer.json":
        assert [int(row["text_lengths"]) for row in by_id(load(data, tokenizer=tokenizer))] == [5, 1]
    with pytest.raises(rl.LoaderError, match="truncation=True needs.*max_length="):
        load(data, tokenizer=wrapped, truncation=True)
    loader = load(data, tokenizer=plain, truncation=True)
    assert [int(row["text_lengths"]) for row in by_id(loader)] == [2, 1]
    assert loader.stats()["counts"]["texts_cut_by_tokenizer"] == 1


@pytest.mark.parametrize(("ending", "contents"), [(".jsonl", '{"text": "a"}\n'), (".csv", "text\na\n")])
def test_tables_are_not_taken_for_aligned_files(ending, contents, tmp_path):
    paths = {name: inputs.write(tmp_path / f"{name}{ending}", contents) for name in ("en", "de")}
    with pytest.raises(rl.LoaderError, match=f'en{ending}: it is {ending[1:]}.*format="txt"'):
        load(paths)
    with pytest.raises(rl.LoaderError, match="Drop names=, delimiter="):
        load(paths, format="txt", delimiter=" ", names=["utterance", "text"])
    assert load(paths, format="txt").num_samples == len(contents.splitlines())
