"""Who speaks, where only the folders say so."""

from pathlib import Path

import pytest

import raydata_loaders as rl
from tests import inputs, speech
from tests.streams import by_id, ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(paths, **options):
    return rl.audio_loader(paths, engine="inline", **options)


def corpus(top, names, listed):
    for name in names:
        inputs.clip(top / "clips" / name, 0.1)
    rows = [{"path": f"clips/{name}"} for name in sorted(names)]
    return speech.manifest(top / "a.jsonl", rows) if listed else top / "clips"


def speakers(loader):
    return [loader.speakers[row["speaker"]] for row in by_id(loader)]


def people(part):
    places = part.locate([int(each) for each in ids(part)])
    return {Path(place.get("clip", place["file"])).parts[-3] for place in places}


def above(path):
    return path.split("/")[-3]


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("form", ["{0}/{1}/{0}-{1}-0000.flac", "{0}/{1}/{0}_{1}_000001_000002.wav"])
def test_librispeech_is_split_by_speaker_and_not_by_chapter(form, listed, tmp_path):
    names = [form.format(speaker, chapter) for speaker in range(11, 15) for chapter in (7, 10 * speaker)]
    loader = load(corpus(tmp_path, names, listed))
    assert speakers(loader) == [name[:2] for name in sorted(names)]
    seen, unseen = map(people, loader.split([3, 1], by="speaker"))
    assert len(seen) == 3 and len(unseen) == 1 and not seen & unseen
    assert load(tmp_path / "clips" / "12" / "7").speakers == ["12"]


def test_a_digit_before_the_speakers_number_is_no_speaker(tmp_path):
    assert speakers(load(corpus(tmp_path, ["01/0_01_5.wav", "02/0_02_5.wav"], False))) == ["01", "02"]


@pytest.mark.parametrize("listed", [False, True])
def test_two_folders_of_one_name_are_refused_until_the_speaker_is_named(listed, tmp_path):
    path = corpus(tmp_path, ["ann/day1/a.wav", "bob/day1/a.wav"], listed)
    for _ in range(2):  # The second finds any index in the cache.
        with pytest.raises(rl.LoaderError, match="ann/day1 and .*bob/day1 may hold one speaker or two.*speaker="):
            load(path, on_error="skip")
    assert speakers(load(path, speaker=above)) == ["ann", "bob"]


@pytest.mark.parametrize("form", ["folder", "transcripts", "manifest", "store"])
def test_sessions_in_a_folder_for_each_person_are_not_split_until_the_speaker_is_named(form, tmp_path):
    names = [f"{name}/{name[::-1]}{take}/1.wav" for name in ("ann", "bob", "eve") for take in "ab"]
    path = corpus(tmp_path, names, form == "manifest")
    options = {"text": True} if form == "transcripts" else {}
    for name in names:
        inputs.write((tmp_path / "clips" / name).with_suffix(".txt"), "yes")
    if form == "store":
        rl.prepare(load(path), path := tmp_path / "store")
    with pytest.raises(rl.LoaderError, match="ann/nnaa and .*ann/nnab may hold one speaker.*speaker="):
        load(path, **options).split([2, 1], by="speaker")
    named = load(path, speaker=above, **options)
    seen, unseen = map(people, named.split([2, 1], by="speaker"))
    assert len(seen) == 2 and len(unseen) == 1 and not seen & unseen
    rl.prepare(named, tmp_path / "named")
    assert people(load(tmp_path / "named").split([2, 1], by="speaker")[1]) == unseen


def test_corpora_whose_clips_bear_their_speakers_name_are_split_together(tmp_path):
    names = ["vctk/p225/p225_001.wav", "vctk/p226/p226_001.wav", "digits/ann/0_ann_1.wav", "digits/bob/0_bob_1.wav"]
    seen, unseen = load(corpus(tmp_path, names, False)).split([3, 1], by="speaker")
    assert sorted(speakers(seen) + speakers(unseen)) == ["ann", "bob", "p225", "p226"]
