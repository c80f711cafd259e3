import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from tests import inputs, speech


def inspect(cli, path, *flags):
    found = json.loads(cli("inspect", path, "--json", *flags))
    loader = eval(found["python"].removesuffix(")") + ", engine='inline')", {"rl": rl})
    assert loader.num_samples == found["samples"]
    return found


def test_a_folder_is_shown_by_its_manifest_with_hours_rates_channels_and_transcripts(cli, tmp_path):
    speech.corpus(tmp_path)
    inputs.clip(tmp_path / "clips" / "0.flac", 0.3, 44100, channels=2)
    found, printed = inspect(cli, tmp_path), cli("inspect", tmp_path)
    assert found["path"] == str(tmp_path / "train.json") and "text" in found["keys"] and not found["notices"]
    assert found["sound"]["hours"] * 3600 == pytest.approx(5.56, abs=9 * 0.016)
    assert "16,000 Hz (8), 44,100 Hz (1)" in printed and "channels   1 (8), 2 (1)" in printed
    assert "the first transcript is 'a cab'" in printed and "It also has valid.json" in printed
    assert "max_frames=200" in inspect(cli, tmp_path / "valid.json", "--set", "max_frames=200")["python"]


@pytest.mark.parametrize("name", ["wav.scp", "metadata.csv", "a.tsv", "a.tar", "a.parquet", "recordings.jsonl"])
def test_each_kind_of_manifest_is_recognised(name, cli, tmp_path):
    data, path = inputs.clip(tmp_path / "wavs" / "0.wav").read_bytes(), tmp_path / name
    recording = {"id": "r", "duration": 1, "sources": [{"type": "file", "channels": [0], "source": "wavs/0.wav"}]}
    texts = {"wav.scp": "u wavs/0.wav", "metadata.csv": "0|Hi.|Hi.", "a.tsv": "path\tsentence\n0.wav\tHi."}
    if name == "a.tar":
        speech.tar(path, {"0.txt": b"Hi.", "0.wav": data})
    elif name == "a.parquet":
        pq.write_table(pa.Table.from_pylist([{"audio": {"bytes": data, "path": "0.wav"}}]), path)
    else:
        inputs.write(path, texts.get(name, json.dumps(recording)) + "\n")
    found = inspect(cli, path)
    assert found["recipe"] == "audio" and found["sound"]["sample_rates"] == {"16000": 1}


def test_a_table_of_other_paths_is_no_manifest(cli, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "path,text\na.py,some words of prose\nb.py,and some more of them\n")
    assert inspect(cli, path)["recipe"] == "sentences"


def test_the_crop_suits_the_clips_and_transcripts_beside_them_are_found(cli, tmp_path):
    inputs.clip(tmp_path / "7" / "7-2-0.flac", 0.7)
    assert "len_crop=32" in inspect(cli, tmp_path)["python"]
    assert "len_crop=40" in inspect(cli, tmp_path, "--set", "len_crop=40")["python"]
    inputs.write(tmp_path / "7" / "7-2.trans.txt", "7-2-0 NO\n")
    assert inspect(cli, tmp_path)["sound"]["transcripts"] == {"tokens": 2, "vocabulary": 4, "first": "NO"}


def test_a_manifest_that_does_not_open_names_the_clips_and_prepare_never_picks_some(cli, tmp_path):
    inputs.clips(tmp_path / "raw", 3)
    inputs.write(tmp_path / "raw" / "wav.scp", "u sox a.sph -t wav - |\n")
    with pytest.raises(SystemExit, match=r"commands are never run.*For the clips alone.*raw/\*\*/\*.flac"):
        cli("inspect", tmp_path / "raw")
    assert inspect(cli, tmp_path / "raw" / "**" / "*.flac")["samples"] == 3
    inputs.write(tmp_path / "raw" / "wav.scp", "u speaker0/0.flac\n")
    with pytest.raises(SystemExit, match="both clips and lists of utterances"):
        cli("prepare", tmp_path / "raw", tmp_path / "store", "--engine", "inline")
