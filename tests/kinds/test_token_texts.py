"""Texts, prompts and chats become the documents that a plain reference gives."""

import gzip
import json

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from raydata_loaders.kinds.tokens import documents, text_scan
from tests import documents as docs
from tests.documents import ids_of
from tests.inputs import write
from tests.streams import assert_same

TEXTS = ["def f():\n\treturn 1\n", "cafe\u0301, not NFC", "2024-05-01", " "]


def load(paths, seq_len=16, **options):
    return rl.token_loader(paths, seq_len, 3, engine="inline", **options)


def places(loader):
    found = (piece for row in range(loader.num_samples) for piece in loader.locate(row)["documents"])
    return [piece for piece in sorted(found, key=lambda piece: piece["document"]) if not piece["skip"]]


def test_a_file_is_one_document_with_its_line_breaks_however_it_was_saved(tmp_path):
    text = "one é\n\n  two\n"
    write(tmp_path / "a.py", text)
    write(tmp_path / "b.txt", text.replace("\n", "\r\n").encode("utf-8-sig"))
    write(tmp_path / "c.md", text.encode("utf-16"))
    write(tmp_path / "_vendor" / "README.md.gz", gzip.compress(text.encode()))
    write(tmp_path / "empty.py", "")
    write(tmp_path / "a.pyc", b"\0\1")
    loader = load(tmp_path)
    assert docs.documents(loader) == docs.as_bytes([text] * 4)
    assert loader.stats()["counts"] == {"empty_documents": 1}
    assert places(loader)[1] == {"document": 1, "file": str(tmp_path / "a.py"), "skip": 0, "start": 0, "stop": 15}
    write(tmp_path / "old.txt", text.encode("cp1252"))
    with pytest.raises(rl.LoaderError, match="old.txt: the byte at offset 4 is not utf-8.*encoding="):
        load(tmp_path)
    assert docs.documents(load(tmp_path / "old.txt", encoding="cp1252")) == docs.as_bytes([text])


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv", "parquet", "arrow", "dict"])
def test_a_row_of_any_table_is_a_document_and_empty_ones_are_counted(ending, tmp_path):
    rows = [{"body": text, "n": 1} for text in [TEXTS[0], "", *TEXTS[1:], None]]
    path, table = tmp_path / f"a.{ending}", pa.Table.from_pylist(rows)
    {
        "jsonl": lambda: docs.jsonl(path, rows),
        "json": lambda: write(path, json.dumps(rows)),
        "csv": lambda: write(path, "body,n\n" + "".join(f'"{row["body"] or ""}",1\n' for row in rows)),
        "parquet": lambda: pq.write_table(table.set_column(0, "body", table["body"].dictionary_encode()), path),
        "arrow": lambda: feather.write_feather(table, path, chunksize=2),
        "dict": lambda: None,
    }[ending]()
    loader = load(table.to_pydict() if ending == "dict" else tmp_path, 32, text="body")
    assert docs.documents(loader) == docs.as_bytes(TEXTS)
    assert loader.stats()["counts"] == {"empty_documents": 2}


def test_a_table_in_many_pieces_and_parts_gives_the_same_rows_and_true_lines(tmp_path, monkeypatch):
    texts = docs.texts(200, 30)
    path = docs.jsonl(tmp_path / "a.jsonl", [*texts[:150], {"text": 7}, *texts[150:]])
    whole = list(load(path, on_error="skip"))
    monkeypatch.setattr(text_scan, "PIECE_BYTES", (500, 500))
    monkeypatch.setattr(documents, "_PART_TOKENS", 100)
    loader = load(path, on_error="skip")
    assert_same(loader, whole)
    assert [piece["line"] for piece in places(loader)] == [*range(1, 151), *range(152, 202)]
    assert [item["place"] for item in loader.stats()["skipped"]] == ["line 151"]


