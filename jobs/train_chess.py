"""Train a small network to tell a position's legal moves and its game's result."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, training


class ChessModel(nn.Module):
    def __init__(self, inputs: int, moves: int, width: int = 64) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.ReLU())
        self.moves, self.value = nn.Linear(width, moves), nn.Linear(width, 1)

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        hidden, legal = self.body(batch["all_inps"].float()), batch["all_outs"].flatten(1).float()
        policy = nn.functional.cross_entropy(
            self.moves(hidden), legal / legal.sum(1, True).clamp(min=1e-9), reduction="none"
        )
        value = (self.value(hidden).tanh().flatten() - batch["all_vals"].flatten()) ** 2
        return {"loss": policy + value, "value_error": value}


def main() -> None:
    parser = flags.parser(__doc__, batch_size=256)
    parser.add_argument("--valid", help="shards to validate on; if not given, about a twentieth of the shards")
    args = parser.parse_args()
    loader = rl.chess_loader(args.data, **flags.loader_options(args))
    example = loader.batch(0)
    if missing := {"all_inps", "all_outs", "all_vals"} - set(example):
        raise rl.LoaderError(f"The shards lack {sorted(missing)}. Make them with jobs.pgn_to_shards.")
    inputs, moves = example["all_inps"][0].numel(), example["all_outs"][0].numel()
    several_shards = loader.locate(0)["file"] != loader.locate(loader.num_samples - 1)["file"]
    valid: rl.Loader | training.HoldOut | None = None
    if args.valid:
        valid = rl.chess_loader(args.valid, **flags.loader_options(args))
    elif several_shards or checkpoints.latest(args).parts:
        # Positions of one game are alike and lie in one shard, so only whole shards are held out.
        valid = training.HoldOut(0.05, "file")
    else:
        training.say("One shard does not show where its games end, so nothing is held out. To validate, pass --valid.")
    dataset = partial(rl.read_chess, args.data)
    training.fit(args, lambda: ChessModel(inputs, moves), loader, valid, dataset=dataset)


if __name__ == "__main__":
    flags.run(main)
