"""Each shared keyword behaves as its scope says."""

import dataclasses
import pickle
from types import SimpleNamespace

import pyarrow.fs
import pytest

import raydata_loaders as rl
from raydata_loaders.options import DatasetOptions, Options, Scope, shared_by_datasets
from tests.streams import assert_same

OTHER_VALUES = {
    "batch_size": 2,
    "seed": 1,
    "shuffle": False,
    "shuffle_run": 2,
    "drop_last": True,
    "on_error": "skip",
    "max_errors": 1,
    "cache_dir": "elsewhere",
    "filesystem": pyarrow.fs.LocalFileSystem(),
    "prefetch": 5,
    "ray_remote_args": {"num_cpus": 0.5},
    "limits": {"requests": 3},
    "natural_order": False,
    "bucket_ties": "order",
    "pad_values": {"words": -1},
    "group": SimpleNamespace(rank=lambda: 0, size=lambda: 1),
}


@pytest.mark.parametrize("option", dataclasses.fields(DatasetOptions), ids=lambda option: option.name)
def test_every_option_declares_one_effect(option):
    assert (option.metadata["scope"] & Scope.EFFECT).value.bit_count() == 1


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", [option.name for option in dataclasses.fields(Options) if option.name != "engine"])
def test_with_another_value_a_state_is_refused_or_the_stream_is_the_same(name, mixed):
    rows = {"words": [[at] * (1 + at % 3) for at in range(40)]}
    loader = rl.table_loader(rows, 4, max_tokens=12, engine="inline")
    if mixed:
        loader = rl.mix({"a": loader, "b": loader}, {"a": 1, "b": 2})
    change = {name: OTHER_VALUES[name]}
    if name in Options.names(Scope.SCAN):
        with pytest.raises(rl.LoaderError, match="belongs to the scan"):
            loader.with_options(**change)
    elif name in Options.names(Scope.RUN):
        changed = loader.with_options(**change)
        assert changed.state_dict() == loader.state_dict()
        assert_same(changed, loader)
    else:
        with pytest.raises(rl.LoaderError, match=name):
            loader.with_options(**change).load_state_dict(loader.state_dict())


def test_readers_take_the_keywords_of_the_manual_and_no_others():
    taken = {"on_error", "max_errors", "cache_dir", "filesystem", "ray_remote_args", "limits", "natural_order"}
    taken |= {"shuffle", "seed", "epoch", "shuffle_run", "subset", "include_paths", "narrow"}
    for option in dataclasses.fields(DatasetOptions):
        keywords = {"seed": 0, option.name: option.default}
        if option.name in taken:
            shared_by_datasets(keywords)
        else:
            with pytest.raises(TypeError, match=option.name):
                shared_by_datasets(keywords)


def test_options_that_may_hold_keys_show_none():
    options = Options(
        cache_dir="s3://name:hunter2@bucket/cache",
        ray_remote_args={"runtime_env": {"env_vars": {"AWS_SECRET_ACCESS_KEY": "hunter2"}}},
    )
    assert "hunter2" not in repr(options)
    assert b"hunter2" not in pickle.dumps(options)
