import json

import librosa
import numpy as np
import pytest
import scipy.signal
import soundfile
import torch

import raydata_loaders as rl
from tests import inputs
from tests.streams import assert_same, by_id, ids


def reference(path, sample_rate=16000, n_fft=1024, hop=256, n_mels=80, fmax=8000, highpass_hz=30):
    """The whole file, in float64, with librosa and SciPy."""
    sound, rate = soundfile.read(path, always_2d=True)
    sound = librosa.resample(sound.mean(axis=1), orig_sr=rate, target_sr=sample_rate)
    if highpass_hz:
        sos = scipy.signal.butter(5, highpass_hz, "high", fs=sample_rate, output="sos")
        sound = scipy.signal.sosfiltfilt(sos, sound, padlen=min(18, len(sound) - 1))
    spectrum = librosa.stft(np.pad(sound * 0.96, n_fft // 2, "reflect"), n_fft=n_fft, hop_length=hop, center=False)
    bank = librosa.filters.mel(sr=sample_rate, n_fft=n_fft, n_mels=n_mels, fmax=fmax, dtype=np.float64)
    return np.log(np.maximum(bank @ np.abs(spectrum), 1e-5)).T


def assert_matches(row, whole):
    start, length = int(row["start"]), int(row["length"])
    assert length == min(len(whole), len(row["mel"]))
    wanted, mel = whole[start : start + length], row["mel"].numpy()
    assert np.abs(mel[:length] - wanted)[wanted > -8].mean() < 0.002
    assert (mel[length:] == mel[:length].min()).all()


def load(paths, len_crop=16, **options):
    return rl.audio_loader(paths, len_crop, engine="inline", **options)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [
        ("a.flac", 16000, 1),
        ("a.wav", 8000, 2),
        ("a.wav", 22050, 1),
        ("a.flac", 44100, 2),
        ("a.WAV", 48000, 8),
        ("a.ogg", 44100, 1),
        ("a.mp3", 48000, 1),
        ("a.mp3", 16000, 2),
        ("a.opus", 48000, 1),
        ("a.sph", 16000, 1),
    ],
)
def test_crops_match_the_whole_file_reference_also_at_both_ends(name, rate, channels, tmp_path):
    form = {"a.opus": {"format": "OGG", "subtype": "OPUS"}, "a.sph": {"format": "NIST"}}.get(name, {})
    path = inputs.clip(tmp_path / name, 2.013, rate, channels=channels, **form)
    whole = reference(path)
    for len_crop, epochs in ((16, 25), (len(whole) - 2, 16)):
        loader = load(tmp_path, len_crop)
        rows = [by_id([loader.batch(0, epoch)])[0] for epoch in range(epochs)]
        for row in rows:
            assert_matches(row, whole)
    assert {int(row["start"]) for row in rows} == {0, 1, 2}


@pytest.mark.parametrize("len_crop", [1, 2, 3])
def test_tiny_crops_at_every_frame_match(len_crop, tmp_path):
    whole = reference(inputs.clip(tmp_path / "a.wav", 0.096))
    rows = [by_id([load(tmp_path, len_crop).batch(0, epoch)])[0] for epoch in range(40)]
    for row in rows:
        assert_matches(row, whole)
    assert {int(row["start"]) for row in rows} == set(range(len(whole) - len_crop + 1))


@pytest.mark.parametrize(
    "features",
    [
        {"sample_rate": 22050, "n_fft": 512, "hop": 100, "n_mels": 40, "fmax": 7000},
        {"highpass_hz": 0},
        {"highpass_hz": 10},
    ],
)
def test_features_set_the_numbers(features, tmp_path):
    whole = reference(inputs.clip(tmp_path / "a.wav", 3), **features)
    for epoch in range(5):
        assert_matches(by_id([load(tmp_path, features=features).batch(0, epoch)])[0], whole)


@pytest.mark.filterwarnings("ignore:n_fft")
@pytest.mark.parametrize("samples", [1, 5, 19, 300, 513, 2000])
def test_clips_shorter_than_the_crop_the_fft_or_the_filter_are_padded_and_finite(samples, tmp_path):
    path = inputs.clip(tmp_path / "a.wav", samples / 16000)
    (row,) = by_id(load(tmp_path))
    assert row["mel"].isfinite().all() and row["length"] == 1 + samples // 256
    if samples > 18:
        assert_matches(row, reference(path))


def test_an_mp3_has_its_decoded_length_not_that_of_its_header(tmp_path):
    path = inputs.clip(tmp_path / "a.mp3", 3, 44100)
    data = bytearray(path.read_bytes()[:-4000])
    size_at = data.index(b"Xing") + 12
    data[size_at : size_at + 4] = len(data).to_bytes(4, "big")  # Only its count of frames is too high.
    path.write_bytes(data)
    decoded = len(soundfile.read(path)[0])
    assert decoded < soundfile.info(path).frames - 5000
    assert_matches(by_id(load(tmp_path, None))[0], reference(path))


def test_undecodable_empty_and_cut_clips_are_named_and_clutter_is_ignored(tmp_path):
    folder = tmp_path / "dr.who [é]"
    inputs.clip(folder / "good clip.wav")
    inputs.clip(folder / "empty.wav", 0)
    inputs.write(folder / "cut.wav", (folder / "good clip.wav").read_bytes()[:9000])
    for name in ("song.m4a", ".DS_Store", "._good clip.wav", "good clip.txt"):
        inputs.write(folder / name, b"\0\0\0 ftypM4A " * 9)
    loader = load(tmp_path, on_error="skip")
    reasons = {item["file"].rpartition("/")[2]: item["reason"] for item in loader.stats()["skipped"]}
    assert sorted(reasons) == ["cut.wav", "empty.wav", "song.m4a"] and "cut short" in reasons["cut.wav"]
    assert loader.num_samples == 1 and loader.speakers == ["dr.who [é]"]
    with pytest.raises(rl.LoaderError, match="song.m4a: it cannot be decoded.*ffmpeg"):
        load(folder / "song.m4a")


@pytest.mark.parametrize("len_crop", [200, None])
def test_a_clip_damaged_beyond_its_header_is_an_error_or_a_zeroed_row(len_crop, tmp_path):
    inputs.clips(tmp_path / "raw", 3)
    path = inputs.clip(tmp_path / "raw" / "speaker0" / "0.flac", 2)
    path.write_bytes(path.read_bytes()[:9000])
    rl.prepare(load(tmp_path / "raw", on_error="skip"), tmp_path / "store")
    for folder in (tmp_path / "raw", tmp_path / "store"):
        with pytest.raises(rl.LoaderError, match="0.flac"):
            list(load(folder, len_crop))
        loader = load(folder, len_crop, on_error="skip", shuffle=False, shift=3)
        (batch,) = loader
        assert batch["valid"].tolist() == [False, True, True] and not batch["mel"][0].any() and batch["mel"][1].all()
        assert [item["id"] for item in loader.stats()["skipped"]] == [0]


def test_ready_mels_are_cropped_padded_and_normalised(tmp_path):
    mels = [torch.randn(frames, 5) for frames in (40, 3, 16)]
    torch.save(mels[0], tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", mels[1].double().numpy())
    torch.save(mels[2].T.contiguous().T, tmp_path / "c.pt")
    for scale, shift in ((None, None), (2, None), (None, 1), (torch.arange(1.0, 6), 3)):
        for row, mel in zip(by_id(load(tmp_path, scale=scale, shift=shift)), mels, strict=True):
            wanted = torch.nn.functional.pad(mel, (0, 0, 0, 16), value=mel.min())[row["start"] :][:16]
            assert torch.equal(row["mel"], (wanted + (shift or 0)) / (1 if scale is None else scale))
            assert torch.allclose(rl.transforms.Normalize(scale, shift).inverse(row["mel"]), wanted, atol=1e-5)


def test_mixed_widths_twins_and_a_zero_scale_are_errors_at_construction(tmp_path):
    with pytest.raises(rl.LoaderError, match="scale=0"):
        load(inputs.clips(tmp_path, 2), scale=0)
    np.save(tmp_path / "z.npy", np.zeros((9, 40), np.float32))
    with pytest.raises(rl.LoaderError, match="z.npy: it gives 40 mel bands"):
        load(tmp_path, on_error="skip")
    np.save(tmp_path / "z.npy", np.ones((9, 80), np.float32))
    assert by_id(load(tmp_path))[2]["mel"].eq(1).all()
    np.save(tmp_path / "speaker0" / "0.npy", np.zeros((9, 80), np.float32))
    with pytest.raises(rl.LoaderError, match="twice"):
        load(tmp_path)


def test_speakers_come_from_folders_a_function_or_a_frozen_table(tmp_path):
    inputs.clips(tmp_path, 4)
    assert [int(row["speaker"]) for row in by_id(load(tmp_path))] == [0, 0, 1, 2]
    assert load(tmp_path, speaker=lambda path: path[-6]).speakers == ["0", "1", "2", "3"]
    frozen = load(tmp_path, speakers=["other", "speaker2", "speaker1", "speaker0"])
    assert [int(row["speaker"]) for row in by_id(frozen)] == [3, 3, 2, 1]
    with pytest.raises(rl.LoaderError, match="1.flac: its speaker, 'speaker1', is not in"):
        load(tmp_path, speakers=["speaker0", "speaker2"])


def test_embeddings_come_from_a_dict_or_a_file_and_none_may_be_missing(tmp_path):
    vectors = {f"speaker{number}": [number, 7.0] for number in range(3)}
    loader = load(inputs.clips(tmp_path, 4), speaker_embeddings=vectors)
    assert [row["speaker_embedding"].tolist() for row in by_id(loader)] == [[0, 7], [0, 7], [1, 7], [2, 7]]
    inputs.write(tmp_path / "e.json", json.dumps(vectors))
    np.savez(tmp_path / "e.npz", **vectors)
    with pytest.raises(rl.LoaderError, match="2.flac: speaker_embeddings has nothing for 'speaker2'"):
        load(tmp_path, speaker_embeddings={"speaker0": [1], "speaker1": [1]})
    torch.save({name: torch.tensor(vector) for name, vector in vectors.items()}, tmp_path / "e.pt")
    for name in ("e.json", "e.npz", "e.pt"):
        pattern = tmp_path if name == "e.pt" else tmp_path / "*" / "*.flac"
        assert_same(load(pattern, speaker_embeddings=tmp_path / name), loader.iter_torch_batches(epoch=0))


def test_whole_clips_fit_max_frames_and_a_split_keeps_speakers_whole(tmp_path):
    loader = load(inputs.clips(tmp_path), None, max_frames=100)
    for batch in loader:
        assert batch["mel"].shape[1] == batch["length"].max() and batch["mel"][..., 0].numel() <= 100
        for row in by_id([batch]):
            assert_matches({**row, "mel": row["mel"][: row["length"]]}, reference(loader.locate(row["id"])["file"]))
    train, valid = loader.split([2, 1], by="speaker")
    assert sorted(ids(valid)) in ([0, 1, 2], [3, 4, 5], [6, 7, 8]) and train.num_samples == 6
    with pytest.raises(rl.LoaderError, match="4.flac: its length, 60, is over max_frames=50"):
        load(tmp_path, None, max_frames=50)


@pytest.mark.parametrize(
    ("name", "form", "spoil"),
    [
        ("a.ogg", None, lambda data: data[: len(data) // 2]),
        ("a.ogg", None, lambda data: data[: len(data) // 3] + data[len(data) // 2 :]),
        ("a.ogg", None, lambda data: data * 2),
        ("a.wav", "RF64", lambda data: data[: len(data) // 2]),
        ("a.sph", "NIST", lambda data: data[: len(data) // 2]),
    ],
)
def test_a_clip_that_would_load_only_in_part_is_named(name, form, spoil, tmp_path):
    path = inputs.clip(tmp_path / name, 10, format=form)
    assert load(path, None).batch(0)["length"] == 626
    with pytest.raises(rl.LoaderError, match=name):
        load(inputs.write(path, spoil(path.read_bytes())))


def test_transposed_mels_are_refused_when_n_mels_is_given(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((80, 300), np.float32))
    with pytest.raises(rl.LoaderError, match="a.npy: .*Transpose"):
        load(tmp_path, features={"n_mels": 80})
