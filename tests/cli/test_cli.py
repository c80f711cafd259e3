import json

import matplotlib.image
import numpy as np
import pytest

import raydata_loaders as rl
from raydata_loaders.cli.main import main
from raydata_loaders.files.location import resolve
from tests import inputs, s3


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_inspect_recognises_raw_data_and_stores_and_its_line_loads_them(recipe, cli, tmp_path):
    raw = inputs.RECIPES[recipe][0](tmp_path / "raw", *([[900, 2000]] if recipe == "bytes" else []))
    assert "written now" in cli("prepare", raw, tmp_path / "store", "--engine", "inline")
    for path in (raw, tmp_path / "store"):
        arguments = ["inspect", path, "--batch-size", 2, "--world-size", 2, "--batch", 1]
        found = json.loads(cli(*arguments, "--json", "--plot", tmp_path / "batch.png"))
        assert (found["recipe"], found["prepared"], found["bad"]) == (recipe, path != raw, [])
        loader = eval(found["python"][:-1] + ", engine='inline')", {"rl": rl})
        assert found["samples"] == loader.num_samples and found["steps"] == -(-len(loader) // 2)
        assert [sample["id"] for sample in found["batch"]] == [*loader.batch(2)["id"], *loader.batch(3)["id"]]
        assert found["python"] in cli(*arguments) and matplotlib.image.imread(tmp_path / "batch.png").std() > 0.05


def test_inspect_finds_columns_labels_lengths_padding_and_bad_lines(cli, tmp_path):
    rows = "".join(f"{at};{text};{label}\n" for at, (text, label) in enumerate(inputs.sentences(400)))
    path = inputs.write(tmp_path / "a.csv", f"Survey\nn;Review;Sentiment\n{rows}oops\n")
    found = json.loads(cli("inspect", path, "--json"))
    assert found["python"].endswith("text='Review', columns=['Sentiment'], on_error='skip')")
    assert found["tables"] == {"Sentiment": {"pos": 200, "neg": 200}} and found["bad"][0]["place"] == "line 403"
    assert sum(item["samples"] for item in found["lengths"]["histogram"]) == 400
    assert found["padding"]["with_buckets"] < 0.2 < 0.4 < found["padding"]["without_buckets"]
    assert "names=['text', 'label']" in cli("inspect", inputs.write(tmp_path / "b.tsv", "a b\t1\nc d\t0\n"))
    assert "names=['label', 'text']" in cli(
        "inspect", inputs.write(tmp_path / "d.tsv", "ham\ta b\nspam\tc d\nham\te f\n")
    )
    assert "jobs.pgn_to_shards" in cli("inspect", inputs.write(tmp_path / "c.pgn", "1. e4 *"))


def test_batch_counts_on_past_the_first_epoch(cli, tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path), 16, 4, engine="inline")
    flags = ["--set", "context_size=16", "--batch-size", 4, "--world-size", 2, "--batch", 9, "--json"]
    found = json.loads(cli("inspect", tmp_path, *flags, "--loop", "epochs"))["batch"]
    assert [sample["id"] for sample in found] == [*loader.batch(2, epoch=2)["id"], *loader.batch(3, epoch=2)["id"]]


def test_errors_have_no_traceback(cli, tmp_path):
    path = inputs.write(tmp_path / "a.txt", "one\n")
    for arguments in (
        [tmp_path / "nope"],
        [path, "--set", "shufle=1"],
        [path, "--batch", -1],
        [path, "--recipe", "chess"],
    ):
        with pytest.raises(SystemExit, match="^error: "):
            cli("inspect", *arguments)


def test_an_error_that_asks_for_a_keyword_says_how_to_give_it(cli, tmp_path):
    np.savez(tmp_path / "a.npz", first=np.ones((2, 3, 4)), second=np.ones((2, 3, 4)))
    with pytest.raises(SystemExit, match=r"(?s)^error: \S+a\.npz: .* key=.*--set NAME=VALUE"):
        cli("inspect", tmp_path / "a.npz")
    assert "key='second'" in cli("inspect", tmp_path / "a.npz", "--set", "key=second")


