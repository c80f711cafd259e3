"""Images: random crops a second from class folders of JPEGs, against torchvision's `ImageFolder` in a DataLoader."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import importlib.util
import io
import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks.data import once
from benchmarks.measure import isolated, pinned, rate

SIZE = 224
BATCH_SIZE = 32

# The sides of each set's images, and how many there are. The first is ImageNet's commonest size.
_SETS = {"500x375": ((500, 375), 2048), "1024x768": ((1024, 768), 1024)}
_CLASSES = 10
_DISTINCT = 12
_QUALITY = 95
_TORCHVISION = Path(sys.prefix, "torchvision")  # where `make bench PEERS=1` puts it


def _photo(width: int, height: int, rng: np.random.Generator) -> bytes:
    """Noise whose detail falls off as a photograph's does. It takes about 5 bits a pixel."""
    from PIL import Image

    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)).clip(1 / width)

    def field(slope: float, contrast: float) -> np.ndarray:
        values = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((height, width))) / frequency**slope, (height, width))
        return 128 + contrast * (values - values.mean()) / values.std()

    planes = np.stack([field(1.2, 50), field(1.4, 15), field(1.4, 15)], axis=2).clip(0, 255).astype(np.uint8)
    Image.frombytes("YCbCr", (width, height), planes.tobytes()).save(data := io.BytesIO(), "JPEG", quality=_QUALITY)
    return data.getvalue()


def class_folders(folder: Path, sides: tuple[int, int], count: int) -> None:
    rng = np.random.default_rng(0)
    photos = [_photo(*(sides if number % 4 else sides[::-1]), rng) for number in range(_DISTINCT)]
    for number in range(count):
        path = folder / f"class{number % _CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(photos[number % _DISTINCT])


def ours(folders: dict[str, str], seconds: float) -> dict[str, Any]:
    rates = {}
    for name, folder in folders.items():
        loader = rl.image_loader(folder, SIZE, BATCH_SIZE, cache_dir=f"{folder}-cache", engine="inline")
        batches = loader.with_options(engine="ray").iter_torch_batches(repeat=True)
        rates[name] = rate(batches, 3, seconds)
        batches.close()
    return rates


@functools.cache
def import_torchvision() -> Any:
    import torch

    sys.path.append(str(_TORCHVISION))
    # PyPI's torchvision for Linux is built for CUDA, so its compiled operators do not load under a torch for CPUs.
    # None is used here, but the import fails unless these two are declared.
    if torch.__version__.endswith("+cpu") and not importlib.metadata.version("torchvision").endswith("+cpu"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    return importlib.import_module("torchvision")


def image_folder_batches(folder: str, workers: int) -> Iterator[Any]:
    """The same work as ours: a resized crop and a flip, left as uint8. It goes on with no pause between epochs."""
    from torch.utils.data import DataLoader, RandomSampler

    vision = import_torchvision()
    steps = [vision.transforms.RandomResizedCrop(SIZE), vision.transforms.RandomHorizontalFlip()]
    images = vision.datasets.ImageFolder(folder, vision.transforms.Compose([*steps, vision.transforms.PILToTensor()]))
    endless = RandomSampler(images, num_samples=10**9)
    return iter(DataLoader(images, BATCH_SIZE, sampler=endless, num_workers=workers))


def image_folder(folders: dict[str, str], workers: int, seconds: float) -> dict[str, Any]:
    return {name: rate(image_folder_batches(folder, workers), 1, seconds) for name, folder in folders.items()}


def run(args: argparse.Namespace) -> dict[str, Any]:
    folders = {
        name: once(args.scratch / f"images-{name}", functools.partial(class_folders, sides=sides, count=count))
        for name, (sides, count) in _SETS.items()
        if args.only in name
    }
    contenders = {"ours": functools.partial(isolated, ours)}
    if _TORCHVISION.exists() or importlib.util.find_spec("torchvision"):
        contenders["ImageFolder"] = functools.partial(isolated, image_folder, workers=os.cpu_count())
    else:
        print("torchvision is not installed: make bench PEERS=1")
    runs: dict[str, list[Any]] = {label: [] for label in contenders}
    with pinned(*folders.values()):
        for _ in range(args.repeats):
            for label, call in contenders.items():
                runs[label].append(call(folders=folders, seconds=args.seconds))
    results: dict[str, Any] = {}
    for name in folders:
        for label, measured in runs.items():
            low, median, high = (pick(one[name] for one in measured) for pick in (min, statistics.median, max))
            results[f"{name}: {label}"] = {"median": median, "low": low, "high": high}
            print(f"{name + ': ' + label:<24} {median:>7,.0f} images/s  ({low:,.0f} - {high:,.0f})", flush=True)
    return results
