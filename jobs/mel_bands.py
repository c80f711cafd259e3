"""Measure the mean and the deviation of each mel band, and save them for `train_audio --bands`.

The file is JSON with the keys `scale` and `shift`. With those, each band has a mean of 0 and a deviation of 1.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

import raydata_loaders as rl
from jobs import flags, paths

_LEAST_DEVIATION = 1e-3  # A band above the recordings' bandwidth is constant.


def _sums(batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """One row of `[3, n_mels]`: the number of frames, their sum, and the sum of their squares."""
    sums = np.zeros((3, batch["mel"][0].shape[1]))
    for mel in batch["mel"][batch["valid"]]:
        frames = mel.astype(np.float64)
        sums += np.full_like(sums[0], len(frames)), frames.sum(0), np.square(frames).sum(0)
    return {"sums": sums[None]}


def measure(paths: Any, **options: Any) -> dict[str, list[float]]:
    """`scale` and `shift` for `audio_loader`, from every frame. `options` go to `read_audio`."""
    sums = rl.read_audio(paths, **options).map_batches(rl.transforms.LogMel()).map_batches(_sums)
    frames, total, squares = np.sum([batch["sums"].sum(0) for batch in sums.iter_batches()], axis=0)
    if not frames.all():
        raise rl.LoaderError(f"{paths}: no clip could be read. Leave out --skip-bad to see why.")
    mean = total / frames
    deviation = np.sqrt(np.maximum(squares / frames - mean**2, _LEAST_DEVIATION**2))
    return {"scale": deviation.astype(np.float32).tolist(), "shift": (-mean).astype(np.float32).tolist()}


def load(path: str) -> dict[str, Any]:
    try:
        saved = json.loads(paths.read(path))
        return {"scale": saved["scale"], "shift": saved["shift"]}
    except (ValueError, KeyError, TypeError):
        raise rl.LoaderError(f"{path}: it is not JSON with scale and shift. Make it with jobs.mel_bands.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file, folder, glob, URI or store")
    parser.add_argument("out", help="the .json file to write, outside the data")
    parser.add_argument("--cache-dir", help="a folder or URI that all nodes share")
    parser.add_argument("--skip-bad", action="store_true", help='on_error="skip"')
    args = parser.parse_args()
    paths.check_output(args.out)
    bands = measure(args.data, cache_dir=args.cache_dir, on_error="skip" if args.skip_bad else "raise")
    paths.write(args.out, json.dumps(bands).encode())


if __name__ == "__main__":
    flags.run(main, has_set=False)
