"""With a Hugging Face tokenizer, sentences have the ids that calling it gives."""

import json
import sys

import pytest
import tokenizers
import transformers

import raydata_loaders as rl
from raydata_loaders.transforms.tokenizer import Tokenizer
from tests import documents as docs
from tests import processes
from tests.inputs import write
from tests.streams import assert_same, by_id

PAIRS = {"en": ["a cat", "a cat sat on a mat", ""], "de": ["eine Katze sass da", "Katze", "da"]}


def load(paths, **options):
    return rl.sentence_loader(paths, engine="inline", shuffle=False, **options)


def rows(loader, key="text"):
    return [row[key][: row[f"{key}_lengths"]].tolist() for row in by_id(loader.iter_torch_batches(epoch=0))]


def multilingual(**languages):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "▁", *sorted(set("".join([*PAIRS["en"], *PAIRS["de"], "to:"])) - {" "})]
    return transformers.NllbTokenizer({letter: at for at, letter in enumerate(letters)}, [], **languages)


@pytest.mark.parametrize("max_length", [None, 6, {"en": 9, "de": 4}, {"labels": 5}])
@pytest.mark.parametrize("kind", ["fast", "python"])
def test_a_pair_is_what_the_tokenizer_gives_for_a_text_and_its_target(kind, max_length, tmp_path):
    tokenizer = (
        multilingual(src_lang="eng_Latn", tgt_lang="deu_Latn") if kind == "fast" else transformers.ByT5Tokenizer()
    )
    loader = load(PAIRS, text="en", target="de", prefix="to: ", tokenizer=tokenizer, max_length=max_length)
    most = max_length if isinstance(max_length, dict) else {"en": max_length, "de": max_length}
    cut = {"padding": True, "truncation": True}
    source = tokenizer([f"to: {text}" for text in PAIRS["en"]], max_length=most.get("en") or 99, **cut)
    target = tokenizer(text_target=PAIRS["de"], max_length=most.get("de") or most.get("labels") or 99, **cut)

    def padded(encoded, pad):
        pairs = zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
        return [[each if real else pad for each, real in zip(*pair, strict=True)] for pair in pairs]

    batch = loader.batch(0)
    assert batch["input_ids"].tolist() == padded(source, 0) and batch["labels"].tolist() == padded(target, -100)
    assert batch["attention_mask"].tolist() == source["attention_mask"]
    rl.prepare(loader, tmp_path / "store")
    assert_same(load(tmp_path / "store", max_length=max_length), [batch])
    (mixed,) = rl.mix({"a": loader}, {"a": 1}).iter_torch_batches(epoch=0)
    assert sorted(mixed["labels"].tolist()) == sorted(batch["labels"].tolist())


@pytest.mark.cluster
def test_a_dataset_of_pairs_has_the_loaders_batches(ray_cluster):
    options = {"text": "en", "target": "de", "tokenizer": transformers.ByT5Tokenizer(), "max_length": 7}
    (batch,) = rl.read_sentences(PAIRS, **options).iter_torch_batches(batch_size=3, collate_fn=rl.collate)
    order = batch["id"].argsort()
    expected = {key: values.tolist() for key, values in load(PAIRS, **options).batch(0).items() if key != "valid"}
    assert {key: values[order].tolist() for key, values in batch.items()} == expected


