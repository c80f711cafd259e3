"""A Ray Data program at its shortest: a reader, `map_batches`, `datasets=` and `get_dataset_shard`.

`train_bytes` does the same with validation and checkpoints.
"""

from __future__ import annotations

import argparse

import ray.train
import ray.train.torch
import torch

import raydata_loaders as rl
from jobs import flags, training
from jobs.train_bytes import ByteModel


def loop(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    model = ray.train.torch.prepare_model(ByteModel())
    optimizer = torch.optim.AdamW(model.parameters(), flags.LEARNING_RATE if args.lr is None else args.lr)
    shard = ray.train.get_dataset_shard("train")
    for epoch in range(args.epochs):
        sums = torch.zeros(2, dtype=torch.float64)
        for batch in shard.iter_torch_batches(batch_size=args.batch_size):
            sums += training.step(model, optimizer, batch)
        if ray.train.get_context().get_world_rank() == 0:
            training.say(f"epoch {epoch}  rows {sums[0]:.0f}  loss {sums[1] / sums[0]:.6f}")


def main() -> None:
    parser = flags.plain_parser(__doc__, batch_size=128)
    parser.add_argument("--context-size", type=flags.count, default=128, help="bytes in a window")
    args = parser.parse_args()
    options = {"shuffle": True, "seed": args.seed, **flags.reading_options(args)}
    windows = rl.read_bytes(args.data, args.context_size, **options)
    masked = windows.map_batches(rl.transforms.CutAndMask(normalize=False))
    training.launch(args, lambda: loop(args), datasets={"train": masked})


if __name__ == "__main__":
    flags.run(main)
