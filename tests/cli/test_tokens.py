import json
import struct

import numpy as np
import pytest

import raydata_loaders as rl
from tests import documents as docs
from tests.inputs import write

DOCUMENTS = docs.ended([3, 20, 5, 8, 4])


def loader_of(found, **modules):
    return eval(found["python"][:-1] + ", engine='inline')", {"rl": rl, **modules})


def token_file(kind, folder):
    ids = np.array(docs.flat(DOCUMENTS), np.uint16)
    if kind == "megatron":
        docs.megatron(folder / "a.bin", DOCUMENTS)
    elif kind == "npy":
        np.save(folder / "a.npy", ids)
    else:
        header = struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0") if kind == "llm.c" else b""
        write(folder / "a.bin", header + ids.tobytes())
    return {"megatron": [], "bare": ["--set", "dtype=uint16", "--set", "eos=0"]}.get(kind, ["--set", "eos=0"])


@pytest.mark.parametrize("kind", ["megatron", "npy", "llm.c", "bare"])
def test_token_files_show_their_tokens_documents_cuts_and_padding(kind, cli, tmp_path):
    flags = [*token_file(kind, tmp_path), "--set", "seq_len=16"]
    found = json.loads(cli("inspect", tmp_path, *flags, "--json"))
    totals = {"tokens": 40, "documents": 5, "share_cut": 0.2, "padding": round(8 / 48, 4)}
    assert found["packed"] == {"packing": "best_fit", "seq_len": 16, **totals} and found["lengths"]["max"] == 20
    loader = loader_of(found)
    assert docs.documents(loader) == DOCUMENTS
    shown = [int(word) for it in found["row"]["documents"] for word in it["stretches"][0]["text"].split()]
    assert shown + [0] * found["row"]["padding"] == loader.batch(0)["input_ids"][0].tolist()
    assert "5, of which 20.0% are cut" in cli("inspect", tmp_path, *flags)


def test_files_that_say_so_are_tokens_and_a_bare_one_says_how_to_be(cli, tmp_path):
    for kind, recipe, note in [
        ("megatron", "tokens", ""),
        ("npy", "tokens", "eos="),
        ("bare", "bytes", "dtype=uint16"),
    ]:
        (tmp_path / kind).mkdir()
        token_file(kind, tmp_path / kind)
        found = json.loads(
            cli(
                "inspect",
                tmp_path / kind,
                "--set",
                "batch_size=2",
                "--json",
                *["--set", "context_size=8"] * (kind == "bare"),
            )
        )
        assert found["recipe"] == recipe and note in " ".join(found["notes"]) and bool(note) == bool(found["notes"])
    assert "rl.token_loader" in cli("inspect", tmp_path / "megatron" / "a.idx")
    with pytest.raises(SystemExit, match=r"a\.bin: it has no header.* dtype="):
        cli("inspect", tmp_path / "bare", "--recipe", "tokens")


def test_prompts_are_marked_and_the_row_grows_to_hold_the_longest(cli, tmp_path):
    rows = [{"prompt": "Why not?", "completion": " Because."}, {"prompt": "é" * 600, "completion": " Not at all."}]
    path = docs.jsonl(tmp_path / "a.jsonl", rows)
    assert "--set prompt=prompt --set text=completion" in cli("inspect", path)
    printed = cli("inspect", path, "--recipe", "tokens", "--plot", tmp_path / "a.svg")
    assert "[[Why not?]] Because.<end>" in printed and "Because.&lt;end&gt;" in (tmp_path / "a.svg").read_text()
    assert printed.endswith("seq_len=2048, batch_size=8, prompt='prompt', text='completion')\n")
    cli("prepare", path, tmp_path / "store", "--recipe", "tokens", "--set", "seq_len=2048", "--engine", "inline")
    found = json.loads(cli("inspect", tmp_path / "store", "--json"))
    assert found["prepared"] and not found["bad"] and loader_of(found).stats()["documents"] == 2


def test_chats_ask_for_a_tokenizer_and_show_what_the_assistant_learns(cli, tmp_path):
    import transformers

    chat = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
    path = docs.jsonl(tmp_path / "a.jsonl", [{"turns": chat}])
    with pytest.raises(SystemExit, match="'turns' holds chats.*tokenizer="):
        cli("inspect", path)
    docs.chat_tokenizer().save_pretrained(tmp_path / "saved")
    flags = ["--set", f"tokenizer={tmp_path / 'saved'}"]
    printed = cli("inspect", path, *flags)
    assert "[[<user> w1 w2 </s> <assistant>]]w3 </s>" in printed and "  import transformers\n" in printed
    labels = loader_of(json.loads(cli("inspect", path, *flags, "--json")), transformers=transformers).batch(0)["labels"]
    assert labels[labels != -100].tolist() == docs.ids_of("w3 </s>")


def test_a_step_lists_the_documents_of_its_epoch_in_the_flattened_form_too(cli, tmp_path):
    path = docs.jsonl(tmp_path / "a.jsonl", docs.texts(40, 4))
    flags = ["--set", "seq_len=16", "--set", "flatten=True", "--batch-size", 50, "--batch", 3]
    found = json.loads(cli("inspect", path, *flags, "--json", "--plot", tmp_path / "a.png"))
    loader = loader_of(found)
    located = loader.locate(loader.batch(0, epoch=3)["id"], epoch=3)
    assert [row["documents"] for row in found["batch"]] == [row["documents"] for row in located]
    assert [it["document"] for it in found["row"]["documents"]] == [it["document"] for it in located[0]["documents"]]
    assert found["keys"]["max_length_q"] == {"shape": [], "dtype": "int"}


def test_alpacas_input_joins_the_prompt_and_sharegpt_is_known_for_chats(cli, tmp_path):
    rows = [
        {"instruction": "Say it briefly.", "input": text, "output": "It was late."} for text in ("", "It was so late.")
    ]
    found = json.loads(cli("inspect", docs.jsonl(tmp_path / "a.jsonl", rows), "--recipe", "tokens", "--json"))
    assert "prompt=['instruction', 'input'], text='output'" in found["python"]
    chat = [{"from": "human", "value": "w1"}, {"from": "gpt", "value": "w2"}]
    path = docs.jsonl(tmp_path / "b.jsonl", [{"conversations": chat, "note": "Some other words"}])
    docs.chat_tokenizer().save_pretrained(tmp_path / "model")
    assert "messages='conversations'" in cli("inspect", path, "--set", f"tokenizer={tmp_path / 'model'}")


def test_sentences_take_the_folder_of_a_tokenizer_too(cli, tmp_path):
    import transformers

    path = write(tmp_path / "a.txt", "w1 w2\nw3\n")
    docs.chat_tokenizer().save_pretrained(tmp_path / "saved")
    flags = ["--recipe", "sentences", "--set", f"tokenizer={tmp_path / 'saved'}", "--set", "shuffle=False", "--json"]
    batch = loader_of(json.loads(cli("inspect", path, *flags)), transformers=transformers).batch(0)
    assert batch["text"][0].tolist() == docs.chat_tokenizer()("w1 w2")["input_ids"]
