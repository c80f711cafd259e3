"""Feature presets, waveforms and augmentation, against other libraries and plain formulas."""

import json

import librosa
import numpy as np
import pytest
import soxr
import torch

import raydata_loaders as rl
from raydata_loaders.transforms import LogMel, SpecAugment
from tests import inputs, speech
from tests.conftest import ROOT
from tests.speech import add_noise, sound
from tests.streams import assert_same, assert_stream, by_id, ids, run_ranks, same

SPEEDS = (0.9, 1.0, 1.1)


def load(paths, len_crop=None, **options):
    return rl.audio_loader(paths, len_crop, engine="inline", **options)


def whisper(wave, n_mels=80):
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor(feature_size=n_mels)(wave, sampling_rate=16000).input_features[0].T


def kaldi(wave, rate=16000):
    import kaldi_native_fbank

    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.samp_freq, options.mel_opts.num_bins = 0, rate, 80
    bank = kaldi_native_fbank.OnlineFbank(options)
    bank.accept_waveform(rate, (wave * 32768).tolist())
    bank.input_finished()
    return np.array([bank.get_frame(at) for at in range(bank.num_frames_ready)])


def hifigan(wave):
    padded = np.pad(wave.astype(np.float64), (1024 - 256) // 2, "reflect")
    spectrum = librosa.stft(padded, n_fft=1024, hop_length=256, center=False)
    bank = librosa.filters.mel(sr=22050, n_fft=1024, n_mels=80, fmax=8000, dtype=np.float64)
    return np.log(np.maximum(bank @ np.sqrt(np.abs(spectrum) ** 2 + 1e-9), 1e-5)).T


@pytest.mark.parametrize(
    ("features", "rate", "reference"),
    [
        ("whisper", 16000, whisper),
        ({"preset": "whisper", "n_mels": 128}, 16000, lambda wave: whisper(wave, 128)),
        ("kaldi", 16000, kaldi),
        ({"preset": "kaldi", "sample_rate": 8000}, 8000, lambda wave: kaldi(wave, 8000)),
        ("hifigan", 22050, hifigan),
    ],
)
def test_a_preset_equals_its_reference_on_a_loader_a_store_and_log_mel(features, rate, reference, tmp_path):
    lengths = (0.06, 1.2345, 30 if features == "whisper" else 2)
    paths = [inputs.clip(tmp_path / "raw" / f"{at}.wav", seconds, rate, at) for at, seconds in enumerate(lengths)]
    loader = load(tmp_path / "raw", features=features)
    for row, path in zip(by_id(loader), paths, strict=True):
        wanted = reference(sound(path))
        assert row["length"] == (len(wanted) if len(wanted) < 3000 else -(-len(sound(path)) // 160))
        assert np.abs(row["mel"][: len(wanted)].numpy() - wanted).mean() < 1e-4
        assert np.abs(row["mel"][: len(wanted)].numpy() - wanted).max() < 0.02
        (alone,) = LogMel(features)({"audio": sound(path)[None]})["mel"]
        np.testing.assert_allclose(alone, row["mel"][: len(wanted)], atol=1e-4)
    rl.prepare(loader, tmp_path / "store")
    torch.testing.assert_close(load(tmp_path / "store").batch(0), loader.batch(0, epoch=0))


def test_whisper_never_cuts_an_utterance_unasked(tmp_path):
    inputs.clip(tmp_path / "long.wav", 28, 8000)
    inputs.clip(tmp_path / "short.wav", 1)
    with pytest.raises(rl.LoaderError, match="long.wav: it can be longer than the 30 s.*max_seconds=27"):
        load(tmp_path, features="whisper", speed=SPEEDS)
    assert ids(load(tmp_path, features="whisper", speed=SPEEDS, max_seconds=27)) == [1]


@pytest.mark.parametrize("speed", [None, SPEEDS])
@pytest.mark.parametrize("features", [{"highpass_hz": 0, "dither": 0}, "kaldi", "hifigan"])
def test_a_crops_mel_is_the_mel_of_its_audio_away_from_the_edges(features, speed, tmp_path):
    inputs.clip(tmp_path / "a.flac", 2, 44100)
    loader = load(tmp_path, 40, features=features, outputs=("mel", "audio"), speed=speed, augment=add_noise)
    for epoch in range(4):
        batch = loader.batch(0, epoch)
        (again,) = LogMel(features)({"audio": batch["audio"].numpy()})["mel"]
        assert batch["audio_lengths"] == batch["audio"].shape[1] == 40 * (160 if features == "kaldi" else 256)
        np.testing.assert_allclose(batch["mel"][0, 3:37], again[3:37], atol=1e-3)


def test_a_crop_of_a_span_is_that_part_of_the_recording(tmp_path):
    long = inputs.clip(tmp_path / "long.flac", 8)
    path = speech.manifest(
        tmp_path / "a.json", [{"audio_filepath": "long.flac", "offset": 5, "duration": 2, "text": "a"}]
    )
    rows = [by_id([load(path, 10, outputs="audio").batch(0, epoch)])[0] for epoch in range(9)]
    for row in rows:
        np.testing.assert_array_equal(row["audio"], sound(long, 5, 7)[row["start"] * 256 :][:2560])
    assert "text" not in rows[0] and len({int(row["start"]) for row in rows}) > 5


def test_speed_resamples_by_a_factor_drawn_for_each_sample_and_epoch_within_max_frames(tmp_path):
    loader = load(speech.corpus(tmp_path), max_frames=150, speed=SPEEDS, outputs=("mel", "audio"))
    drawn = []
    for _ in range(4):
        batches = list(loader)
        assert all(batch["mel"][..., 0].numel() <= 150 for batch in batches)
        assert all(batch["mel"].shape[1] == batch["length"].max() for batch in batches)
        drawn.append([round(float(row["speed"]), 2) for row in by_id(batches)])
        for row, factor in zip(by_id(batches), drawn[-1], strict=True):
            wanted = soxr.resample(sound(loader.locate(row["id"])["clip"]), round(16000 * factor), 16000)
            assert 0 <= row["audio_lengths"] - len(wanted) <= 1 and row["length"] == 1 + row["audio_lengths"] // 256
            np.testing.assert_allclose(row["audio"][: len(wanted)], wanted, atol=1e-5)
    assert set(np.ravel(drawn)) == set(SPEEDS) and len(set(map(tuple, drawn))) == 4


def test_augment_comes_before_the_features_and_must_keep_the_length(tmp_path):
    path = inputs.clip(tmp_path / "a.wav")
    halved = load(path, features="kaldi", augment=lambda wave, generator: wave / 2).batch(0)["mel"][0]
    assert np.abs(halved.numpy() - kaldi(sound(path) / 2)).mean() < 1e-4
    noisy = load(path, outputs="audio", augment=add_noise)
    first, second = (noisy.batch(0, epoch)["audio"][0].numpy() - sound(path) for epoch in (0, 1))
    assert 0.009 < first.std() < 0.011 and abs(np.corrcoef(first, second)[0, 1]) < 0.05
    with pytest.raises(rl.LoaderError, match="augment returned ndarray .15999. for 16,000 samples"):
        load(path, augment=lambda wave, generator: wave[1:]).batch(0)


def test_spec_augment_hides_whole_bands_and_frames_within_the_real_length(tmp_path):
    path, masks = speech.corpus(tmp_path), SpecAugment(band_masks=1, bands=10, time_masks=1, frames=8, value=99)
    plain, hidden = load(path), 0
    for loader in (load(path, augment=masks), plain.map_batches(masks, random=True)):
        for row, before in zip(by_id(loader), by_id([plain.batch(0)]), strict=True):
            gone, length = row["mel"] == 99, int(row["length"])
            bands, frames = gone[:length].all(0), gone[:length].all(1)
            assert torch.equal(gone[:length], bands | frames[:, None]) and not gone[length:].any()
            assert bands.sum() <= 10 and frames.sum() <= min(8, 0.2 * length)
            assert torch.equal(row["mel"][~gone], before["mel"][~gone])
            hidden += bool(bands.any() and frames.any())
        assert same(loader.batch(0, 3), loader.batch(0, 3))
    assert hidden > 8


@pytest.mark.parametrize("shape", [{"max_frames": 200, "sync_buckets": 2}, {"len_crop": 20, "batch_size": 2}])
def test_the_guarantees_hold_with_every_augmentation(shape, tmp_path):
    options = {"speed": SPEEDS, "augment": [add_noise, SpecAugment()], "outputs": ("mel", "audio"), **shape}
    loader = load(speech.corpus(tmp_path, 13), **options)
    stream = list(loader.iter_torch_batches(epoch=3))
    assert sorted(ids(stream)) == list(range(13)) and len(stream) == len(loader) > 4
    assert all(same(loader.batch(k, epoch=3), batch) for k, batch in enumerate(stream))
    for world_size, later in ((2, 3), (3, 1)):
        steps, states = run_ranks(loader, world_size, epoch=3)
        assert_stream(steps, stream)
        for taken, state in enumerate(states[:-1], 1):
            assert_stream(run_ranks(loader, later, json.loads(json.dumps(state)))[0], stream[taken * world_size :])


def test_synced_buckets_give_the_ranks_of_a_step_like_lengths(tmp_path):
    inputs.clip(tmp_path / "a.wav", 4)
    rows = [{"path": "a.wav", "offset": 0, "duration": seconds} for seconds in np.linspace(0.2, 4, 600).tolist()]
    path = speech.manifest(tmp_path / "a.jsonl", rows)

    def spread(sync):
        batches = load(path, max_frames=600, sync_buckets=sync, outputs="audio")
        longest = [int(batch["length"].max()) for batch in batches]
        return np.median([np.ptp(longest[at : at + 4]) for at in range(0, len(longest), 4)])

    assert spread(4) < spread(1) / 4


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("options", [{}, {"speed": SPEEDS, "augment": add_noise, "outputs": ("mel", "audio")}])
def test_a_store_gives_the_manifests_batches(options, shuffle, tmp_path):
    rows = [row | {"age": at} for at, row in enumerate(speech.rows(tmp_path, 9))]
    path = speech.manifest(tmp_path / "a.json", rows)
    rl.prepare(load(path, columns="age", **options), tmp_path / "store", shuffle=shuffle, shard_bytes=50_000)
    for shape in ({"batch_size": 9}, {"len_crop": 12}):
        raw, stored = load(path, columns="age", **shape, **options), load(tmp_path / "store", **shape, **options)
        for row, other in zip(by_id(raw), by_id(stored), strict=True):
            assert list(row) == list(other) and all(torch.allclose(row[key], other[key], atol=1e-4) for key in row)
    assert stored.vocab == raw.vocab and stored.speakers == raw.speakers
    assert stored.locate(2)["text"] == rows[2]["text"]
    if not options:
        with pytest.raises(rl.LoaderError, match="it has ready mels, and audio, speed= and augment= need sound"):
            load(tmp_path / "store", speed=SPEEDS)


def test_a_store_is_brought_up_to_date_with_a_changed_clip(tmp_path):
    path = speech.corpus(tmp_path, 3)
    rl.prepare(load(path), tmp_path / "store")
    assert rl.prepare(load(path), tmp_path / "store")["written"] == 0
    inputs.clip(tmp_path / "clips" / "1.flac", 0.43, seed=5)
    assert rl.prepare(load(path), tmp_path / "store")["written"] == 1
    assert_same(load(tmp_path / "store"), load(path))


def test_corpora_mix_if_they_share_their_tables(tmp_path):
    path = speech.corpus(tmp_path)
    train = load(path, batch_size=4)
    other = load(tmp_path / "valid.json", batch_size=4, vocab=train.vocab, speakers=train.speakers)
    mixed = rl.mix({"train": train, "other": other}, {"train": 1, "other": 1})
    for batch in mixed:
        for text, dataset, sample in zip(batch["text"], batch["dataset"], batch["id"], strict=True):
            assert "".join(train.vocab.decode(text)) == (train, other)[dataset].locate(sample)["text"]
    with pytest.raises(rl.LoaderError, match="tokens"):
        rl.mix({"a": train, "b": load(tmp_path / "valid.json", speakers=train.speakers)}, {"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"outputs": "wave"}, "outputs='wave' is not known"),
        ({"speed": (0, 1)}, "factors from 0.25 to 4"),
        ({"features": "wisper"}, "'whisper' or 'kaldi' or 'hifigan'"),
        ({"augment": SpecAugment}, "augment must be a function"),
        ({"augment": SpecAugment(), "outputs": "audio"}, "SpecAugment masks mels"),
        ({"columns": "age"}, "clips, which have no column 'age'"),
    ],
)
def test_wrong_keywords_are_errors_at_construction(options, problem, tmp_path):
    with pytest.raises((rl.LoaderError, TypeError), match=problem):
        load(inputs.clips(tmp_path, 1), **options)


def shift_at_random(wave, generator):
    return wave + generator.random() / 10


def stored_loader(path):
    return load(
        path,
        features={"preset": "kaldi", "sample_rate": 8000, "n_mels": 4},
        max_frames=24,
        sync_buckets=2,
        speed=SPEEDS,
        augment=[shift_at_random, SpecAugment(band_masks=1, bands=2, time_masks=1, frames=3, time_share=0.5, value=0)],
        seed=5,
    )


@pytest.mark.parametrize("name", ["train.json", "store"])
def test_a_stored_state_resumes_the_stored_stream_with_its_draws(name):
    folder = ROOT / "tests" / "stored" / "v2" / "speech"
    case, loader = json.loads((folder / "case.json").read_text()), stored_loader(folder / name)
    loader.load_state_dict(case["state"])
    for batch, wanted in zip(loader, case["batches"], strict=True):
        assert list(batch) == list(wanted)
        for key, values in wanted.items():
            np.testing.assert_allclose(batch[key], values, atol=2e-3, err_msg=key)