@pytest.mark.parametrize("subwords", [False, True])
def test_a_long_file_is_tokenized_in_stretches_and_stays_one_document(subwords, tmp_path, monkeypatch):
    from tokenizers import ByteLevelBPETokenizer

    text = "Some words, and then\n\nsome more words. " * 60
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], 300, show_progress=False, special_tokens=["<|endoftext|>"])
    write(tmp_path / "a.txt", text)
    write(tmp_path / "b.txt", "words")
    monkeypatch.setattr(text_scan, "STRETCH_CHARACTERS", 100)
    loader = load(tmp_path, tokenizer=tokenizer if subwords else None)
    expected = [[*tokenizer.encode(each).ids, 0] for each in (text, "words")]
    assert docs.documents(loader) == (expected if subwords else docs.as_bytes([text, "words"]))
    assert [part.stats()["documents"] for part in loader.split([1, 1])] == [1, 1]


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
def test_a_document_has_the_tokenizers_marks_one_end_token_and_no_cut_or_padding(template, tmp_path):
    tokenizer, texts = docs.raw_tokenizer(template), ["w1 w2 w3 w4 w5", "w6", "w7 </s>"]
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    start = "<s>" * ("<s>" in template)
    expected = [ids_of(f"{start} {text.removesuffix('</s>')} </s>") for text in texts]
    for given in (tokenizer, tmp_path / "tokenizer.json"):
        assert docs.documents(load({"text": texts}, tokenizer=given)) == expected
    assert tokenizer.truncation["max_length"] == 3


def test_the_end_token_is_the_tokenizers_or_is_named_or_is_asked_for():
    texts, used = {"text": ["w1 w2 w3"]}, docs.chat_tokenizer()
    before = load(texts, tokenizer=used).state_dict()
    used("w1 w2 w3", truncation=True, max_length=2)
    assert (
        load(texts, tokenizer=used).state_dict() == before == load(texts, tokenizer=docs.raw_tokenizer()).state_dict()
    )
    unnamed = docs.raw_tokenizer("$A", ["<unk>", "<s>", "<stop>", *docs.WORDS[3:]])
    with pytest.raises(rl.LoaderError, match="Pass eos=.*'<stop>'"):
        load(texts, tokenizer=unnamed)
    for eos in ("<stop>", 2):
        assert docs.documents(load(texts, tokenizer=unnamed, eos=eos)) == [ids_of("w1 w2 w3 </s>")]


def test_lists_of_ids_are_taken_as_they_are_and_checked(tmp_path):
    path = docs.jsonl(tmp_path / "a.jsonl", [{"ids": [7, 70_000]}, {"ids": []}, {"ids": [9, 2]}])
    assert docs.documents(load(path, text="ids")) == [[7, 70_000], [9, 2]]
    assert docs.documents(load(path, text="ids", eos=2)) == [[7, 70_000, 2], [9, 2]]
    with pytest.raises(rl.LoaderError, match="line 1: it has the id 70,000, and the tokenizer's ids end at 44"):
        load(path, text="ids", tokenizer=docs.raw_tokenizer())
    for bad in (1 << 31, -1):
        with pytest.raises(rl.LoaderError, match="record 2: .*between 0 and 2,147,483,647"):
            load({"text": [[1], [bad]]})
    docs.jsonl(tmp_path / "b.jsonl", [{"ids": "words"}])
    with pytest.raises(rl.LoaderError, match="Pass the tokenizer that made the ids"):
        load(tmp_path, text="ids")


def test_a_prompt_has_no_labels_and_one_that_is_too_long_or_unanswered_is_bad(tmp_path):
    pairs = [("w1 w2", "w3"), (None, "w4"), ("w1 " * 6, "w2"), ("w5", ""), ("", ""), ("w1 " * 9, "w2")]
    path = docs.jsonl(tmp_path / "a.jsonl", [{"q": q, "text": a} for q, a in pairs])
    options = {"prompt": "q", "tokenizer": docs.raw_tokenizer()}
    loader = load(path, 8, on_error="skip", **options)
    assert list(docs.pieces(loader).values()) == [
        (ids_of("<s> w1 w2 w3 </s>"), [-100] * 3 + ids_of("w3 </s>")),
        (ids_of("<s> w4 </s>"), [-100, *ids_of("w4 </s>")]),
    ]
    assert [item["place"] for item in loader.stats()["skipped"]] == ["line 4", "line 3", "line 6"]
    assert loader.stats()["counts"] == {"empty_documents": 1}
    with pytest.raises(rl.LoaderError, match="max_errors=2"):
        load(path, 8, on_error="skip", max_errors=2, **options)
    with pytest.raises(rl.LoaderError, match="line 4: text is empty after its prompt"):
        load(path, 8, **options)
    del pairs[3]
    docs.jsonl(path, [{"q": q, "text": a} for q, a in pairs])
    with pytest.raises(rl.LoaderError, match="line 3: its 9 tokens do not fit in seq_len=8.*Raise seq_len to 12"):
        load(path, 8, **options)
    with pytest.raises(rl.LoaderError, match="Every document is longer"):
        load(path, 2, on_error="skip", **options)


