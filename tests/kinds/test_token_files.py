"""Token files give their ids exactly, from where they lie."""

import io
import random

import numpy as np
import pytest

import raydata_loaders as rl
from raydata_loaders.kinds.tokens import file_scan, scan
from tests import documents as docs
from tests.inputs import write
from tests.streams import assert_same

DOCUMENTS = [*docs.ended([5, 1, 40, 16, 17, 2, 90, 3]), [7, 8, 9]]
TOKENS = docs.flat(DOCUMENTS)


def load(paths, seq_len=16, **options):
    return rl.token_loader(paths, seq_len, 3, engine="inline", **options)


def bare(tokens, dtype="uint16"):
    return np.array(tokens, dtype).tobytes()


def npy(values):
    np.save(stream := io.BytesIO(), values)
    return stream.getvalue()


def llm_c(tokens, magic=20240520, dtype="uint16"):
    return bare([magic, 1, len(tokens), *[0] * 253], "int32") + bare(tokens, dtype)


FORMS = {
    "bare": ("a.bin", bare(TOKENS), "uint16"),
    "bare bytes": ("a.tokens", bare(TOKENS, "uint8"), np.uint8),
    "bare under a name of NumPy's": ("a.npy", bare(TOKENS, "uint32"), "uint32"),
    "npy": ("a.npy", npy(np.array(TOKENS, np.uint64)), None),
    "llm.c": ("a.bin", llm_c(TOKENS), None),
    "llm.c for Llama": ("a.bin", llm_c(TOKENS, 20240801, "uint32"), "uint32"),
}


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_is_one_document_unless_an_end_token_divides_it(form, packing, tmp_path):
    name, data, dtype = FORMS[form]
    path = write(tmp_path / name, data)
    assert docs.documents(load(path, dtype=dtype, packing=packing)) == [TOKENS]
    assert docs.documents(load(path, dtype=dtype, packing=packing, eos=0, eos_first=False)) == DOCUMENTS


def test_llm_c_has_the_end_token_before_each_document_and_an_older_state_names_the_way_back(tmp_path):
    documents = [[7, 8], [0, 5, 6], [0, 9]]
    path = write(tmp_path / "a.bin", llm_c(docs.flat(documents)))
    assert docs.documents(load(path, eos=0)) == documents
    assert (
        docs.documents(load(write(tmp_path / "a.npy", npy(docs.flat(documents))), eos=0, eos_first=True)) == documents
    )
    assert docs.documents(load(write(tmp_path / "b.bin", llm_c([5, 0, 6, 0])), eos=0)) == [[5, 0], [6, 0]]
    with pytest.raises(rl.LoaderError, match="eos_first=False"):
        load(path, eos=0).load_state_dict(load(path, eos=0, eos_first=False).state_dict())


@pytest.mark.parametrize("piece_bytes", [1 << 20, 50])
@pytest.mark.parametrize(("pad", "left"), [(2, False), (0, False), (3, False), (3, True)])
def test_the_padding_of_an_arrays_rows_is_in_no_document(pad, left, piece_bytes, tmp_path, monkeypatch):
    documents = docs.ended([3, 8, 5, 2, 6], eos=2)
    rows = [[pad] * (8 - len(each)) + each if left else each + [pad] * (8 - len(each)) for each in documents]
    path, tokenizer = write(tmp_path / "a.npy", npy(np.array(rows, np.int32))), docs.chat_tokenizer()
    tokenizer.pad_token = docs.WORDS[pad]
    monkeypatch.setattr(file_scan, "SEARCHED_BYTES", piece_bytes)
    loader = load(path, tokenizer=tokenizer) if left else load(path, eos=2)
    rl.prepare(loader, tmp_path / "store", shuffle=True)
    assert docs.documents(loader) == docs.documents(load(tmp_path / "store")) == documents
    assert sum(part.stats()["tokens"] for part in loader.split([3, 2])) == 24
    if not left:
        with pytest.raises(rl.LoaderError, match=f"runs of the id {pad}, which may be padding. Pass eos="):
            load(path)


def test_an_index_that_lists_no_documents_has_one_for_each_sequence(tmp_path):
    index = docs.megatron(tmp_path / "a.bin", DOCUMENTS).with_suffix(".idx")
    data = index.read_bytes()
    write(index, data[:26] + bare([1], "int64") + data[34 : -8 * len(DOCUMENTS)])
    assert docs.documents(load(tmp_path)) == DOCUMENTS


@pytest.mark.parametrize("named", ["", "a_text.bin", "a_text.idx", "a_text", "*.bin"])
def test_megatrons_index_gives_the_documents_however_the_pair_is_named(named, tmp_path):
    docs.megatron(tmp_path / "a_text.bin", [[], *DOCUMENTS, []], "int32", sentence=7)
    loader = load(tmp_path / named, eos=7)
    assert docs.documents(loader) == DOCUMENTS and loader.stats()["counts"]["empty_documents"] == 2


