"""Ray's methods that read a Dataset twice give the right rows, or are refused."""

import numpy as np
import pytest
import ray.data
from ray import cloudpickle

import raydata_loaders as rl

pytestmark = pytest.mark.usefixtures("ray_cluster")

COUNT = 200


def table(**options):
    return rl.read_table({"x": np.arange(COUNT)}, **options)


def doubled(batch):
    return {**batch, "y": 2 * batch["x"]}


def in_order(dataset):
    dataset.context.execution_options.preserve_order = True
    return dataset


def assert_partition(parts):
    values = [[row["x"] for row in part.take_all()] for part in parts]
    assert all(values) and sorted(sum(values, [])) == list(range(COUNT))


@pytest.mark.parametrize("seed", [None, 0])
def test_a_split_by_position_of_shuffled_rows_is_refused_after_any_operator(seed):
    shuffled = in_order(table(shuffle=True, seed=seed))
    for dataset in (shuffled, shuffled.map_batches(doubled).limit(50), in_order(ray.data.range(3)).union(shuffled)):
        with pytest.raises(rl.LoaderError, match="subset="):
            dataset.streaming_train_test_split(0.25, seed=seed)


def test_a_process_that_only_unpickles_the_dataset_refuses_too():
    @ray.remote(num_cpus=0)
    def split(pickled):
        try:
            cloudpickle.loads(pickled).streaming_train_test_split(0.25)
        except Exception as error:
            return str(error)

    assert "subset=" in ray.get(split.remote(cloudpickle.dumps(table(shuffle=True))))


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 1, "epoch": 2}])
def test_a_split_by_position_needs_an_order_that_repeats(options):
    with pytest.raises(rl.LoaderError, match="subset="):
        table(**options).streaming_train_test_split(0.25)
    assert_partition(in_order(table(**options)).map_batches(doubled).streaming_train_test_split(0.25, seed=3))


def test_splits_by_hash_and_of_kept_blocks_are_disjoint():
    shuffled = table(shuffle=True).map_batches(doubled)
    assert_partition(shuffled.streaming_train_test_split(0.25, split_type="hash", hash_column="id"))
    assert_partition(shuffled.train_test_split(0.25))
    assert_partition(shuffled.split(2))
    assert_partition(shuffled.split_at_indices([10, 50]))


def test_rows_that_are_packed_anew_cannot_be_split_by_their_ids(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(400, dtype=np.uint16) % 10)
    packed = rl.read_tokens(tmp_path / "tokens.npy", seq_len=8, shuffle=True)
    with pytest.raises(rl.LoaderError, match="share documents.*subset="):
        packed.streaming_train_test_split(0.25, split_type="hash", hash_column="id")


@pytest.mark.skipif(not hasattr(ray.data.Dataset, "zip"), reason="Ray has dropped zip")
@pytest.mark.filterwarnings("ignore:.*zip")
def test_zip_pairs_each_row_with_itself_or_is_refused():
    def zipped(dataset):
        return dataset.zip(dataset.map_batches(doubled).select_columns(["y"]))

    with pytest.raises(rl.LoaderError, match="shuffle=False"):
        zipped(table(shuffle=True, seed=0))
    with pytest.raises(rl.LoaderError, match="shuffle=False"):
        ray.data.range(COUNT).zip(table(shuffle=True))
    pairs = [(row["x"], row["y"]) for row in zipped(table(shuffle=True, seed=0, epoch=1)).take_all()]
    assert sorted(pairs) == [(x, 2 * x) for x in range(COUNT)]


def test_rays_own_datasets_are_left_alone():
    table()
    assert len(ray.data.range(8).streaming_train_test_split(test_size=0.25)) == 2
