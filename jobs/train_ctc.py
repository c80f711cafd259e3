"""Train a small CTC recogniser on a manifest, with buckets and augmentation, and give its exact error rate.

Only a loader fills batches up to a number of frames, so that is what goes in `datasets=`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, training
from jobs.train_audio import with_known_speakers

BLANK = rl.Vocab.pad_id


def edit_distance(one: Sequence[object], other: Sequence[object]) -> int:
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    row = list(range(len(other) + 1))
    for at, token in enumerate(one, 1):
        above, row = row, [at]
        for place, wanted in enumerate(other):
            row.append(min(above[place] + (token != wanted), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


class Recogniser(nn.Module):
    """Convolutions at half the frame rate. Padding is zeroed before each, so a row's batch does not affect it."""

    def __init__(self, tokens: int, n_mels: int = 80, width: int = 128, layers: int = 4) -> None:
        super().__init__()
        self.first, self.head = nn.Conv1d(n_mels, width, 5, stride=2, padding=2), nn.Linear(width, tokens)
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 7, padding=3) for _ in range(layers))

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        mel, frames = batch["mel"].transpose(1, 2), batch["length"].clamp(min=1)
        real = (torch.arange(mel.shape[2], device=mel.device) < frames[:, None])[:, None]
        mean = (mel * real).sum(2, keepdim=True) / frames[:, None, None]
        hidden = self.first((mel - mean) / 4 * real)
        for layer in self.layers:
            hidden = hidden + layer(nn.functional.gelu(hidden) * real[..., ::2])
        scores, steps = self.head(hidden.transpose(1, 2)).log_softmax(2), (frames + 1) // 2
        text, lengths = batch["text"], batch["text_lengths"] * batch["valid"]
        losses = nn.functional.ctc_loss(scores.transpose(0, 1), text, steps, lengths, BLANK, "none", zero_infinity=True)
        values = {"loss": losses / lengths.clamp(min=1)}
        if self.training:
            return values
        heard = (path[:count].unique_consecutive() for path, count in zip(scores.argmax(2), steps, strict=True))
        errors = [
            edit_distance(path[path != BLANK].tolist(), said[:count].tolist())
            for path, said, count in zip(heard, text, lengths, strict=True)
        ]
        return values | {"errors": lengths.new_tensor(errors), "characters": lengths}

    @staticmethod
    def summarise(means: Mapping[str, float]) -> dict[str, float]:
        """The character error rate is all errors over all characters, not a mean of each utterance's rate."""
        return {"loss": means["loss"], "cer": means["errors"] / means["characters"]}


def main() -> None:
    parser = flags.parser(__doc__, batch_size=16)
    parser.add_argument("--valid", help="a validation manifest; if not given, a tenth of the data")
    parser.add_argument("--root", help="the folder that the manifests' paths count from")
    parser.add_argument("--text", help="the transcripts' column, if it has an unusual name")
    parser.add_argument("--max-seconds", type=float, default=30, help="longer utterances are left out")
    parser.add_argument("--max-frames", type=flags.count, default=10_000, help="in a batch, of 10 ms each")
    args = parser.parse_args()
    corpus = {"root": args.root, "text": args.text or True, "features": "kaldi", "max_seconds": args.max_seconds}
    saved = checkpoints.latest(args)
    if saved.tables:  # Characters that have come since are unknown to the model.
        corpus["vocab"] = rl.Vocab(**saved.tables["vocab"])
    augmentation: dict[str, Any] = {"speed": (0.9, 1.0, 1.1), "augment": rl.transforms.SpecAugment()}
    options = {**corpus, **flags.loader_options(args), "max_frames": args.max_frames, "sync_buckets": 8}
    train = with_known_speakers(functools.partial(rl.audio_loader, args.data, **augmentation, **options), saved)
    if (vocab := train.vocab) is None:
        raise rl.LoaderError(f"{args.data}: its transcripts are token ids, and this job needs text.")
    options["vocab"] = vocab
    plain = rl.audio_loader(args.valid or args.data, **options)
    valid = plain if args.valid else training.HoldOut(0.1, plain=plain)
    plain_vocab = {"tokens": list(vocab.tokens), "lowercase": vocab.lowercase, "start_end": vocab.start_end}
    tables = {"vocab": plain_vocab, "speakers": train.speakers}
    training.fit(args, lambda: Recogniser(len(vocab)), train, valid, tables=tables)


if __name__ == "__main__":
    flags.run(main)
