"""Train shared dynamics over several recording sessions, each with its own read-in and read-out layer."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import nn

import raydata_loaders as rl
from jobs import flags, training


class Stitched(nn.Module):
    """`shapes` has each session's time steps and neurons."""

    def __init__(self, shapes: Sequence[Sequence[int]], factors: int = 8, width: int = 32) -> None:
        super().__init__()
        self.neurons = [neurons for _, neurons in shapes]
        self.read_in = nn.ModuleList(nn.Linear(neurons, factors) for _, neurons in shapes)
        self.dynamics = nn.GRU(factors, width, batch_first=True)
        self.read_out = nn.ModuleList(nn.Linear(width, neurons) for _, neurons in shapes)

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The trials of a session are adjacent rows, and padding follows its own neurons."""
        data = batch["data"]
        if "data_lengths" in batch:
            padding = torch.arange(data.shape[1], device=data.device) >= batch["data_lengths"][:, None]
            data = data.masked_fill(padding[:, :, None], torch.nan)
        sessions, counts = (each.tolist() for each in batch["session"].unique_consecutive(return_counts=True))
        return {"loss": torch.cat(list(map(self._losses, sessions, data.split(counts))))}

    def _losses(self, session: int, padded: torch.Tensor) -> torch.Tensor:
        data = padded[:, :, : self.neurons[session]]
        seen, spikes = ~data.isnan(), data.nan_to_num()
        log_rates = self.read_out[session](self.dynamics(self.read_in[session](spikes))[0])
        losses = nn.functional.poisson_nll_loss(log_rates, spikes, reduction="none")
        return (losses * seen).sum((1, 2)) / seen.sum((1, 2)).clamp(min=1)


def main() -> None:
    parser = flags.parser(__doc__, batch_size=16)
    parser.add_argument("--key", help="the array in each file")
    parser.add_argument("--axes", nargs="+", default=["trial", "time", "neuron"], help="its axes")
    parser.add_argument(
        "--all-sessions",
        action="store_true",
        help="give each batch --batch-size trials of every session, as LFADS does",
    )
    args = parser.parse_args()
    loader = rl.session_loader(args.data, key=args.key, axes=args.axes, **flags.loader_options(args))
    shapes = [session.shape[1:] for session in loader.sessions]
    dataset = functools.partial(rl.read_sessions, args.data, key=args.key, axes=args.axes)

    def of_every_session(train: rl.Loader) -> rl.Loader:
        return train.batch_by("session", groups=len(shapes), each=args.batch_size)

    # Ranks may be on different sessions in one step, so DDP must expect unused layers.
    training.fit(
        args,
        lambda: Stitched(shapes),
        loader,
        training.HoldOut(0.15),
        partial=True,
        dataset=None if args.all_sessions else dataset,
        draw=of_every_session if args.all_sessions else None,
    )


if __name__ == "__main__":
    flags.run(main)
