"""Small speech corpora, and plain readings of them."""

import io
import json
import tarfile

import numpy as np
import soundfile

from tests import inputs
from tests.streams import by_id

TEXTS = ["a cab", 'bad "cab"', "dab, café", "b", "a bad dab", "cad"]


def rows(folder, count, ending=".flac", first=0):
    """Clips in `folder`/clips, and for each a row as NeMo has it."""
    made = []
    for number in range(first, first + count):
        seconds = round(0.3 + 0.13 * (number % 7), 2)
        inputs.clip(folder / "clips" / f"{number}{ending}", seconds, seed=number % 6)
        row = {"audio_filepath": f"clips/{number}{ending}", "duration": seconds, "text": TEXTS[number % 6]}
        made.append(row | {"speaker": f"s{number % 3}"})
    return made


def manifest(path, records):
    return inputs.write(path, "".join(json.dumps(record) + "\n" for record in records))


def corpus(folder, count=9):
    """`train.json`, which it returns, and `valid.json`."""
    manifest(folder / "valid.json", rows(folder, 2, first=count))
    return manifest(folder / "train.json", rows(folder, count))


def tar(path, members):
    """`members` is a dict from name to bytes, or pairs where a name comes twice."""
    with tarfile.open(path, "w") as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def sound(path, start=0.0, stop=None, channel=0):
    values, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return values[round(start * rate) : stop and round(stop * rate), channel]


def assert_reads(loader, wanted):
    """`wanted` has each utterance's samples, speaker and transcript. The loader's outputs have "audio"."""
    found = by_id(loader.iter_torch_batches(epoch=0))
    assert len(found) == len(wanted)
    for row, (samples, speaker, text) in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(row["audio"][: row["audio_lengths"]], samples)
        assert not row["audio"][row["audio_lengths"] :].any()
        assert loader.speakers[row["speaker"]] == speaker
        assert loader.locate(row["id"]).get("text") == text
        if text is not None:
            assert "".join(loader.vocab.decode(row["text"])) == text and row["text_lengths"] == len(text)


def add_noise(wave, generator):
    return wave + generator.normal(0, 0.01, len(wave))
