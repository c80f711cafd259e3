"""Folders that hold more than one copy of each clip, or clips and their manifests."""

import ast
import re

import pytest

import raydata_loaders as rl
from tests import inputs, speech

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(paths, **options):
    return rl.audio_loader(paths, engine="inline", outputs="audio", **options)


def advised(paths, problem):
    """The globs, or lists of them, that the refusal names."""
    with pytest.raises(rl.LoaderError, match=problem) as refusal:
        load(paths, on_error="skip")
    return list(map(ast.literal_eval, re.findall(r"\['/.*?'\]|'/.*?'", str(refusal.value))))


def test_clips_in_two_formats_are_refused_until_the_endings_are_named(tmp_path):
    for name in ("a.flac", "a.wav", "b.flac", "b.wav"):
        inputs.clip(tmp_path / "ann" / name)
    for path in (tmp_path, tmp_path / "*" / "*"):
        one, both = advised(path, "a.wav: it lies beside a.flac")
        assert [load(one).num_samples, load(both).num_samples] == [2, 4]


def test_a_tar_with_clips_in_two_formats_is_refused_until_one_is_picked(tmp_path):
    members = {name: inputs.clip(tmp_path / name).read_bytes() for name in ("a.flac", "a.wav")}
    path = speech.tar(tmp_path / "a.tar", members)
    advised(path, 'a.wav lies beside a.flac.*fields={"audio": "flac"}')
    assert load(path, fields={"audio": "flac"}).num_samples == 1


def ljspeech(top):
    clips = [inputs.clip(top / "wavs" / f"LJ001-000{number}.wav", seed=number) for number in (1, 2)]
    inputs.write(top / "README", "The LJ Speech Dataset")
    inputs.write(top / "metadata.csv", "LJ001-0001|Dr. A|Doctor A\nLJ001-0002|b|b\n")
    return clips


def test_a_folder_whose_one_manifest_names_all_its_clips_gives_that_manifest(tmp_path):
    first, second = map(speech.sound, ljspeech(tmp_path))
    speaker = load(tmp_path / "metadata.csv").speakers[0]
    speech.assert_reads(load(tmp_path), [(first, speaker, "Doctor A"), (second, speaker, "b")])


def test_a_manifest_of_only_some_clips_is_refused_with_both_ways_out(tmp_path):
    ljspeech(tmp_path)
    inputs.clip(tmp_path / "wavs" / "other.flac")
    (clips,) = advised(tmp_path, r"both clips and lists of utterances \(metadata.csv\)")
    assert [load(clips).num_samples, load(tmp_path / "metadata.csv").num_samples] == [3, 2]


def test_a_manifest_that_cannot_be_read_does_not_hide_the_way_to_the_clips(tmp_path):
    inputs.clip(tmp_path / "audio" / "a.wav")
    inputs.write(tmp_path / "meta" / "all.csv", "filename,class\na.wav,dog\n")
    (clips,) = advised(tmp_path, "all.csv: its clips are missing.*root=.*For the clips alone")
    assert load(clips).num_samples == 1
    assert load(tmp_path, root=tmp_path / "audio", columns="class").labels == {"class": ["dog"]}


def test_common_voice_is_read_a_part_at_a_time(tmp_path):
    for part in ("train", "dev", "test"):
        inputs.clip(tmp_path / "clips" / f"{part[::-1]}.mp3")
        inputs.write(tmp_path / f"{part}.tsv", f"client_id\tpath\tsentence\nann\t{part[::-1]}.mp3\t{part}\n")
    advised(tmp_path, r"training \(train.tsv\) and a held-out part \(dev.tsv, test.tsv\)")
    assert load(tmp_path / "dev.tsv").locate(0)["text"] == "dev"


@pytest.mark.parametrize("form", ["clips", "tars"])
def test_a_folder_with_a_held_out_part_is_refused_whatever_it_holds(form, tmp_path):
    for part in ("train", "test"):
        clip = inputs.clip(tmp_path / "clips" / part / part[::-1] / "a.wav")
        (tmp_path / "tars").mkdir(exist_ok=True)
        speech.tar(tmp_path / "tars" / f"{part}-000.tar", {"a.wav": clip.read_bytes()})
    (both,) = advised(tmp_path / form, "a held-out part")
    assert load(both).num_samples == 2


def test_notes_and_chapter_transcripts_among_clips_are_no_manifests(tmp_path):
    inputs.clip(tmp_path / "train-clean-100" / "19" / "198" / "19_198_000000_000000.wav")
    inputs.write(tmp_path / "train-clean-100" / "19" / "198" / "19_198.trans.tsv", "19_198_000000_000000\ta\ta\n")
    inputs.write(tmp_path / "SPEAKERS.TXT", "; Some notes\n;ID |SEX| SUBSET\n19 | F | train-clean-100\n")
    inputs.write(tmp_path / "notes.tsv", "monday\train\nfriday\tsun\n")
    assert load(tmp_path).speakers == ["19"]
