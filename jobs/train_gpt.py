"""Pretrain a small GPT on a weighted mixture of texts or token files.

The first dataset is called "main" and has the weight 1. To change the weights or the datasets of a run, resume it
with --new-data: each dataset goes on where it was. A mixture is a loader, so that is what goes in `datasets=`.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping

import torch
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, training

_BYTES = 257  # with the end token


class Gpt(nn.Module):
    """The documents of a row do not see each other."""

    def __init__(self, vocab_size: int, seq_len: int, width: int, layers: int) -> None:
        super().__init__()
        self.heads = max(1, width // 32)
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, self.heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        positions = batch["position_ids"]
        places = torch.arange(positions.shape[1], device=positions.device)
        back = places[:, None] - places  # from each token to each other
        hidden = ((back < 0) | (back > positions[:, :, None])).repeat_interleave(self.heads, 0)
        states = self.tokens(batch["input_ids"]) + self.positions(positions)
        for layer in self.layers:
            states = layer(states, hidden)
        labels = batch["labels"][:, 1:]
        losses = nn.functional.cross_entropy(self.head(states[:, :-1]).mT, labels, reduction="none")
        return {"loss": losses.sum(1) / (labels != -100).sum(1).clamp(min=1)}


def _flags() -> argparse.Namespace:
    parser = flags.parser(__doc__, batch_size=16)
    parser.add_argument(
        "--add", nargs=3, action="append", default=[], metavar=("NAME", "PATH", "WEIGHT"), help="another dataset"
    )
    parser.add_argument("--valid", help="documents to validate on; if not given, a twentieth of the main dataset's")
    parser.add_argument("--epoch-rows", type=flags.count, help="rows in an epoch; if not given, those of all datasets")
    parser.add_argument("--seq-len", type=flags.count, default=128, help="tokens in a row")
    parser.add_argument("--tokenizer", help="a tokenizer.json; if not given, texts are UTF-8 bytes")
    parser.add_argument("--dtype", help="of the ids in bare .bin files")
    parser.add_argument("--eos", type=int, help="the id that ends a document, if the tokenizer does not say")
    parser.add_argument("--vocab-size", type=flags.count, help="for token files without their tokenizer")
    parser.add_argument("--width", type=flags.count, default=64, help="of the model; a multiple of 32")
    parser.add_argument("--layers", type=flags.count, default=2, help="of the model")
    args = parser.parse_args()
    if args.width % max(1, args.width // 32):
        parser.error("--width: pass a multiple of 32")
    args.paths = {"main": args.data, **{name: path for name, path, _ in args.add}}
    if len(args.paths) <= len(args.add):
        parser.error('--add: give each dataset a name of its own, and not "main"')
    try:
        args.weights = {"main": 1.0, **{name: float(weight) for name, _, weight in args.add}}
    except ValueError as error:
        parser.error(f"--add takes NAME PATH WEIGHT: {error}")
    return args


def _vocab_size(args: argparse.Namespace, loaders: Mapping[str, rl.Loader]) -> int:
    if args.vocab_size:
        return args.vocab_size
    if args.tokenizer:
        from tokenizers import Tokenizer

        return 1 + max(Tokenizer.from_file(args.tokenizer).get_vocab().values())
    for name, loader in loaders.items():
        if loader.batch(0)["input_ids"].max() >= _BYTES:
            raise rl.LoaderError(f"{args.paths[name]}: its ids are not bytes. Pass --tokenizer or --vocab-size.")
    return _BYTES


def main() -> None:
    args = _flags()
    reading = {"seq_len": args.seq_len, "tokenizer": args.tokenizer, "dtype": args.dtype, "eos": args.eos}
    options = reading | flags.loader_options(args)
    loaders = {name: rl.token_loader(path, **options) for name, path in args.paths.items()}
    vocab_size = _vocab_size(args, loaders)
    valid: rl.Loader | None
    if args.valid:
        valid = rl.token_loader(args.valid, **options)
    else:
        loaders["main"], valid = training.HoldOut(0.05).split(loaders["main"], args, checkpoints.latest(args), "main")
    mixed = rl.mix(loaders, args.weights, epoch_samples=args.epoch_rows, seed=args.seed)
    training.fit(args, lambda: Gpt(vocab_size, args.seq_len, args.width, args.layers), mixed, valid)


if __name__ == "__main__":
    flags.run(main)
