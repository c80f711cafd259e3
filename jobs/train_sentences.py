"""Train a small sentence classifier, with exact distributed validation."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, training


def scores(logits: torch.Tensor, label: torch.Tensor, column: str) -> dict[str, torch.Tensor]:
    if label.is_floating_point() or not 0 <= label.min() <= label.max() < logits.shape[1]:
        raise rl.LoaderError(
            f"The column {column!r} has numbers other than 0 to {logits.shape[1] - 1}. Raise --classes, or "
            "give --label a column of classes."
        )
    return {"loss": nn.functional.cross_entropy(logits, label, reduction="none"), "accuracy": logits.argmax(1) == label}


class Classifier(nn.Module):
    """The mean of a sentence's word vectors, and a linear layer."""

    def __init__(self, words: int, classes: int, text: str, label: str, width: int = 32) -> None:
        super().__init__()
        self.text, self.label = text, label
        self.words, self.head = nn.Embedding(words, width, padding_idx=0), nn.Linear(width, classes)
        self.words.weight.data.mul_(0.1)

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        mean = self.words(batch[self.text]).sum(1) / batch[f"{self.text}_lengths"].clamp(min=1)[:, None]
        return scores(self.head(mean), batch[self.label], self.label)


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--valid", help="a validation corpus; if not given, a tenth of the data")
    parser.add_argument("--text", default="text", help="the text column")
    parser.add_argument("--label", default="label", help="the label column")
    parser.add_argument("--names", nargs="+", help="the columns of a file with no header")
    parser.add_argument(
        "--classes", type=flags.count, default=2, help="how many classes there are, if the labels are numbers"
    )


def main() -> None:
    parser = flags.parser(__doc__, batch_size=32)
    add_corpus_flags(parser)
    args = parser.parse_args()
    columns = {"text": args.text, "columns": args.label, "names": args.names}
    encoding: dict[str, Any] = {"tokenizer": {"lowercase": True, "min_count": 2}}
    if known := checkpoints.latest(args).tables:  # Words that have come since are unknown to the model.
        encoding = {"vocab": rl.Vocab(known["words"], lowercase=True)}
        columns["labels"] = known["labels"]
    options = {**columns, **flags.loader_options(args)}
    options |= {"bucket_order": args.text, "bucket_structure": [8], "sync_buckets": 8}
    train = rl.sentence_loader(args.data, **encoding, **options)
    if train.vocab is None:
        raise rl.LoaderError(f"The column {args.text!r} holds token ids, and this job needs text.")
    words, classes = len(train.vocab), len(train.labels.get(args.label, range(args.classes)))
    valid: rl.Loader | training.HoldOut
    if args.valid:
        options["labels"] = train.labels
        valid = rl.sentence_loader(args.valid, vocab=train.vocab, **options)
    else:
        valid = training.HoldOut(0.1)

    def dataset(**shared: Any) -> Any:
        rows = rl.read_sentences(args.data, **encoding, **(columns | shared))
        return rows.map_batches(rl.transforms.Bucket(args.text, args.batch_size))

    tables = {"words": list(train.vocab.tokens), "labels": train.labels}
    make_model = functools.partial(Classifier, words, classes, args.text, args.label)
    training.fit(args, make_model, train, valid, dataset=dataset, tables=tables)


if __name__ == "__main__":
    flags.run(main)
