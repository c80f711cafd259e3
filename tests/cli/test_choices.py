"""`inspect` on a choice of samples, after a state, and on errors that repeat."""

import itertools
import json
from collections import Counter

import pytest
from pyarrow.compute import field

import raydata_loaders as rl
from tests import inputs
from tests.choosing.rows import as_files, plain_rows
from tests.streams import run_ranks

COLUMNS = ["--recipe", "sentences", "--set", "text=text", "--set", "columns=label"]


def listed(report):
    return [(sample["rank"], sample["id"]) for sample in json.loads(report)["batch"]]


def by_rank(step):
    return [(rank, sample) for rank, batch in enumerate(step) for sample in batch["id"][batch["valid"]].tolist()]


def test_inspect_shows_what_a_choice_kept_of_each_class_and_its_line_makes_that_loader(cli, ray_cluster, tmp_path):
    rows, calls = plain_rows(), "filter((field('n') > 3) & (field('label') != 'd')).resample('label', epoch_samples=90)"
    arguments = ["inspect", as_files(rows, tmp_path), *COLUMNS, "--choose", calls, "--batch", 1]
    found = json.loads(cli(*arguments, "--json"))
    sizes, kept = Counter(row["label"] for row in rows), Counter(row["label"] for row in rows[4:])
    expected = {name: {"kept": kept[name], "of": sizes[name], "share": pytest.approx(1 / 3)} for name in "abc"}
    assert found["chosen"]["classes"] == {"label": {**expected, "d": {"kept": 0, "of": 4}}}
    assert (found["samples"], found["chosen"]["kept"], found["steps"]) == (48, 41, 3)
    loader = eval(found["python"], {"rl": rl, "field": field})
    assert [sample["id"] for sample in found["batch"]] == loader.batch(1)["id"].tolist()
    text = cli(*arguments)
    assert "Chosen: 41 of 48, for 90 samples an epoch" in text and "with none left of 1 classes" in text
    assert "33.3% of an epoch" in text and "from pyarrow.compute import field" in text
    for wrong in ("filter(", "metadata()", "filtre(1)", "resample('lable')"):
        with pytest.raises(SystemExit, match="^error: "):
            cli(*arguments[:-3], wrong)


@pytest.mark.parametrize("repeat", [False, True])
def test_inspect_lists_a_step_after_a_state_as_the_run_would_have_it(repeat, cli, tmp_path):
    path = inputs.byte_files(tmp_path / "src")
    loader = rl.byte_loader(path, 16, 4, seed=7, engine="inline").split([0.8, 0.2])[0].select([3], invert=True)
    state = run_ranks(loader, 2)[1][0]
    inputs.write(tmp_path / "state.json", json.dumps(state))
    arguments = ["inspect", path, "--state", tmp_path / "state.json", "--world-size", 3, "--json"]
    with pytest.raises(SystemExit, match="Repeat those calls in --choose"):
        cli(*arguments)
    arguments += ["--choose", "select([3], invert=True)"]

    def run(rank):
        own = loader.with_options()
        own.load_state_dict(state)
        while True:
            yield from own.iter_torch_batches(rank=rank, world_size=3, repeat=repeat)

    steps = list(itertools.islice(zip(*map(run, range(3)), strict=True), 5))
    assert listed(cli(*arguments, "--batch", 0)) == by_rank(steps[0])
    for number in (1, 4):
        assert listed(cli(*arguments, "--batch", number, "--loop", "repeat" if repeat else "epochs")) == by_rank(
            steps[number]
        )
    with pytest.raises(SystemExit, match="Pass --loop epochs or --loop repeat"):
        cli(*arguments, "--batch", 4)
    for text in ("[1]", "\x80 no JSON"):
        with pytest.raises(SystemExit, match="is no state"):
            cli("inspect", path, "--state", inputs.write(tmp_path / "other.json", text))


def test_inspect_lists_and_draws_resampled_rows_of_tokens(cli, tmp_path):
    path, calls = as_files(plain_rows(), tmp_path / "raw"), "resample('label')"
    flags = ["--recipe", "tokens", "--set", "text=text", "--set", "seq_len=24", "--batch-size", 4, "--choose", calls]
    found = json.loads(cli("inspect", path, *flags, "--batch", 3, "--json", "--plot", tmp_path / "a.svg"))
    loader = rl.token_loader(path, 24, 4, engine="inline").resample("label")
    rows = loader.locate(loader.batch(3)["id"])
    assert [sample["documents"] for sample in found["batch"]] == [row["documents"] for row in rows]


def test_a_repeated_error_is_shown_once_with_its_count(cli, tmp_path):
    lines = ["text\tlabel", *["a b\tx", "c d\ty"] * 200, *("e\tx" + "\t1" * (1 + at % 3) for at in range(30)), "f g\t"]
    report = cli("inspect", inputs.write(tmp_path / "a.tsv", "\n".join(lines)), *COLUMNS)
    bad = report.split("Bad (31; --json lists all):\n")[1].split("\n\n")[0].splitlines()
    assert len(bad) == 2 and "line 402" in bad[0] and "(30 times, last at " in bad[0] and "line 432" in bad[1]
