"""A Dataset's steps on the loader's runtime, against its loader and against Ray's own iterator."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import ray.data
import torch
from ray.data.expressions import col

import raydata_loaders as rl
from raydata_loaders.transforms import Bucket, Crop, CutAndMask, LogMel, Normalize, SpecAugment
from tests import inputs
from tests.streams import assert_same, assert_stream, by_id, ids, run_ranks, same

pytestmark = pytest.mark.usefixtures("ray_cluster")
SEEDED = {"shuffle": True, "seed": 3}


def table():
    return {"x": np.arange(23.0), "tags": [list(range(1, 2 + n % 4)) for n in range(23)], "note": ["a b"] * 23}


def documents():
    return {"input_ids": [list(range(1, 3 + n % 7)) for n in range(30)]}


# The reader, the loader, their input and keywords, and the steps that lead from the one to the other.
KINDS = {
    "bytes": (rl.read_bytes, rl.byte_loader, inputs.byte_files, {"context_size": 16}, [CutAndMask()]),
    "chess": (rl.read_chess, rl.chess_loader, inputs.chess_shards, {}, []),
    "sentences": (rl.read_sentences, rl.sentence_loader, inputs.corpus, {"columns": "label"}, []),
    "sessions": (rl.read_sessions, rl.session_loader, inputs.recordings, {}, []),
    "crops": (rl.read_audio, rl.audio_loader, inputs.clips, {"len_crop": 16}, []),
    "images": (rl.read_images, rl.image_loader, inputs.photos, {"size": 16}, []),
    "tables": (rl.read_table, rl.table_loader, lambda _: table(), {"columns": ["x", "tags"]}, []),
    "tokens": (rl.read_tokens, rl.token_loader, lambda _: documents(), {"seq_len": 8, "text": "input_ids"}, []),
}


def inline(dataset, batch_size=4, **options):
    return rl.dataset_loader(dataset, batch_size, engine="inline", **options)


def dataset_and_loader(kind, folder):
    read, load, make, keywords, steps = KINDS[kind]
    paths = make(folder)
    dataset = read(paths, **keywords, **SEEDED)
    for step in steps:
        dataset = dataset.map_batches(step)
    return dataset, load(paths, batch_size=4, engine="inline", **keywords, **SEEDED)


def assert_shared_keys(ones, others, least):
    for one, other in zip(ones, others, strict=True):
        keys = one.keys() & other.keys()
        assert len(keys) >= least
        assert all(torch.equal(one[key].double(), other[key].double()) for key in keys)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dataset_gives_the_samples_and_draws_of_its_loader(kind, tmp_path):
    dataset, loader = dataset_and_loader(kind, tmp_path)
    found = inline(dataset)
    for _ in range(2):
        assert_shared_keys(found, loader, len(loader.batch(0)))
    stream = list(found.iter_torch_batches(epoch=0))
    steps, states = run_ranks(inline(dataset), 3)
    assert_stream(steps, stream)
    if len(states) > 1:
        assert_stream(run_ranks(inline(dataset), 2, states[0])[0], stream[3:])


def assert_as_in_ray(dataset):
    """Batches of one row, so that neither side pads."""
    expected = {int(batch["id"]): batch for batch in dataset.iter_torch_batches(batch_size=1, collate_fn=rl.collate)}
    found = list(inline(dataset, 1))
    assert sorted(ids(found)) == sorted(expected)
    for batch in found:
        row = {"valid": torch.tensor([True]), **expected[int(batch["id"])]}
        assert same(dict(sorted(batch.items())), dict(sorted(row.items())))


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_keys_dtypes_and_values_of_rays_iterator(kind, narrow, tmp_path):
    read, _, make, keywords, _ = KINDS[kind]
    assert_as_in_ray(read(make(tmp_path), **keywords, **SEEDED, epoch=1, narrow=narrow))


def test_whole_clips_and_documents_are_as_in_ray_too(tmp_path):
    assert_as_in_ray(rl.read_audio(inputs.clips(tmp_path)))
    assert_as_in_ray(rl.read_tokens(documents(), text="input_ids"))


def in_parts(batch):
    for rows in (slice(1), slice(1, None)):
        yield {name: values[rows] for name, values in batch.items()}


STEPS = {
    "numpy": lambda ds: ds.map_batches(
        lambda b, n: {**b, "words": [len(t.split()) + n for t in b["note"]]}, fn_args=[2]
    ),
    "lists": lambda ds: ds.map_batches(lambda b: {**b, "y": [[0.5] * len(tags) for tags in b["tags"]]}),
    "arrays": lambda ds: ds.map_batches(lambda b: {**b, "y": [np.ones(3, "f4") for _ in b["x"]]}).map_batches(
        lambda b: {**b, "y": b["y"][:, :2]}
    ),
    "arrow": lambda ds: ds.map_batches(
        lambda t: t.append_column("n", pc.list_value_length(t["tags"])), batch_format="pyarrow"
    ),
    "pandas": lambda ds: ds.map_batches(lambda df: df.assign(y=df.x * 2, n=df.tags.map(len)), batch_format="pandas"),
    "rows": lambda ds: ds.map(lambda row: {**row, "y": sum(row["tags"]), "both": [*row["tags"], len(row["note"])]}),
    "parts": lambda ds: ds.map_batches(in_parts),
    "columns": lambda ds: ds.rename_columns({"x": "y"}).select_columns(["id", "y", "note"]),
    "added": lambda ds: ds.with_column("y", col("x") + 1).add_column("z", lambda df: df.y * 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_step_gives_what_it_gives_in_ray(name):
    dataset = STEPS[name](rl.read_table(table(), strings=True)).drop_columns(["note"])
    assert_as_in_ray(dataset)
    for alone, padded in zip(by_id(inline(dataset, 1)), by_id(inline(dataset, 5)), strict=True):
        assert alone.keys() == padded.keys()
        assert all(torch.equal(alone[key].sum(), padded[key].sum()) for key in alone)


def test_audio_steps_give_the_loaders_crops_also_inside_a_users_function(tmp_path):
    clips = rl.read_audio(inputs.clips(tmp_path), **SEEDED).map_batches(LogMel())
    loader = rl.audio_loader(tmp_path, batch_size=4, len_crop=16, seed=3, engine="inline")
    plain = list(inline(clips.map_batches(Crop(16))).iter_torch_batches(epoch=2))
    for one, other in zip(plain, loader.iter_torch_batches(epoch=2), strict=True):
        assert torch.equal(one["start"], other["start"]) and torch.allclose(one["mel"], other["mel"], atol=1e-3)
    for inside in (clips.map_batches(lambda b: Crop(16)(b)), clips.map_batches(lambda b: Crop(16)(b), batch_size=3)):
        assert_same(inline(inside).iter_torch_batches(epoch=2), plain)
    views = inline(clips.map_batches(lambda b: {"a": Crop(4)(b)["start"], "b": Crop(4)(b)["start"]}), 9).batch(0)
    assert not torch.equal(views["a"], views["b"])
    masked = clips.map_batches(Normalize(2, 1)).map_batches(SpecAugment())
    assert_same(inline(masked), inline(masked))


def noisy(batch):
    count = len(batch["id"])
    return {"a": np.random.random(count), "b": torch.rand(count), "c": [random.random() for _ in range(count)]}


def test_generators_are_seeded_around_a_function_and_put_back():
    dataset = rl.read_table(table()).map_batches(noisy)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    batches = list(inline(dataset))
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert_same(rl.dataset_loader(dataset, 4), batches)
    later = inline(dataset).batch(0, epoch=1)
    assert all(len({batch[key][0].item() for batch in [*batches, later]}) == 7 for key in "abc")


def test_a_worker_imports_torch_only_if_the_function_does_and_then_seeds_it():
    def late(batch):
        import sys

        had = "torch" in sys.modules
        return {"had": np.full(len(batch["id"]), had), "x": __import__("torch").rand(len(batch["id"]))}

    def has_torch(batch):
        import sys

        return {"has": np.full(len(batch["id"]), "torch" in sys.modules)}

    fresh = {"ray_remote_args": {"runtime_env": {"env_vars": {"FRESH_WORKER": "1"}}}}
    rows = rl.read_table(table())
    assert not any(batch["has"].any() for batch in rl.dataset_loader(rows.map_batches(has_torch), 4, **fresh))
    assert_same(rl.dataset_loader(rows.map_batches(late), 4, **fresh), inline(rows.map_batches(late)))


def test_a_function_sees_one_batch_in_calls_of_its_batch_size_and_may_sort_it():
    def sizes(batch):
        return {**batch, "seen": np.full(len(batch["id"]), len(batch["id"]))}

    def longest_first(batch):
        order = np.argsort(-batch["tags_lengths"], kind="stable")
        return {name: values[order] for name, values in batch.items()}

    rows = rl.read_table(table())
    assert inline(rows.map_batches(sizes), 7).batch(0)["seen"].tolist() == [7] * 7
    assert inline(rows.map_batches(sizes, batch_size=3), 7).batch(0)["seen"].tolist() == [3] * 6 + [1]
    batch = inline(rows.map_batches(longest_first).drop_columns(["id"]), 4).batch(0)
    assert batch["id"].tolist() == batch["x"].tolist() == [3, 2, 1, 0]


def test_shuffles_buckets_and_a_pinned_epoch_become_the_plan(tmp_path):
    rows = rl.read_sentences(inputs.corpus(tmp_path, 600), columns="label")
    loader = rl.sentence_loader(tmp_path, 8, columns="label", seed=5, engine="inline")
    assert ids(inline(rows, 8)) == list(range(600))
    assert ids(inline(rows.random_shuffle(seed=5), 8)) == ids(loader)
    assert ids(inline(rows.random_shuffle(), 8)) == ids(loader.with_options(seed=0))
    pinned = inline(rl.read_sentences(tmp_path, shuffle=True, seed=5, epoch=1), 8)
    assert ids(pinned) == ids(pinned) == ids(loader.iter_torch_batches(epoch=1))
    plain, bucketed = inline(rows.random_shuffle(), 8), inline(rows.random_shuffle().map_batches(Bucket("text", 8)), 8)
    assert sorted(ids(bucketed)) == sorted(ids(plain))
    assert bucketed.stats()["padding_share"] < plain.stats()["padding_share"] / 2
    with pytest.raises(rl.LoaderError, match="buckets"):
        bucketed.load_state_dict(plain.state_dict())
    with pytest.raises(rl.LoaderError, match=r"Bucket.*'label'"):
        inline(rows.map_batches(Bucket("label", 8)))


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda ds: ds.filter(lambda row: True), "Filter"),
        (lambda ds: ds.flat_map(lambda row: [row]), "FlatMap"),
        (lambda ds: ds.limit(3), "limit"),
        (lambda ds: ds.sort("x"), "Sort"),
        (lambda ds: ds.union(ds), "Union"),
        (lambda ds: ds.materialize(), "Read"),
        (lambda ds: ray.data.range(5).map_batches(noisy), "ReadRange"),
    ],
)
def test_a_step_that_changes_the_rows_is_named_with_the_way_out(step, name):
    with pytest.raises(rl.LoaderError, match=rf"(?i)({name}|InputData).*prepare"):
        inline(step(rl.read_table(table())))


def shorter(batch):
    return {name: values[1:] for name, values in batch.items()}


def uneven(batch):
    return {**batch, "y": np.zeros(3)}


def renumbered(batch):
    return {**batch, "id": batch["id"] + 100}


def failing(batch):
    return batch["missing"]


@pytest.mark.parametrize("function", [shorter, uneven, renumbered, failing])
@pytest.mark.parametrize("engine", ["inline", "ray"])
def test_a_function_that_goes_wrong_is_named_with_the_ids(function, engine):
    with pytest.raises(rl.LoaderError, match="ids 0, 1, 2, 3") as caught:
        next(iter(rl.dataset_loader(rl.read_table(table()).map_batches(function), 4, engine=engine)))
    assert function.__name__ in str(caught.value)
    assert isinstance(caught.value, KeyError) == (function is failing)


def test_text_may_pass_between_steps_and_is_named_if_it_remains():
    with pytest.raises(rl.LoaderError, match="'note' holds text"):
        inline(rl.read_table(table(), strings=True)).batch(0)
    loader = rl.table_loader(table(), 3, shuffle=False, engine="inline")
    worded = loader.map_batches(lambda batch: {**batch, "word": ["a" * int(x) for x in batch["x"]]})
    assert worded.map_batches(lambda batch: {"n": list(map(len, batch["word"]))}).batch(0)["n"].tolist() == [0, 1, 2]
    with pytest.raises(rl.LoaderError, match="'word' holds text"):
        worded.batch(0)


def test_one_padder_gives_labels_no_class_and_pads_lists_of_lists():
    columns = {"input_ids": [[5, 6], [7]], "labels": [[5, 6], [7]], "nested": [[[1], [2, 3]], []]}
    expected = {
        "input_ids": [[5, 6], [7, 0]],
        "labels": [[5, 6], [7, -100]],
        "nested": [[[1, 0], [2, 3]], [[0, 0], [0, 0]]],
    }
    items = [{name: columns[name][row] for name in ("input_ids", "labels")} for row in range(2)]
    two = {"x": [1, 2]}
    batches = [
        rl.collate(pa.table(columns)),
        inline(rl.read_table(two).map_batches(lambda batch: columns), 2).batch(0),
        rl.table_loader(two, 2, engine="inline").map_batches(lambda _: {**columns, "nested": [1, 2]}).batch(0),
        rl.dataset_loader(items, 2, shuffle=False, engine="inline").batch(0),
    ]
    for batch, count in zip(batches, (3, 3, 2, 2), strict=True):
        assert [batch[name].tolist() for name in list(expected)[:count]] == list(expected.values())[:count]
    with pytest.raises(rl.LoaderError, match="'word' holds text"):
        rl.collate(pa.table({"word": ["a", "bc"]}))


def test_a_bad_clip_is_not_valid_even_if_a_step_drops_that_column(tmp_path):
    folder = inputs.clips(tmp_path)
    clip = sorted(folder.rglob("*.flac"))[2]
    clip.write_bytes(clip.read_bytes()[:200] + bytes(clip.stat().st_size - 200))
    loader = inline(rl.read_audio(folder, on_error="skip").select_columns(["speaker"]))
    assert ids(loader) == [0, 1, 3, 4, 5, 6, 7, 8]
    assert [item["id"] for item in loader.stats()["skipped"]] == [2]


def test_a_batch_that_padding_would_take_past_the_limit_is_refused():
    rows = rl.read_table({"tags": [[1] * 100, *[[1]] * 7]}, limits={"batch_bytes": 4000})
    for dataset in (rows, rows.map_batches(lambda batch: batch)):
        assert inline(dataset, 4).batch(0)["tags"].shape == (4, 100)
        with pytest.raises(rl.LoaderError, match="batch_bytes"):
            inline(dataset, 8).batch(0)


def test_the_loaders_of_datasets_split_and_mix(tmp_path):
    windows = rl.read_bytes(inputs.byte_files(tmp_path), 16, **SEEDED).map_batches(CutAndMask())
    loader = rl.byte_loader(tmp_path, 16, 4, seed=3, engine="inline")
    for one, other in zip(inline(windows).split([0.5, 0.5]), loader.split([0.5, 0.5]), strict=True):
        assert_shared_keys(one, other, 5)
    cuts = [
        [[row["position"] for row in by_id(loader.iter_torch_batches(epoch=epoch))] for epoch in range(2)]
        for loader in (loader, loader.with_options(seed=4))
    ]
    mixed, passes = rl.mix({"a": inline(windows), "b": inline(windows, seed=4)}, {"a": 1, "b": 1}), {}
    for batch in itertools.islice(mixed.iter_torch_batches(repeat=True), 3 * len(loader)):
        for dataset, sample, cut in zip(*(batch[key].tolist() for key in ("dataset", "id", "position")), strict=True):
            passes[dataset, sample] = passes.get((dataset, sample), -1) + 1
            assert cut == cuts[dataset][passes[dataset, sample]][sample]
