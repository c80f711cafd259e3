"""What must not be learned has no label: masked tokens, padding, prompts, and special tokens that would be doubled."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from raydata_loaders.kinds.tokens.reader import TokenReader
from tests import documents as docs
from tests.documents import ids_of
from tests.inputs import write
from tests.kinds.test_chats import tokenizer_with

IDS = [[0, 5, 6, 7, 2, 0], [8, 9, 2]]
PADDING = {"attention_mask": [[0, 1, 1, 1, 1, 0], [1, 1, 1]]}
MASKS = {
    "labels": [[-100, -100, -100, 7, 2, -100], [8, 9, 2]],
    "label_mask": [[False, False, False, True, True, False], None],
    "assistant_masks": [[0, 0, 0, 1, 1, 0], [0, 1, 1]],
    "completion_mask": [[0, 0, 0, 1, 1, 1], [1, 1, 1]],
}


def load(paths, seq_len=16, **options):
    return rl.token_loader(paths, seq_len, 3, engine="inline", **{"text": "input_ids", **options})


def read(paths, **options):
    return list(docs.pieces(load(paths, **options)).values())


def as_rows(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "dict"])
@pytest.mark.parametrize("name", MASKS)
def test_a_row_of_ids_keeps_its_mask_and_loses_its_padding(name, form, tmp_path):
    source = columns = {"input_ids": IDS, name: MASKS[name], **PADDING}
    if form == "jsonl":
        source = docs.jsonl(tmp_path / "a.jsonl", as_rows(columns))
    elif form == "parquet":
        pq.write_table(pa.table(columns), source := tmp_path / "a.parquet")
    expected = [([5, 6, 7, 2], [-100, -100, 7, 2]), ([8, 9, 2], [-100, 9, 2])]
    assert read(source) == expected
    assert docs.documents(load(source, train_on="all")) == [[5, 6, 7, 2], [8, 9, 2]]
    rl.prepare(load(source), tmp_path / "store")
    assert read(tmp_path / "store") == expected


def test_masks_combine_may_begin_late_in_a_file_and_decide_the_label_of_an_added_end_token(tmp_path):
    late = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}
    found = read(docs.jsonl(tmp_path / "a.jsonl", [*[{"input_ids": [5, 6]}] * 40, late]), eos=2)
    assert found == [*[([5, 6, 2], [-100, 6, 2])] * 40, ([5, 6, 7, 8, 2], [-100, -100, 7, -100, -100])]


def test_rows_whose_masks_hide_nothing_are_ordinary_documents(tmp_path):
    long = list(range(40))
    columns = {"input_ids": [long], "labels": [[-100, *long[1:]]], "attention_mask": [[1] * 40]}
    docs.jsonl(tmp_path / "a.jsonl", as_rows(columns))
    docs.jsonl(tmp_path / "b.jsonl", [{"input_ids": [5, 6], "labels": 1}])
    docs.jsonl(tmp_path / "c.jsonl", [{"input_ids": [7, 8]}])
    assert docs.documents(load(tmp_path, packing="concat")) == [long, [5, 6], [7, 8]]
    assert load({**columns, "labels": [long]}).state_dict() == load({"input_ids": [long]}).state_dict()
    assert docs.documents(load({"text": ["ab"], "labels": [[0, 1, 3]]}, text="text")) == docs.as_bytes(["ab"])
    docs.jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
    with pytest.raises(rl.LoaderError, match="a.jsonl has rows with masks, and other files or rows have none"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("masks", "words"),
    [
        ({"labels": [-100, 7]}, "labels has 2 entries for 3 tokens"),
        ({"attention_mask": [1, 1, 1, 0]}, "attention_mask has 4 entries for 3 tokens"),
        ({"labels": [6, 7, -100]}, "not shifted"),
        ({"attention_mask": [1, 1, 2]}, "other values than 0 and 1"),
        ({"completion_mask": [0, None, 1]}, "other values than 0 and 1"),
        ({"labels": [5, -100, -100]}, "no token with a label"),
    ],
)
def test_a_wrong_mask_is_bad_data_with_its_line(masks, words, tmp_path):
    path = docs.jsonl(tmp_path / "a.jsonl", [{"input_ids": [8, 9]}, {"input_ids": [5, 6, 7], **masks}])
    with pytest.raises(rl.LoaderError, match=f"a.jsonl, line 2: .*{words}"):
        load(path)
    assert docs.documents(load(path, on_error="skip")) == [[8, 9]]


def test_a_prompt_may_have_several_columns():
    columns = {"task": ["w1", "w2"], "input": ["w3 w4", None], "text": ["w5", "w6"]}
    options = {"text": "text", "prompt": ["task", "input"], "tokenizer": docs.raw_tokenizer()}
    assert read(columns, **options) == [
        (ids_of("<s> w1 w3 w4 w5 </s>"), [-100] * 4 + ids_of("w5 </s>")),
        (ids_of("<s> w2 w6 </s>"), [-100] * 2 + ids_of("w6 </s>")),
    ]
    assert docs.documents(load(columns, train_on="all", **options))[1] == ids_of("<s> w2 w6 </s>")


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_no_start_or_end_token_is_doubled(template, tmp_path):
    options, whole = {"text": "text", "tokenizer": docs.raw_tokenizer(template)}, ids_of("<s> w1 w2 </s>")
    assert docs.documents(load({"text": ["<s> w1 w2 </s>", "w1 w2"]}, **options)) == [whole] * 2
    assert docs.documents(load(write(tmp_path / "a.txt", "<s> w1 w2 </s>"), **options)) == [whole]
    found = read({"q": ["<s> w1", "", "w1"], "text": ["w2 </s>", "<s> w1 w2", "<s> w2"]}, prompt="q", **options)
    assert [ids for ids, _ in found] == [whole] * 3
    assert [labels for _, labels in found] == [[-100] * 2 + whole[2:], [-100, *whole[1:]], [-100] * 2 + whole[2:]]


def test_a_line_break_after_the_end_token_brings_no_second_one():
    tokenizer = tokenizer_with()
    ids = tokenizer("Hi</s>\n")["input_ids"]
    for cell in ("Hi</s>\n", ids):
        assert docs.documents(load({"input_ids": [cell]}, tokenizer=tokenizer)) == [ids]


@pytest.mark.parametrize("flatten", [False, True])
def test_a_row_that_a_function_clears_loses_its_labels(flatten):
    texts = {"text": ["abcde", "f", "ghijklmn", "op", "qrstuvw", "x", "yz"]}
    loader, rows = (load(texts, 10, text="text", flatten=flat) for flat in (flatten, False))
    cleared = loader.map_batches(lambda batch: {**batch, "valid": batch["id"] % 2 == 0})
    for batch, whole in zip(cleared.iter_torch_batches(epoch=1), rows.iter_torch_batches(epoch=1), strict=True):
        expected = whole["labels"][whole["id"] % 2 == 0]
        assert batch["labels"][batch["labels"] != -100].tolist() == expected[expected != -100].tolist()


def test_opening_a_loader_does_not_look_up_each_prompt_that_is_too_long(monkeypatch):
    columns = {"q": ["a" * 20, "a"] * 5, "text": ["b"] * 10}
    with monkeypatch.context() as patched:
        patched.setattr(TokenReader, "skipped", None)
        loader = load(columns, text="text", prompt="q", on_error="skip", max_errors=None)
    assert [item["place"] for item in loader.stats()["skipped"]] == [f"record {number}" for number in range(1, 10, 2)]


def test_a_dicts_masks_that_do_not_apply_are_no_part_of_its_state():
    def loader(**masks):
        return rl.token_loader({"ids": [[5, 6, 7, 2]], **masks}, 4, 1, text="ids", train_on="all", engine="inline")

    assert loader(labels=[[-100, -100, 7, 2]]).state_dict() == loader().state_dict()


@pytest.mark.parametrize("form", ["jsonl", "dict"])
def test_a_loss_mask_may_be_shifted_and_so_is_refused(form, tmp_path):
    columns = {"input_ids": IDS, "loss_mask": MASKS["assistant_masks"]}
    source = docs.jsonl(tmp_path / "a.jsonl", as_rows(columns)) if form == "jsonl" else columns
    with pytest.raises(rl.LoaderError, match='loss_mask may mark.*label_mask.*train_on="all"'):
        load(source, on_error="skip")
    assert read(source, train_on="all") == read({"input_ids": IDS})