def test_a_new_index_over_the_same_tokens_is_read_again_and_refuses_the_old_state(tmp_path):
    path = docs.megatron(tmp_path / "data" / "a.bin", [[1, 2], [3, 4, 5]])
    state = load(path).state_dict()
    rl.prepare(load(path), tmp_path / "store")
    other = docs.megatron(tmp_path / "other.bin", [[1, 2, 3], [4, 5]], sentence=2)
    other.with_suffix(".idx").replace(path.with_suffix(".idx"))
    rl.prepare(load(path), tmp_path / "store")
    assert docs.documents(load(path)) == docs.documents(load(tmp_path / "store")) == [[1, 2, 3], [4, 5]]
    with pytest.raises(rl.LoaderError, match="contents differ"):
        load(path).load_state_dict(state)


def test_the_rows_of_an_array_are_documents_and_files_of_another_width_are_refused(tmp_path):
    write(tmp_path / "a.npy", npy(np.array([[1, 2, 3], [4, 0, 6]], np.int64)))
    write(tmp_path / "b.npy", npy(np.array([(1 << 31) - 1, 0, 9], np.uint64)))
    write(tmp_path / "c.npy", npy(np.zeros(0, np.int8)))
    assert docs.documents(load(tmp_path)) == [[1, 2, 3], [4, 0, 6], [(1 << 31) - 1, 0, 9]]
    assert docs.documents(load(tmp_path, eos=0)) == [[1, 2, 3], [4, 0], [6], [(1 << 31) - 1, 0], [9]]
    assert load(tmp_path).stats()["counts"] == {"empty_documents": 1}
    write(tmp_path / "d.npy", npy(np.ones(3, np.uint16)))
    with pytest.raises(rl.LoaderError, match="b.npy has int64 ids, and .*d.npy has uint16 ids.*mix them"):
        load(tmp_path)


@pytest.mark.parametrize("trial", range(12))
def test_where_a_scan_cuts_files_and_long_documents_does_not_change_the_rows(trial, tmp_path, monkeypatch):
    rng, kind = random.Random(trial), ("ended", "unmarked", "megatron")[trial % 3]
    tokens = docs.ended([rng.choice([1, 2, 8, 16, 33, 150]) for _ in range(20)], seed=trial)
    for name in ("a.bin", "b.bin"):
        if kind == "megatron":
            docs.megatron(tmp_path / "data" / name, tokens, sentence=9)
        else:
            write(tmp_path / "data" / name, llm_c(docs.flat(tokens)[:-1]))
    options = {"eos": 0 if kind == "ended" else None, "packing": rng.choice(["best_fit", "concat"])}

    def streams(path):
        loader = load(path, **options, shuffle_run=1)
        parts = loader.split([0.5, 0.5], stable=False) + ([] if kind == "unmarked" else loader.split([0.5, 0.5]))
        return [batch for each in (loader, *parts) for batch in each]

    whole = streams(tmp_path / "data")
    monkeypatch.setattr(scan, "LONGEST", rng.choice([7, 50]))
    for name in ("SEARCHED_BYTES", "PIECE_BYTES"):
        monkeypatch.setattr(file_scan, name, rng.choice([64, 101, 400]))
    assert_same(streams(tmp_path / "data"), whole)
    rl.prepare(load(tmp_path / "data", **options), tmp_path / "store", shuffle=trial % 2 == 0)
    assert_same(streams(tmp_path / "store"), whole)


def test_a_file_of_five_billion_tokens_is_read_in_place(tmp_path, cache):
    count = 5 * 10**9 + 3
    with open(tmp_path / "a.bin", "wb") as file:
        file.seek(2 * (count - 1005))
        file.write(bare(range(1005)))
    loader = load(tmp_path, 1000, dtype="uint16", shuffle=False)
    assert (loader.num_samples, loader.stats()["documents"], loader.stats()["tokens"]) == (5 * 10**6 + 1, 1, count)
    assert loader.batch(len(loader) - 1)["input_ids"][1:].flatten()[:1004].tolist() == [*range(2, 1005), 0]
    assert sum(path.stat().st_size for path in cache.rglob("*.*")) < 1 << 20
    with pytest.raises(rl.LoaderError, match="there is only one. Mark its documents with eos="):
        loader.split([0.9, 0.1])


@pytest.mark.parametrize(
    ("name", "data", "options", "words"),
    [
        ("a.bin", bare(TOKENS), {"on_error": "skip"}, 'no header.*dtype="uint16"'),
        (
            "a.bin",
            bare(TOKENS) + b"x",
            {"dtype": "uint16"},
            "355 bytes are no whole number of uint16 ids. Check dtype=",
        ),
        ("a.bin", llm_c(TOKENS)[:-2], {}, "promises 1,378 bytes, but it has 1,376"),
        ("a.bin", llm_c(TOKENS), {"dtype": "int32"}, "are uint16, not int32. Drop dtype="),
        ("a.bin", bare([1, 1 << 31], "uint32"), {"dtype": "uint32"}, "id 2,147,483,648 at token 1"),
        ("a.bin", bare([1, -100], "int16"), {"dtype": "int16"}, "id -100 at token 1"),
        ("a.bin.gz", b"\x1f\x8b", {"dtype": "uint16"}, "Unpack it"),
        ("a.npy", npy(np.zeros(3)), {}, r"float64 \[3\], not token ids"),
        ("a.npy", npy(np.zeros(3, ">u2")), {}, "little-endian"),
        ("a.npy", npy(np.zeros((2, 3), int, "F")), {}, "Fortran"),
        ("a.npy", npy(np.arange(9))[:40], {}, "damaged, or not a .npy file"),
        ("a.npy", npy(np.arange(9)), {"prompt": "q"}, "has no columns"),
        ("a.idx", b"", {}, "no such file"),
    ],
)
def test_a_bad_token_file_is_named_with_the_way_out(name, data, options, words, tmp_path):
    with pytest.raises(rl.LoaderError, match=f"{tmp_path}/a.*{words}"):
        load(write(tmp_path / name, data), **options)


