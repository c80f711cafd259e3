"""Train a small speaker-conditioned mel autoencoder, and validate it on held-out speakers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, mel_bands, training


class Autoencoder(nn.Module):
    """The encoder normalises the voice away, and the decoder is told the speaker.

    Held-out speakers rule out a learnt table. So the speaker is a given embedding, or else the crop's own
    mean spectrum.
    """

    def __init__(self, n_mels: int, speaker_size: int, width: int = 64, code: int = 8) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(n_mels, width, 5, padding=2), nn.GELU(), nn.Conv1d(width, code, 1), nn.InstanceNorm1d(code)
        )
        self.speaker, self.content = nn.Linear(speaker_size, width), nn.Conv1d(code, width, 5, padding=2)
        self.decoder = nn.Sequential(nn.GELU(), nn.Conv1d(width, n_mels, 5, padding=2))

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        mel, frames = batch["mel"].transpose(1, 2), batch["length"].clamp(min=1)
        real = torch.arange(mel.shape[2], device=mel.device) < batch["length"][:, None]
        voice = batch.get("speaker_embedding", (mel * real[:, None]).sum(2) / frames[:, None]).flatten(1)
        rebuilt = self.decoder(self.content(self.encoder(mel)) + self.speaker(voice)[:, :, None])
        return {"loss": ((rebuilt - mel).abs().mean(1) * real).sum(1) / frames}


def with_known_speakers(make_loader: Callable[..., rl.Loader], saved: checkpoints.Saved) -> rl.Loader:
    """A resumed run's speakers keep their ids, and new ones come after them."""
    loader, known = make_loader(), saved.tables.get("speakers", [])
    if loader.speakers[: len(known)] == known:
        return loader
    return make_loader(speakers=list(dict.fromkeys([*known, *loader.speakers])))


def main() -> None:
    parser = flags.parser(__doc__, batch_size=16)
    parser.add_argument("--len-crop", type=flags.count, default=128, help="frames in a crop")
    parser.add_argument("--speaker-embeddings", help="a .pt, .npz or .json file with a vector for each speaker")
    parser.add_argument("--bands", help="a .json file from jobs.mel_bands, in place of scale=3 and shift=6")
    args = parser.parse_args()
    bands = mel_bands.load(args.bands) if args.bands else {"scale": 3, "shift": 6}
    options = {"speaker_embeddings": args.speaker_embeddings, **bands, **flags.loader_options(args)}
    make_loader = functools.partial(rl.audio_loader, args.data, args.len_crop, **options)
    loader = with_known_speakers(make_loader, checkpoints.latest(args))
    example = loader.batch(0)
    n_mels = example["mel"].shape[2]
    speaker_size = example["speaker_embedding"][0].numel() if args.speaker_embeddings else n_mels

    def dataset(**shared: Any) -> Any:
        who = {"speaker_embeddings": args.speaker_embeddings, "speakers": loader.speakers}
        crops = rl.read_audio(args.data, len_crop=args.len_crop, **(who | shared))
        return crops.map_batches(rl.transforms.Normalize(**bands))

    held_out = training.HoldOut(0.15, "speaker")
    tables = {"speakers": loader.speakers}
    make_model = functools.partial(Autoencoder, n_mels, speaker_size)
    training.fit(args, make_model, loader, held_out, dataset=dataset, tables=tables, steps={"--bands": bands})


if __name__ == "__main__":
    flags.run(main)
