"""Compute speaker embeddings with a model in an actor pool, and all else that `train_audio` can take.

    OUT/clips/          a store for `table_loader`: each good clip's `file` and `row`, its `speaker` and `embedding`
    OUT/speakers.json   each speaker's mean embedding, of length 1
    OUT/mels/           a store of the clips' mels
    OUT/bands.json      `scale` and `shift` for each mel band

Then: python -m jobs.train_audio OUT/mels --speaker-embeddings OUT/speakers.json --bands OUT/bands.json
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import raydata_loaders as rl
from jobs import flags, inference, mel_bands, paths


class Embed:
    """It hears the start of each clip. A short one is repeated: padding would make it depend on its batch."""

    def __init__(self, model: str, device: str, seconds: float) -> None:
        from transformers import AutoFeatureExtractor, AutoModelForAudioXVector

        self._model = AutoModelForAudioXVector.from_pretrained(model, trust_remote_code=False).to(device).eval()
        self._extractor = AutoFeatureExtractor.from_pretrained(model, trust_remote_code=False)
        self._device, self._seconds = device, seconds

    @torch.inference_mode()
    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rate, clips = self._extractor.sampling_rate, zip(batch["audio"], batch["audio_lengths"], strict=True)
        waves = [np.resize(wave[:length], round(self._seconds * rate)) for wave, length in clips]
        inputs = self._extractor(waves, sampling_rate=rate, return_tensors="pt").to(self._device)
        vectors = torch.nn.functional.normalize(self._model(**inputs).embeddings.float())
        return {"speaker": batch["speaker"], "embedding": vectors.cpu().numpy()}


def by_speaker(clips: rl.Loader, names: Sequence[str]) -> dict[str, list[float]]:
    sums = torch.zeros(len(names), clips.batch(0)["embedding"].shape[1], dtype=torch.float64)
    for batch in clips:
        sums.index_add_(0, batch["speaker"], batch["embedding"].double())
    return dict(zip(names, torch.nn.functional.normalize(sums).float().tolist(), strict=True))


def main() -> None:
    parser = inference.parser(__doc__, "microsoft/wavlm-base-plus-sv", batch_size=16)
    parser.add_argument("--seconds", type=float, default=4, help="how much of each clip the model hears (%(default)s)")
    args = parser.parse_args()
    paths.check_output(args.out)
    options = flags.reading_options(args)
    features = {"sample_rate": inference.pretrained(args, "AutoFeatureExtractor").sampling_rate}
    as_sound: dict[str, Any] = {**options, "features": features, "outputs": "audio"}
    sounds = rl.audio_loader(args.data, None, args.batch_size, **as_sound)
    clips, mels = paths.join(args.out, "clips"), paths.join(args.out, "mels")
    done = rl.prepare(inference.in_pool(sounds, Embed, args, args.seconds), clips, overwrite=args.overwrite)
    embeddings = rl.table_loader(clips, 4096, shuffle=False, cache_dir=args.cache_dir)
    paths.write(paths.join(args.out, "speakers.json"), json.dumps(by_speaker(embeddings, sounds.speakers)).encode())
    rl.prepare(rl.audio_loader(args.data, None, **options), mels)
    bands = mel_bands.measure(mels, cache_dir=args.cache_dir, on_error=options["on_error"])
    paths.write(paths.join(args.out, "bands.json"), json.dumps(bands).encode())
    print(f"{paths.shown(args.out)}: {done['samples']:,} clips of {len(sounds.speakers):,} speakers")


if __name__ == "__main__":
    flags.run(main)
