"""A Dataset's `filter` by an expression, against the rows that Ray's own execution keeps."""

import numpy as np
import pytest
from ray.data import expressions
from ray.data.expressions import col

import raydata_loaders as rl
from raydata_loaders.runtime.ray import internals
from raydata_loaders.transforms import Bucket
from tests import inputs
from tests.choosing.rows import as_files, plain_rows
from tests.streams import assert_same, ids

pytestmark = pytest.mark.usefixtures("ray_cluster")


def inline(dataset):
    return rl.dataset_loader(dataset, 4, engine="inline")


def sentences(folder, **options):
    return rl.read_sentences(as_files(plain_rows(), folder), columns=["label", "n"], **options)


def table(folder):
    columns = {"x": [None if at % 5 == 0 else at / 10 for at in range(20)], "k": list("abcd" * 5), "m": [None, 1] * 10}
    with pytest.warns(UserWarning, match="NaN"):
        return rl.read_table(columns | {"v": [[1] * (at % 3 + 1) for at in range(20)]}, strings=True)


DATASETS = {
    "classes are ids": lambda folder: sentences(folder).filter(expr=(col("label") != 0) & (col("text_lengths") > 2)),
    "after other columns changed": lambda folder: (
        sentences(folder, include_paths=True)
        .rename_columns({"n": "number"})
        .with_column("label", col("number"))
        .drop_columns(["text"])
        .random_shuffle(seed=1)
        .filter(expr=(col("label") > 5) & ~col("path").str.contains("p1."))
        .select_columns(["id", "number"])
        .filter(expr=col("number").not_in([7, 41]))
    ),
    "nulls and NaN": lambda folder: (
        table(folder)
        .filter(expr=(col("x") != 0.7) & (col("k") != "c") & (col("m").is_null() | (col("v_lengths") > 1)))
        .select_columns(["id", "x"])
    ),
    "recordings": lambda folder: rl.read_sessions(inputs.recordings(folder)).filter(
        expr=col("session") + col("trial") < 4
    ),
}


@pytest.mark.parametrize("case", DATASETS)
def test_a_filter_keeps_the_rows_that_ray_keeps(case, tmp_path):
    dataset = DATASETS[case](tmp_path)
    expected = sorted(row["id"] for row in dataset.select_columns(["id"]).take_all())
    assert len(expected) > 2 and sorted(ids(inline(dataset))) == expected


@pytest.mark.parametrize("private_api", [True, False])
def test_a_shard_of_a_filtered_dataset_is_the_filtered_loader_and_can_skip(private_api, tmp_path, monkeypatch):
    if not private_api:
        monkeypatch.setattr(internals, "_EVALUATOR", "gone")
    rows = sentences(tmp_path, shuffle=True, seed=3).filter(expr=col("label") == 1)
    loader = rl.sentence_loader(tmp_path, 2, columns=["label", "n"], seed=3, engine="inline").filter(
        col("label") == "b"
    )
    shard = rl.DataConfig().configure({"train": rows}, 2, None, None)[1]["train"]
    with pytest.raises(rl.LoaderError, match="no size yet"):
        shard.skip(1)
    shard.load_state_dict(loader.state_dict())
    expected = list(loader.iter_torch_batches(rank=1, world_size=2))[1:]
    assert_same(
        *(
            [dict(sorted(batch.items())) for batch in each]
            for each in (shard.skip(1).iter_torch_batches(batch_size=2), expected)
        )
    )
    assert inline(rows.map_batches(Bucket("text", 2))).num_samples == loader.num_samples


def test_a_filter_that_the_index_cannot_answer_is_refused_with_the_column(tmp_path):
    rows, packed = sentences(tmp_path), rl.read_tokens({"text": [np.arange(1, 9)] * 4}, 4)
    refusals = [
        (
            "'n', which an earlier step may have made or changed",
            rows.map_batches(lambda b: b).filter(expr=col("n") > 1),
        ),
        ("'n', which an earlier step", rows.with_column("n", col("n") + 1).filter(expr=col("n") > 1)),
        ("'n', which an earlier step", rows.rename_columns({"n": "m"}).filter(expr=col("n") > 1)),
        ("'text', and without reading the rows only .*'text_lengths'", rows.filter(expr=col("text").list.len() > 1)),
        ("keeps none", rows.filter(expr=col("n") < 0)),
        ("packed rows.*subset=", packed.filter(expr=col("id") > 1)),
    ]
    if hasattr(expressions, "random"):
        refusals.append(("each rank might keep others", rows.filter(expr=expressions.random() < 0.5)))
    for message, dataset in refusals:
        with pytest.raises(rl.LoaderError, match=message):
            inline(dataset)
    with pytest.raises(rl.LoaderError, match="also draws them by class"):
        sentences(tmp_path, subset=inline(rows).resample("label"))