def test_a_readme_among_tables_is_no_document_and_format_takes_tables_as_texts(tmp_path):
    write(tmp_path / "README.md", "notes")
    feather.write_feather(pa.table({"text": ["row"]}), tmp_path / "a.arrow")
    assert docs.documents(load(tmp_path)) == docs.as_bytes(["row"])
    (tmp_path / "a.arrow").unlink()
    docs.jsonl(tmp_path / "a.jsonl", ["row"])
    assert docs.documents(load(tmp_path)) == docs.as_bytes(["row"])
    write(tmp_path / "make.py", "code")
    with pytest.raises(rl.LoaderError, match=r"make.py: it may be a note about the tables.*\*\.jsonl"):
        load(tmp_path)
    (tmp_path / "make.py").unlink()
    write(tmp_path / "package.json", '{"name": 1}')
    with pytest.raises(rl.LoaderError, match='package.json.*format="txt"'):
        load(tmp_path)
    assert docs.documents(load(tmp_path, format="txt"))[2] == docs.as_bytes(['{"name": 1}'])[0]
    lines = write(tmp_path / "lines.txt", 'one "a"\n\ntwo, b\n')
    assert docs.documents(load(lines, format="tsv", names=["text"])) == docs.as_bytes(['one "a"', "two, b"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seq_len": 1}, "seq_len=1 is too small"),
        ({"packing": "first_fit"}, "'best_fit' or 'concat'"),
        ({"packing": "concat", "prompt": "q"}, "never cut"),
        ({"messages": "q"}, "needs a chat template"),
        ({"messages": "q", "prompt": "q"}, "Drop text= and prompt="),
        ({"prompt": ["q", "text"]}, "both name"),
        ({"prompt": ["q", "q"]}, "Name each once"),
        ({"train_on": "last"}, "with messages="),
        ({"train_on": "user"}, "'assistant'.*'all'"),
        ({"text": "body"}, "no column 'body'.*text=, prompt= or messages="),
        ({"text": "n"}, "line 1: n is 3, not text or a list of ids"),
        ({"text": ["q", "text"]}, "name of one column"),
        ({"eos": "</s>"}, "there is no tokenizer"),
        ({"eos": 1 << 31}, "is no id"),
        ({"dtype": "uint16"}, "dtype= is for token files"),
        ({"dtype": "float32"}, "no type of token ids"),
        ({"tokenizer": str.split}, "pass the ids that it makes"),
    ],
)
def test_keywords_that_cannot_work_are_refused_with_the_way_out(options, words, tmp_path):
    with pytest.raises((rl.LoaderError, TypeError), match=words):
        load(docs.jsonl(tmp_path / "a.jsonl", [{"q": "a", "text": "b", "n": 3}]), **options)


def test_names_for_a_whole_text_are_refused(tmp_path):
    path = write(tmp_path / "a.txt", "1\tone\n2\ttwo\n")
    with pytest.raises(rl.LoaderError, match='a.txt: as plain text.*format="tsv"'):
        load(path, names=["n", "text"])
    assert docs.documents(load(path, names=["n", "text"], format="tsv")) == docs.as_bytes(["one", "two"])


@pytest.mark.parametrize("cell", ["[5, 6, 7]", "[  5   6 101]"])
def test_ids_that_were_typed_into_cells_are_not_taken_for_text(cell, tmp_path):
    path = write(tmp_path / "a.csv", f'question,input_ids\nWhich?,"{cell}"\n')
    with pytest.raises(rl.LoaderError, match="a.csv, line 2: input_ids holds lists.*lists_as_text=True"):
        load(path, text="input_ids", on_error="skip")
    assert docs.documents(load(path, text="input_ids", lists_as_text=True)) == docs.as_bytes([cell])
    assert load(path, 32, prompt="question", text="input_ids").stats()["tokens"] == len(f"Which?{cell}") + 1
