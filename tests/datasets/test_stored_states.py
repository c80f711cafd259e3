"""States of Datasets, with the ids that followed each when it was saved."""

import json
from pathlib import Path

import pytest

import raydata_loaders as rl
from raydata_loaders.transforms import Bucket
from tests.integrations.test_ray_train import shards
from tests.streams import ids

pytestmark = pytest.mark.usefixtures("ray_cluster")

STORED = Path(__file__).parents[1] / "stored" / "v2" / "datasets"


def sentences(**options):
    return rl.read_sentences(STORED / "sentences.txt", **options)


CASES = {
    "buckets": (lambda: sentences(shuffle=True, seed=5).map_batches(Bucket("text", 2)), {}),
    "random_shuffle": (lambda: sentences().random_shuffle(seed=5), {}),
    "pinned epoch": (lambda: sentences(shuffle=True, seed=5, epoch=2), {}),
    "local shuffle": (sentences, {"local_shuffle_buffer_size": 9, "local_shuffle_seed": 4}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_of_a_dataset_goes_on_with_the_same_rows(name):
    make, arguments = CASES[name]
    case = json.loads((STORED / "cases.json").read_text())[name]
    (shard,) = shards(make())
    shard.load_state_dict(case["state"])
    assert ids(shard.iter_torch_batches(batch_size=2, **arguments)) == case["ids"]