def test_a_state_of_pairs_is_refused_under_another_target_language():
    def pairs(language):
        return load(PAIRS, text="en", target="de", tokenizer=multilingual(tgt_lang=language))

    with pytest.raises(rl.LoaderError, match="target's tokenizer was"):
        pairs("fra_Latn").load_state_dict(pairs("deu_Latn").state_dict())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"text": ["en", "de"], "languages": {"tgt_lang": "deu_Latn"}}, "text='en', target='de'"),
        ({"text": "en", "target": "de", "languages": {}}, "Set its tgt_lang"),
        ({"text": ["en", "ids"], "target": "de"}, "the one column that the encoder gets"),
        ({"text": "en", "target": "en"}, "each column once"),
        ({"text": "en", "prefix": "to: "}, "with target="),
        ({"text": "ids", "target": "de", "prefix": "to: "}, "Drop prefix="),
        ({"text": "en", "target": "de", "columns": "labels"}, "its own 'labels'"),
        ({"text": "en", "max_length": {"de": 3}}, "max_length names 'de'"),
        ({"text": ["words", "ids"], "languages": {}}, "no longer line up"),
    ],
)
def test_pairs_that_would_come_out_wrong_are_refused(options, words):
    options = dict(options)
    tokenizer = multilingual(**options.pop("languages")) if "languages" in options else None
    with pytest.raises(rl.LoaderError, match=words):
        load({**PAIRS, "ids": [[1]] * 3, "words": [["a"]] * 3}, tokenizer=tokenizer, **options)


def test_a_cut_row_keeps_its_closing_token_but_for_a_run_that_began_without():
    data, options = {"text": ["w1 w2 w3 w4", "w5"]}, {"tokenizer": docs.raw_tokenizer("<s> $A </s>"), "max_length": 4}
    loader = load(data, **options)
    assert rows(loader) == [docs.ids_of("<s> w1 w2 </s>"), docs.ids_of("<s> w5 </s>")]
    assert rows(load(data, tokenizer={"start_end": True}, max_length=3))[0] == [2, 4, 3]
    for each in (loader, rl.mix({"a": load(data, **options)}, {"a": 1})):
        state = each.state_dict()
        state["fingerprint"] = state["fingerprint"].replace('"cut rows keep their closing": true, ', "")
        each.load_state_dict(state)
        assert docs.ids_of("<s> w1 w2 w3") in next(iter(each))["text"].tolist()


def test_a_tokenizer_that_is_written_in_python_serves_every_kind_of_text(tmp_path):
    letters = write(
        tmp_path / "vocab.json", json.dumps({each: at for at, each in enumerate(["<pad>", "<unk>", *"|AB"])})
    )
    texts = ["AB BA", "B </s> A?", ""]
    for tokenizer in (transformers.Wav2Vec2CTCTokenizer(letters), transformers.ByT5Tokenizer()):
        assert rows(load({"text": texts}, tokenizer=tokenizer)) == tokenizer(texts)["input_ids"]
    packed = rl.token_loader({"text": texts}, 16, 2, tokenizer, engine="inline")
    assert docs.documents(packed) == tokenizer(texts[:2])["input_ids"]


def test_a_python_tokenizers_key_in_the_cache_follows_its_settings_and_not_the_order_of_its_sets():
    first, second, other = (transformers.ByT5Tokenizer(split_special_tokens=split) for split in (False, False, True))
    first.seen, second.seen, other.seen = {0, 8}, {8, 0}, {0, 8}
    assert Tokenizer(first).exact == Tokenizer(second).exact != Tokenizer(other).exact


KEYS = """
import transformers
from raydata_loaders.transforms.tokenizer import Tokenizer

class Own(transformers.CTRLTokenizer):
    pass

letters = {letter: at for at, letter in enumerate(["<s>", "<pad>", "</s>", "<unk>", *"▁act"])}
fast = transformers.NllbTokenizer(letters, [], src_lang="eng_Latn", tgt_lang="deu_Latn")
for tokenizer in (transformers.CTRLTokenizer("vocab.json", "merges.txt"), Own("vocab.json", "merges.txt"), fast):
    key = Tokenizer(tokenizer, target=True).exact
    tokenizer(["cat", "a cat"], truncation=True, max_length=3, padding=tokenizer.is_fast)
    assert Tokenizer(tokenizer, target=True).exact == key
    print(key, Tokenizer(tokenizer).exact)
"""


