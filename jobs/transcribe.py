"""Transcribe clips with a CTC model of transformers, and write Parquet in the order of the input.

A row has its `file` and `row`, its `transcription`, and the columns that --keep names. Where the clips have
transcripts, it has the `text` too, and the job prints the word error rate over all clips, without case and punctuation.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.dataset
import torch

import raydata_loaders as rl
from jobs import flags, inference, paths
from jobs.train_ctc import edit_distance

_SHORTEST_SECONDS = 0.05  # The model's convolutions need some samples.


class Transcribe:
    """It hears one clip at a time, as padding changes what models such as wav2vec2-base make of a clip."""

    def __init__(self, model: str, device: str) -> None:
        from transformers import AutoModelForCTC, AutoProcessor

        self._model = AutoModelForCTC.from_pretrained(model, trust_remote_code=False).to(device).eval()
        self._processor = AutoProcessor.from_pretrained(model, trust_remote_code=False)
        self._device = device

    @torch.inference_mode()
    def _heard(self, wave: np.ndarray) -> str:
        rate = self._processor.feature_extractor.sampling_rate
        wave = np.pad(wave, (0, max(0, round(_SHORTEST_SECONDS * rate) - len(wave))))
        inputs = self._processor(wave, sampling_rate=rate, return_tensors="pt").to(self._device)
        return self._processor.batch_decode(self._model(**inputs).logits.argmax(-1))[0]

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, list[str]]:
        clips = zip(batch["audio"], batch["audio_lengths"], strict=True)
        return {"transcription": [self._heard(wave[:length]) for wave, length in clips]}


def _open_clips(args: argparse.Namespace) -> rl.Loader:
    """With any transcripts, also where they lie beside the clips."""
    options: dict[str, Any] = {
        "features": {"sample_rate": inference.pretrained(args, "AutoFeatureExtractor").sampling_rate},
        "outputs": "audio",
        # A new speaker would change the numbers of others, and so have their clips transcribed again.
        **({} if "speaker" in args.keep else {"speaker": lambda path: "anyone"}),
        **flags.reading_options(args),
    }
    with_text: dict[str, Any] = {"text": True, **options}
    try:
        return rl.audio_loader(args.data, None, args.batch_size, **with_text)
    except rl.LoaderError as error:
        if "text" in options or not re.search("it has no transcripts|text=True needs", str(error)):
            raise
    return rl.audio_loader(args.data, None, args.batch_size, **options)


def words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.casefold().replace("’", "'"))


def word_errors(out: str) -> tuple[int, int]:
    """Those in the folder's rows, and the words of their transcripts."""
    errors = total = 0
    with paths.opened(out) as (filesystem, folder):
        for batch in pyarrow.dataset.dataset(folder, filesystem=filesystem).to_batches(["transcription", "text"]):
            for row in batch.to_pylist():
                wanted = words(str(row["text"]))
                errors += edit_distance(words(row["transcription"]), wanted)
                total += len(wanted)
    return errors, total


def main() -> None:
    parser = inference.parser(__doc__, "facebook/wav2vec2-base-960h", batch_size=4)
    parser.add_argument("--keep", nargs="+", default=[], metavar="COLUMN", help="columns of a manifest to write too")
    args = parser.parse_args()
    clips = _open_clips(args)
    has_text = "text" in clips.batch(0)
    keep = args.keep + ["text"] * has_text
    heard = inference.in_pool(clips, Transcribe, args)
    done = rl.prepare(heard, args.out, format="parquet", keep=keep, overwrite=args.overwrite)
    print(inference.summary(paths.shown(args.out), done, "clips"))
    if has_text:
        errors, total = word_errors(args.out)
        print(f"word error rate: {errors / max(1, total):.2%} ({errors:,} errors in {total:,} words)")


if __name__ == "__main__":
    flags.run(main)