@pytest.mark.parametrize(
    ("ending", "change", "words"),
    [
        (".bin", lambda data: data[:-2], "disagrees with it: it describes 354 bytes, and there are 352"),
        (".bin", lambda data: data + b"\0\0", "disagrees with it: it describes 354 bytes, and there are 356"),
        (".bin", lambda data: b"", "disagrees with it"),
        (".idx", lambda data: data[:34] + b"\6" + data[35:], "do not lie end to end"),
        (".idx", lambda data: data[:-8] + bare([3], "int64"), "do not cover its 9 sequences"),
        (".idx", lambda data: data[:-8], "is cut short"),
        (".idx", lambda data: b"TNTIDX" + data[6:], "is not a Megatron index"),
    ],
)
def test_an_index_that_disagrees_with_its_tokens_is_bad(ending, change, words, tmp_path):
    docs.megatron(tmp_path / "b.bin", DOCUMENTS)
    path = docs.megatron(tmp_path / "a.bin", DOCUMENTS).with_suffix(ending)
    write(path, change(path.read_bytes()))
    with pytest.raises(rl.LoaderError, match=f"a.bin: a.idx .*{words}"):
        load(tmp_path)
    assert docs.documents(load(tmp_path, on_error="skip")) == DOCUMENTS


@pytest.mark.parametrize("flatten", [False, True])
def test_an_id_beyond_the_tokenizer_is_found_by_the_scan_or_else_by_the_read(flatten, tmp_path, monkeypatch):
    path = docs.megatron(tmp_path / "a.bin", [[5] * 16, [6] * 15 + [45], [7] * 16])
    options = {"tokenizer": docs.raw_tokenizer(), "shuffle": False, "flatten": flatten}
    with pytest.raises(rl.LoaderError, match="id 45 at token 31, and the tokenizer's ids end at 44"):
        load(path, **options)
    monkeypatch.setattr(file_scan, "PROBED_TOKENS", 4)
    with pytest.raises(rl.LoaderError, match="a.bin, token 16: it has the id 45"):
        list(load(path, **options))
    (batch,) = load(path, on_error="skip", **options)
    assert batch["valid"].tolist() == [True, False, True]
    assert batch["input_ids"].flatten().tolist() == [5] * 16 + [0] * 16 + [7] * 16
    assert batch["labels"].flatten().tolist() == [-100] + [5] * 15 + [-100] * 17 + [7] * 15


@pytest.mark.parametrize(("written", "read"), [("uint32", "uint16"), ("uint16", "uint32"), ("uint64", "uint32")])
def test_ids_of_another_width_are_refused_with_their_dtype(written, read, tmp_path):
    path = write(tmp_path / "a.bin", bare(range(100, 900), written))
    with pytest.raises(rl.LoaderError, match=f'a.bin: read as {read}.*Pass dtype="{written}"'):
        load(path, dtype=read, on_error="skip")
    assert docs.flat(docs.documents(load(path, dtype=written))) == list(range(100, 900))


def test_an_end_token_that_no_file_has_gets_a_notice_and_a_tokenizer_brings_its_own(tmp_path):
    path = write(tmp_path / "a.bin", bare([5, 2, 6, 7, 2]))
    with pytest.warns(UserWarning, match="the end token, 9, is nowhere in the file"):
        load(path, dtype="uint16", eos=9)
    assert docs.documents(load(path, dtype="uint16", tokenizer=docs.raw_tokenizer())) == [[5, 2], [6, 7, 2]]


def test_a_folder_with_texts_beside_token_files_or_a_lone_index_is_not_guessed_at(tmp_path):
    docs.megatron(tmp_path / "a.bin", DOCUMENTS)
    write(tmp_path / "input.txt", "the same as text")
    with pytest.raises(rl.LoaderError, match=r"such as a.bin, and texts, such as input.txt.*\*\.bin"):
        load(tmp_path)
    assert docs.documents(load(tmp_path, dtype="uint16")) == DOCUMENTS
    docs.megatron(tmp_path / "b.bin", DOCUMENTS).unlink()
    with pytest.raises(rl.LoaderError, match="b.idx: its .bin is missing"):
        load(tmp_path, dtype="uint16")