def test_a_tokenizers_key_in_the_cache_is_the_same_after_its_use_and_in_another_process(tmp_path):
    write(tmp_path / "vocab.json", json.dumps({"<unk>": 0, "a": 1, "c@@": 2, "at": 3}))
    write(tmp_path / "merges.txt", "#version: 0.2\na t</w>\n")
    command = [sys.executable, write(tmp_path / "keys.py", KEYS)]
    first, second = (processes.run(command, cwd=tmp_path, env={"PYTHONHASHSEED": seed})[1] for seed in "12")
    assert first == second


def test_a_python_tokenizer_whose_code_was_edited_does_not_get_the_cached_ids():
    def edited(word):
        class Own(transformers.ByT5Tokenizer):
            def _tokenize(self, text):
                return super()._tokenize(text.replace("cat", word))

        return Own()

    for word in ("dog", "mouse"):
        assert rows(load({"text": ["cat"]}, tokenizer=edited(word))) == [edited(word)("cat")["input_ids"]]


@pytest.mark.parametrize("kind", ["sentences", "tokens"])
def test_prepare_reuses_nothing_from_a_tokenizer_with_the_same_vocabulary_and_other_rules(kind, tmp_path):
    path, store = docs.jsonl(tmp_path / "a.jsonl", ["w1 w2"]), tmp_path / "store"
    for word, written in [("w3", 1), ("w4", 1), ("w4", 0)]:
        tokenizer = docs.raw_tokenizer("<s> $A </s>")
        tokenizer.normalizer = tokenizers.normalizers.Replace("w2", word)
        if kind == "sentences":
            counts = rl.prepare(load(path, tokenizer=tokenizer), store)
            found = rows(load(store))
        else:
            counts = rl.prepare(rl.token_loader(path, 8, 1, tokenizer, engine="inline"), store)
            found = docs.documents(rl.token_loader(store, 8, 1, engine="inline"))
        assert (found, counts["written"]) == ([docs.ids_of(f"<s> w1 {word} </s>")], written)


def test_a_subclass_of_a_fast_tokenizer_has_its_say():
    class Lower(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__([each.lower() for each in text], **options)

    tokenizer = Lower(tokenizer_object=docs.raw_tokenizer("<s> $A </s>"), eos_token="</s>")
    expected = [docs.ids_of("<s> w1 w2 </s>")]
    assert rows(load({"text": ["W1 w2"]}, tokenizer=tokenizer)) == expected
    assert docs.documents(rl.token_loader({"text": ["W1 w2"]}, 8, 1, tokenizer, engine="inline")) == expected


def test_special_tokens_in_a_text_are_split_if_the_tokenizer_says_so():
    backend = docs.raw_tokenizer("$A")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for split in (False, True):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, split_special_tokens=split)
        (found,) = rows(load({"text": ["w1 </s>"]}, tokenizer=tokenizer))
        assert found == tokenizer("w1 </s>")["input_ids"] and (2 in found) != split


def test_lists_of_words_are_divided_further():
    words = [["a", "cat"], [], ["Katze"]]
    for tokenizer in (multilingual(), transformers.ByT5Tokenizer()):
        expected = [tokenizer(each or "", is_split_into_words=bool(each))["input_ids"] for each in words]
        assert rows(load({"text": words}, tokenizer=tokenizer)) == expected


@pytest.mark.parametrize("options", [{"text": ["en", "de"]}, {"text": "en", "target": "de"}])
@pytest.mark.parametrize("value", ["w2", [7]])
def test_a_null_has_the_same_ids_whether_or_not_its_file_has_other_values(value, options, tmp_path):
    for name, values in {"a": [value, None], "b": [None]}.items():
        write(tmp_path / f"{name}.jsonl", "".join(json.dumps({"en": "w1", "de": each}) + "\n" for each in values))
    loader = load(tmp_path, tokenizer=docs.raw_tokenizer("<s> $A </s>"), **options)
    empty = docs.ids_of("<s> </s>") if isinstance(value, str) else []
    assert rows(loader, "labels" if "target" in options else "de")[1:] == [empty, empty]
