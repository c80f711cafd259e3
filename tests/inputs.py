"""Small inputs of every kind."""

import functools
from pathlib import Path

import numpy as np

import raydata_loaders as rl


def write(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def byte_files(folder, sizes=(70, 33, 200, 5, 113), seed=0):
    rng = np.random.default_rng(seed)
    for number, size in enumerate(sizes):
        write(folder / f"part{number % 2}" / f"f{number}.txt", rng.bytes(size))
    return folder


def shard(rows, seed=0):
    import torch

    rng = np.random.default_rng(seed)
    arrays = {
        "all_inps": rng.random((rows, 448)) < 0.1,
        "all_outs": rng.random((rows, 4096)) < 0.01,
        "all_vals": rng.normal(size=rows),
    }
    return {name: torch.from_numpy(values).float() for name, values in arrays.items()}


def chess_shards(folder, rows=(9, 14, 6)):
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    for number, count in enumerate(rows, 1):
        torch.save(shard(count, number), folder / f"data_{number}.pt")
    return folder


def sentences(count, seed=0):
    """(text, label) pairs. The label can be learnt from the first word."""
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(2, 0.6, count).astype(int), 1, 30)
    rows = [[f"w{word}" for word in rng.integers(0, 40, length)] for length in lengths]
    return [(" ".join([("good", "bad")[at % 2], *row]), ("pos", "neg")[at % 2]) for at, row in enumerate(rows)]


def corpus(folder, count=45, files=3):
    for number in range(files):
        rows = sentences(count // files + (number < count % files), number)
        write(folder / f"c{number}.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    return folder


def recordings(folder, shapes=((7, 5, 3), (4, 6, 2), (9, 2, 4))):
    folder.mkdir(parents=True, exist_ok=True)
    for number, shape in enumerate(shapes, 1):
        np.save(folder / f"day{number}.npy", np.random.default_rng(number).poisson(1, shape).astype(np.float32))
    return folder


def voice(seconds, rate=16000, seed=0, channels=1):
    """Harmonics, hiss and a low hum, in bursts."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    tone = sum(np.sin(2 * np.pi * (110 + 20 * seed) * k * time + k) / k for k in range(1, 12))
    sound = 0.15 * tone * np.sin(3 * time + 1) ** 2 + 0.05 * np.sin(2 * np.pi * 12 * time) + 0.02
    return np.squeeze(sound[:, None] + 0.004 * rng.standard_normal((len(time), channels)), 1 if channels == 1 else ())


def clip(path, seconds=1.0, rate=16000, seed=0, channels=1, **options):
    import soundfile

    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, voice(seconds, rate, seed, channels), rate, **options)
    return path


def clips(folder, count=9):
    for number in range(count):
        clip(folder / f"speaker{number % 3}" / f"{number}.flac", 0.15 + 0.2 * (number % 5), seed=number)
    return folder


def picture(width, height, seed=0):
    """Smooth colours, as a Pillow image."""
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def photos(folder, count=11):
    for number in range(count):
        path = folder / ("cat", "dog", "fox")[number % 3] / f"{number:02}.{'jpg' if number % 4 else 'png'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(30 + 9 * number, 80 - 3 * number, number).save(path)
    return folder


# For each recipe: what makes its files, and a loader over them.
RECIPES = {
    "bytes": (byte_files, functools.partial(rl.byte_loader, context_size=16, batch_size=4)),
    "chess": (chess_shards, functools.partial(rl.chess_loader, batch_size=4)),
    "sentences": (
        corpus,
        functools.partial(rl.sentence_loader, batch_size=4, columns="label", bucket_order="text", bucket_structure=[3]),
    ),
    "sessions": (recordings, functools.partial(rl.session_loader, batch_size=4)),
    "audio": (clips, functools.partial(rl.audio_loader, len_crop=24, batch_size=4)),
    "images": (photos, functools.partial(rl.image_loader, size=16, batch_size=4)),
}


class Numbers:
    """A `Source` with a line of numbers for each sample. It logs its calls if given a file for that."""

    extensions = (".num",)

    def __init__(self, log=None):
        self._log = log

    def _note(self, text):
        if self._log:
            with open(self._log, "a") as log:
                log.write(text + "\n")

    def scan(self, file):
        self._note("scan")
        lines = file.read().splitlines()
        if b"junk" in lines:
            raise rl.LoaderError("it is junk")
        return [len(line.split()) for line in lines]

    def read(self, file, rows, draws):
        lines = file.read().splitlines()
        self._note("read " + " ".join(map(str, rows)))
        if any(lines[row] == b"bad" for row in rows):
            raise rl.LoaderError("the line is bad")
        values = [np.array(lines[row].split(), np.int32) for row in rows]
        return {"values": values, "first": np.array([row[0] for row in values]), "draw": draws}
