"""Train a sentence classifier's head on a frozen encoder, which a pool of actors holds for all workers.

The workers only get each sentence's vector, so they stay on CPUs.
"""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray.data
import torch
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, train_sentences, training

_RANDOM_WIDTH = 256


class Pretrained(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(name, trust_remote_code=False)

    def forward(self, ids: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=real.long()).last_hidden_state


class Untrained(nn.Module):
    """A transformer with random weights. A pool seeds its constructor, so each actor of each run has the same ones."""

    def __init__(self, words: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, _RANDOM_WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_RANDOM_WIDTH, 4, 4 * _RANDOM_WIDTH, batch_first=True) for _ in range(layers)
        )

    def forward(self, ids: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        states = self.words(ids)
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=~real)
        return states


class Encode:
    """From a sentence's token ids to the mean of its tokens' vectors. Each actor makes the model once."""

    def __init__(self, make_model: Callable[[], nn.Module], text: str, label: str, device: str) -> None:
        self._model = make_model().to(device).eval()
        self._text, self._label, self._device = text, label, device

    @torch.inference_mode()
    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = batch[self._text]
        lengths = np.array([max(1, len(row)) for row in rows])  # An empty sentence is one token of padding.
        ids = np.zeros((len(rows), lengths.max()), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        real = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(self._device)
        states = self._model(torch.from_numpy(ids).to(self._device), real).float()
        means = (states * real[:, :, None]).sum(1) / real.sum(1, keepdim=True)
        return {"vector": means.cpu().numpy(), "label": batch[self._label]}


class Head(nn.Module):
    def __init__(self, width: int, classes: int, column: str) -> None:
        super().__init__()
        self.column = column
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return train_sentences.scores(self.layers(batch["vector"]), batch["label"], self.column)


@dataclass(frozen=True)
class Encoder:
    """`reading` has the keywords of `read_sentences` that give its token ids, and `tables` what a resume needs."""

    make: Callable[[], nn.Module]
    width: int
    reading: dict[str, Any]
    tables: dict[str, Any]


def _pretrained(args: argparse.Namespace) -> Encoder:
    try:
        import transformers
    except ImportError:
        raise rl.LoaderError('--model needs transformers. Run pip install ".[trainer]", or pass --untrained.') from None
    name = os.path.abspath(args.model) if os.path.isdir(args.model) else args.model
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise rl.LoaderError(
            f"{args.model}: the model cannot be loaded. Check --model, or with no network pass --untrained. {error}"
        ) from None
    most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", args.max_length))
    reading = {"tokenizer": tokenizer, "max_length": min(args.max_length, most)}
    return Encoder(functools.partial(Pretrained, name), config.hidden_size, reading, {})


def _untrained(args: argparse.Namespace, columns: Mapping[str, Any], known: Mapping[str, Any]) -> Encoder:
    vocab: rl.Vocab | None
    if "words" in known:  # Words that have come since are unknown to the head.
        vocab = rl.Vocab(known["words"], lowercase=True)
    else:
        rules = {"lowercase": True, "min_count": 2}
        vocab = rl.sentence_loader(args.data, tokenizer=rules, **{**columns, **flags.reading_options(args)}).vocab
    if vocab is None:
        raise rl.LoaderError(f"The column {args.text!r} holds token ids, and this job needs text.")
    make = functools.partial(Untrained, len(vocab), args.untrained)
    return Encoder(make, _RANDOM_WIDTH, {"vocab": vocab, "max_length": args.max_length}, {"words": list(vocab.tokens)})


def _flags() -> argparse.Namespace:
    parser = flags.parser(__doc__, batch_size=32, gpu_for="actor of the encoder")
    train_sentences.add_corpus_flags(parser)
    add = parser.add_argument
    add(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a text encoder of transformers: its name on the hub, or a folder that all nodes share",
    )
    add(
        "--untrained",
        type=flags.count,
        metavar="LAYERS",
        help="in place of --model, an encoder with random weights, which needs no download",
    )
    add("--actors", type=flags.count, help="the most copies of the encoder; if not given, as many as fit")
    add("--max-length", type=flags.count, default=128, help="tokens that are kept of a sentence")
    args = parser.parse_args()
    args.device, args.gpu = "cuda" if args.gpu else "cpu", False
    return args


def main() -> None:
    args = _flags()
    known = checkpoints.latest(args).tables
    columns = {"text": args.text, "columns": args.label, "names": args.names, "labels": known.get("labels")}
    encoder = _untrained(args, columns, known) if args.untrained else _pretrained(args)

    def encoded(paths: str, **shared: Any) -> ray.data.Dataset:
        rows = rl.read_sentences(paths, **{**columns, **encoder.reading, **shared})
        return rows.map_batches(rl.transforms.Bucket(args.text, args.batch_size)).map_batches(
            Encode,
            fn_constructor_args=[encoder.make, args.text, args.label, args.device],
            batch_size=args.batch_size,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=args.actors),
            num_gpus=1 if args.device == "cuda" else None,
        )

    options = {"shuffle": True, "seed": args.seed, **flags.reading_options(args)}
    train = rl.dataset_loader(encoded(args.data, **options), args.batch_size)
    valid: rl.Loader | training.HoldOut = training.HoldOut(0.1)
    if args.valid:
        valid = rl.dataset_loader(encoded(args.valid, **(options | {"labels": train.labels})), args.batch_size)
    classes = len(train.labels.get(args.label, range(args.classes)))
    training.fit(
        args,
        functools.partial(Head, encoder.width, classes, args.label),
        train,
        valid,
        dataset=functools.partial(encoded, args.data),
        tables={**encoder.tables, "labels": train.labels},
        steps={"--untrained": args.untrained, "--model": None if args.untrained else args.model},
    )


if __name__ == "__main__":
    flags.run(main)