def test_version_and_help(capsys):
    for flag, text in (("--version", rl.__version__), ("--help", "inspect")):
        with pytest.raises(SystemExit, match="0"):
            main([flag])
        assert text in capsys.readouterr().out


def test_the_cache_is_listed_and_cleared_and_nothing_else_is(cli, tmp_path, cache):
    mine = inputs.write(cache / "mine.txt", "keep")
    cli("inspect", inputs.byte_files(tmp_path))
    assert str(tmp_path) in cli("cache", "list") and str(tmp_path) in cli("cache", "clear")
    assert str(tmp_path) not in cli("cache", "list") and mine.exists() and not list(cache.rglob("*.arrow"))


def test_the_plot_of_sentences_has_their_words(cli, tmp_path):
    path = inputs.write(tmp_path / "a.txt", "quick brown fox\nlazy $dog$ 다람쥐\n")
    assert not json.loads(cli("inspect", path, "--plot", tmp_path / "a.svg", "--json"))["notes"]
    assert all(f">{word}<" in (tmp_path / "a.svg").read_text() for word in ("quick", "brown", "lazy", "다람쥐"))
    assert "font lacks" in cli("inspect", path, "--plot", tmp_path / "a.png")


def test_games_say_that_they_have_no_plot(cli, tmp_path):
    assert "No plot" in cli("inspect", inputs.write(tmp_path / "c.pgn", "1. e4 *"), "--plot", tmp_path / "a.png")


def test_no_control_character_of_a_file_reaches_the_terminal(capsys, tmp_path):
    red = "\x1b[31m\x9b\u202e"
    labelled = inputs.write(tmp_path / "a.tsv", f"text\t{red}label\nhello {red} you\t{red}pos\nbye now\tneg\n")
    bad = inputs.write(tmp_path / red / f"{red}.jsonl", '{"text": "a"}\nnot json\n').parent
    prepare = ["prepare", bad, tmp_path / f"{red}out", "--engine", "inline"]
    with pytest.raises(SystemExit) as error:
        main(list(map(str, prepare)))
    shown = [str(error.value)]
    for arguments in (
        ["inspect", labelled, "--batch", 0],
        ["inspect", labelled, "--recipe", "tokens"],
        ["inspect", bad],
        [*prepare, "--set", "on_error=skip"],
        ["verify", prepare[2]],
        ["cache", "list"],
    ):
        main(list(map(str, arguments)))
        shown.append("".join(capsys.readouterr()))
    assert all(r"\x1b[31m\x9b\u202e" in text and not set(text) & set("\x1b\x9b\u202e") for text in shown)


def test_inspect_says_how_storage_is_read_as_stats_does(cli, tmp_path):
    path = inputs.write(tmp_path / "a.bin", bytes(range(200)))
    assert "read       local: " in cli("inspect", path, "--set", "dtype=uint16")
    with s3.serve() as bucket:
        uri = bucket.uri("a.bin")
        resolve(uri).write_bytes(path.read_bytes())
        for access, limits in (("staged", {}), ("ranged", {"staged_bytes": 1})):
            assert (
                rl.token_loader(uri, 8, 2, dtype="uint16", limits=limits, engine="inline").stats()["access"] == access
            )
            assert f"read       {access}: " in cli("inspect", uri, "--set", "dtype=uint16", "--set", f"limits={limits}")


def test_a_line_break_in_a_name_cannot_forge_a_line_of_an_error(cli, tmp_path):
    path = inputs.write(tmp_path / "a\nloader = 1\n.jsonl", "not json\n")
    with pytest.raises(SystemExit) as error:
        cli("inspect", path, "--recipe", "sentences")
    first, second = str(error.value).split("\n")
    assert first.endswith("there are no samples.") and r"a\nloader = 1\n.jsonl, line 1" in second


def test_columns_do_not_replace_a_samples_place(cli, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "epoch,rank,file,row\n44,55,77,88\n")
    (sample,) = json.loads(cli("inspect", path, "--recipe", "table", "--batch", 0, "--json"))["batch"]
    assert [sample[name] for name in ("epoch", "rank", "file", "row")] == [0, 0, str(path), 0]
    assert [sample[name] for name in ("epoch_", "rank_", "file_", "row_")] == [44, 55, 77, 88]
