"""What pads a row, on every way from data to a batch."""

import json

import numpy as np
import pytest
import soundfile
import torch

import raydata_loaders as rl

ROWS = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 1]]
KEYS = ("labels", "label_ids", "tags")
COLUMNS = dict.fromkeys(KEYS, ROWS)
PLAIN = {"engine": "inline", "shuffle": False}


def unpadded(batch):
    return {key: [row[:length] for row, length in zip(batch["a"], batch["a_lengths"], strict=True)] for key in KEYS}


def table(**options):
    return rl.table_loader(COLUMNS, 4, **PLAIN, **options)


def mapped(**options):
    return rl.table_loader({"a": ROWS}, 4, **PLAIN, **options).map_batches(unpadded)


def halves(make):
    return lambda **options: rl.mix(dict(zip("ab", make(**options).split([2, 2]), strict=True)), {"a": 1, "b": 1})


WAYS = {
    "table": table,
    "items": lambda **options: rl.dataset_loader([dict.fromkeys(KEYS, row) for row in ROWS], 4, **PLAIN, **options),
    "map": mapped,
    "between maps": lambda **options: mapped(**options).map_batches(lambda batch: batch),
    "mixture": halves(table),
    "mixture of maps": halves(mapped),
    "later": lambda **options: table().with_options(**options),
    "Dataset": lambda **options: rl.dataset_loader(rl.read_table(COLUMNS), 4, **PLAIN, **options),
}


@pytest.mark.parametrize("given", [None, {"labels": 0, "tags": -1}])
@pytest.mark.parametrize("way", [pytest.param(way, marks=[pytest.mark.cluster] * (way == "Dataset")) for way in WAYS])
def test_labels_are_padded_with_minus_100_and_all_else_with_0_unless_told_otherwise(way, given, request):
    if way == "Dataset":
        request.getfixturevalue("ray_cluster")
    batch = WAYS[way](pad_values=given).batch(0)
    for key, fill in ({"labels": -100, "label_ids": -100, "tags": 0} | (given or {})).items():
        assert batch[key].tolist() == [ROWS[at] + [fill] * (4 - len(ROWS[at])) for at in batch["id"]]


def test_a_type_that_cannot_hold_the_value_is_widened_and_rows_may_have_axes():
    columns = {
        "labels": [np.array(row, np.uint8) for row in ROWS[:2]],
        "points": [np.ones((len(row), 2), np.float32) for row in ROWS[:2]],
    }
    batch = rl.table_loader(columns, 2, pad_values={"points": np.nan}, **PLAIN).batch(0)
    assert batch["labels"].tolist() == [[1, 2, 3], [4, -100, -100]]
    np.testing.assert_equal(batch["points"][1].numpy(), [[1, 1], [np.nan] * 2, [np.nan] * 2])


def test_other_kinds_take_it_too(tmp_path):
    texts = {"text": ["a b", "a"]}
    assert rl.sentence_loader(texts, pad_values={"text": -1}, **PLAIN).batch(0)["text"][:, 1].tolist()[1] == -1
    tokens = rl.token_loader(texts, 4, 2, packing="none", pad_values={"input_ids": 300}, **PLAIN)
    assert tokens.batch(0)["input_ids"].tolist() == [[97, 32, 98, 256], [97, 256, 300, 300]]
    for seconds in (1, 2):
        soundfile.write(tmp_path / f"{seconds}.wav", np.full(16000 * seconds, 0.25), 16000)
    fills = {"mel": -9, "audio": 2}
    batch = rl.audio_loader(tmp_path, None, 2, outputs=list(fills), pad_values=fills, **PLAIN).batch(0)
    for key, length in (("mel", batch["length"][0]), ("audio", 16000)):
        assert (batch[key][0, length:] == fills[key]).all() and (batch[key][0, :length] != fills[key]).all()


def test_a_state_from_when_labels_were_padded_with_zeros_names_the_keyword_that_restores_that():
    zeros = {"labels": 0, "label_ids": 0}
    state = table(pad_values=zeros).state_dict()
    assert "pad_values" not in state["fingerprint"]
    with pytest.raises(rl.LoaderError, match=f"pad_values={json.dumps(zeros)}"):
        table().load_state_dict(state)


def test_a_misspelt_key_and_a_value_that_does_not_fit_are_refused():
    with pytest.raises(rl.LoaderError, match="pad_values names tag,"):
        table(pad_values={"tag": -1}).batch(0)
    with pytest.raises(rl.LoaderError, match="whole number"):
        table(pad_values={"tags": 0.5}).batch(0)
    with pytest.raises(TypeError, match="dict from key to number"):
        table(pad_values=-100)


@pytest.mark.parametrize("batch_size", [1, 2, 6])
@pytest.mark.parametrize("change", [lambda row: [*row, 9], lambda row: row[:1], lambda row: row[1:]])
def test_rows_that_a_map_changes_get_their_lengths_also_where_all_are_equally_long(change, batch_size):
    rows = [[1, 2], [3, 4], *ROWS]

    def changed(batch):
        own = zip(batch["a"].tolist(), batch["a_lengths"], strict=True)
        return batch | {"a": [change(row[:length]) for row, length in own]}

    loader = rl.table_loader({"a": rows}, batch_size, **PLAIN)
    for mapped in (
        loader.map_batches(changed),
        loader.map_batches(lambda b: b | {"a": list(b["a"])}).map_batches(changed),
    ):
        assert [n for batch in mapped for n in batch["a_lengths"].tolist()] == [len(change(row)) for row in rows]


def test_a_list_of_rows_that_still_have_their_padding_keeps_their_lengths():
    loader = rl.table_loader({"a": ROWS}, 4, **PLAIN)
    for width, expected in ((4, [3, 1, 2, 4]), (2, [2, 1, 2, 2])):
        cut = loader.map_batches(lambda batch, width=width: batch | {"a": list(batch["a"][:, :width])})
        assert cut.batch(0)["a_lengths"].tolist() == expected


def test_bfloat16_is_padded_with_the_value_and_not_with_its_bits():
    rows = [torch.tensor(row, dtype=torch.bfloat16) for row in ROWS]
    options = {"pad_values": {"x": -1}, **PLAIN}
    items = rl.dataset_loader([{"x": row} for row in rows], 4, **options)
    tables = {str(len(row)): rl.table_loader({"x": row[None], "x_lengths": [len(row)]}, 4, **options) for row in rows}
    for loader in (items, rl.mix(tables, dict.fromkeys(tables, 1))):
        assert sorted(loader.batch(0)["x"].tolist()) == [row + [-1] * (4 - len(row)) for row in ROWS]
    with pytest.raises(rl.LoaderError, match="have 'item' as bfloat16"):
        rl.dataset_loader([rows[0], rows[0].float()], 2, **PLAIN).batch(0)
