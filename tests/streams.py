"""Collecting and comparing streams of batches."""

import copy

import torch


def _bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def same(one, other):
    return list(one) == list(other) and all(
        one[key].dtype == other[key].dtype
        and one[key].shape == other[key].shape
        and torch.equal(_bits(one[key]), _bits(other[key]))
        for key in one
    )


def assert_same(ones, others):
    ones, others = list(ones), list(others)
    assert ones and [batch["id"].tolist() for batch in ones] == [batch["id"].tolist() for batch in others]
    assert all(map(same, ones, others))


def ids(batches):
    return [sample for batch in batches for sample in batch["id"][batch["valid"]].tolist()]


def by_id(batches):
    """Each valid row as a dict, in the order of the ids."""
    rows = {
        int(batch["id"][at]): {key: values[at] for key, values in batch.items()}
        for batch in batches
        for at in batch["valid"].nonzero().flatten()
    }
    return [rows[sample] for sample in sorted(rows)]


def run_ranks(loader, world_size, state=None, **options):
    """The steps of all ranks as lists of batches, and the state after each step."""
    ranks = [copy.copy(loader) for _ in range(world_size)]
    streams = []
    for rank, each in enumerate(ranks):
        if state is not None:
            each.load_state_dict(state)
        each.set_epoch(options.get("epoch", each.epoch))
        streams.append(each.iter_torch_batches(rank=rank, world_size=world_size, **options))
    steps, states = [], []
    for step in zip(*streams, strict=True):
        steps.append(step)
        states.append(ranks[0].state_dict())
        assert all(each.state_dict() == states[-1] for each in ranks)
    return steps, states


def real(steps):
    """The global stream, without fillers."""
    return [batch for step in steps for batch in step if batch["valid"].any()]


def assert_stream(steps, stream):
    """The ranks' `steps` are the batches of `stream`, which only the last step may cut into slices."""
    stream, before = list(stream), real(steps[:-1])
    slices, last = real(steps[-1:]), []
    for batch in stream[len(before) :]:
        own = []
        while sum(len(each["id"]) for each in own) < len(batch["id"]):
            own.append(slices.pop(0))
        last.append({key: torch.cat([each[key] for each in own]) for key in own[0]} if own[1:] else own[0])
    assert not slices
    assert_same(before + last, stream)


def texts(loader, key="text"):
    vocab = loader.vocab
    return [
        " ".join(vocab.decode(row[key][: row[f"{key}_lengths"]])) for row in by_id(loader.iter_torch_batches(epoch=0))
    ]
