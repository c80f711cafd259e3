"""Whole clips are read whatever their headers say, cut ones are refused, and doubtful ones are said."""

import struct

import av
import numpy as np
import pytest
import soundfile

import raydata_loaders as rl
from raydata_loaders.kinds.audio import clips, ffmpeg
from tests import inputs
from tests.speech import sound

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(paths, len_crop=None, **options):
    return rl.audio_loader(paths, len_crop, **{"outputs": "audio", "engine": "inline", **options})


def heard(paths, **options):
    return load(paths, **options).batch(0)["audio"][0].numpy()


def patched(path, at, data):
    raw = path.read_bytes()
    return inputs.write(path, raw[:at] + data + raw[at + len(data) :])


def encoded(path, codec, seconds, rate=16000):
    frame = av.AudioFrame.from_ndarray(inputs.voice(seconds, rate).astype(np.float32)[None], "flt", "mono")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def by_pyav(path):
    with av.open(path) as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])


@pytest.mark.parametrize(
    ("name", "codec", "rate"), [("a.m4a", "aac", 16000), ("a.aac", "aac", 16000), ("a.webm", "libopus", 48000)]
)
def test_pyav_decodes_what_libsndfile_cannot(name, codec, rate, tmp_path, monkeypatch):
    path, features = encoded(tmp_path / name, codec, 5, rate), {"sample_rate": rate}
    whole = by_pyav(path)
    np.testing.assert_array_equal(heard(path, features=features), whole)
    for epoch in range(4):
        batch = load(path, 20, features=features).batch(0, epoch)
        np.testing.assert_allclose(batch["audio"][0], whole[batch["start"] * 256 :][:5120], atol=1e-6)
    monkeypatch.setattr(ffmpeg, "installed", lambda: False)
    with pytest.raises(rl.LoaderError, match=r'pip install ".\[av\]"'):
        load(path, cache_dir=tmp_path / "fresh")


def test_a_playlist_called_m4a_opens_no_other_file(tmp_path):
    inputs.clip(tmp_path / "other.wav")
    with pytest.raises(rl.LoaderError, match="a.m4a: it cannot be decoded"):
        load(inputs.write(tmp_path / "a.m4a", "ffconcat version 1.0\nfile other.wav\n"))


@pytest.mark.parametrize(("subtype", "channels"), [("PCM_16", 1), ("PCM_24", 2), ("PCM_S8", 1)])
def test_every_span_of_a_flac_file_is_exact_also_across_silence(subtype, channels, tmp_path):
    values = inputs.voice(9.01, channels=channels)
    values[30_000:110_000] = 0
    soundfile.write(tmp_path / "a.flac", values, 16000, subtype)
    loader, whole = load(tmp_path, 30, channel=0), sound(tmp_path / "a.flac")
    for epoch in range(60):
        batch = loader.batch(0, epoch)
        wanted = whole[batch["start"] * 256 :][: 30 * 256]
        np.testing.assert_array_equal(batch["audio"][0, : len(wanted)], wanted)


def test_a_damaged_flac_frame_is_never_passed_over(tmp_path):
    path = patched(inputs.clip(tmp_path / "a.flac", 3), 20_000, b"\1\2\3\4")
    with pytest.raises(rl.LoaderError, match="a.flac"):
        heard(path)


@pytest.mark.parametrize(
    ("name", "at", "size"),
    [
        ("a.wav", 40, struct.pack("<I", 0xFFFFFFFF)),
        ("a.wav", 40, struct.pack("<I", 0x7FFFF000)),
        ("a.wav", 40, struct.pack("<I", 10**9)),
        ("a.wav", 40, bytes(4)),
        ("a.au", 8, b"\xff" * 4),
        ("a.flac", 22, bytes(4)),
    ],
)
def test_a_clip_written_to_a_pipe_is_read_with_a_notice(name, at, size, tmp_path):
    whole = sound(path := inputs.clip(tmp_path / name))
    with pytest.warns(UserWarning, match="its header has no real size"):
        np.testing.assert_array_equal(heard(patched(path, at, size)), whole)


def test_rf64s_frame_count_is_not_its_size(tmp_path):
    whole = sound(path := inputs.clip(tmp_path / "a.wav", format="RF64"))
    np.testing.assert_array_equal(heard(patched(path, 36, struct.pack("<Q", 10**6))), whole)


@pytest.mark.parametrize("name", ["a.au", "a.w64", "a.aiff", "a.caf", "a.wav", "a.webm"])
def test_a_cut_clip_is_bad_data(name, tmp_path):
    path = encoded(tmp_path / name, "libopus", 2, 48000) if name == "a.webm" else inputs.clip(tmp_path / name)
    data = path.read_bytes()
    if name == "a.wav":  # with more chunks than libsndfile's log holds
        data = data[:36] + (b"junk" + struct.pack("<I", 2) + b"xx") * 300 + data[36:]
    with pytest.raises(rl.LoaderError, match=f"{name}: it is cut short"):
        load(inputs.write(path, data[: len(data) * 2 // 3]))


def test_mp3s_that_are_joined_or_have_no_length_header_are_read_to_their_end(tmp_path):
    data = inputs.clip(tmp_path / "a.mp3", 3, bitrate_mode="VARIABLE", compression_level=0.5).read_bytes()
    assert len(heard(inputs.write(tmp_path / "joined.mp3", data * 2))) >= 6 * 16000
    assert len(heard(inputs.write(tmp_path / "bare.mp3", data[data.index(data[:2], 64) :]))) >= 3 * 16000


def test_crops_of_a_low_bitrate_mp3_are_exact_and_print_nothing(tmp_path, capfd):
    path = inputs.clip(tmp_path / "a.mp3", 9, 24000, bitrate_mode="CONSTANT", compression_level=0.9)
    loader, whole = load(path, 20, features={"sample_rate": 24000}), sound(path)
    for epoch in range(20):
        batch = loader.batch(0, epoch)
        np.testing.assert_allclose(batch["audio"][0], whole[batch["start"] * 256 :][:5120], atol=1e-6)
    assert not capfd.readouterr().err


def test_floats_at_the_scale_of_integers_are_bad_data_until_a_gain_is_named(tmp_path):
    soundfile.write(tmp_path / "a.wav", inputs.voice(1) * 32768, 16000, "FLOAT")
    soundfile.write(tmp_path / "b.wav", inputs.voice(1), 16000, "FLOAT")
    scaled = load(tmp_path / "a.wav", outputs="mel", features={"gain": 1 / 32768}).batch(0)["mel"]
    plain = load(tmp_path / "b.wav", outputs="mel", features={"gain": 1}).batch(0)["mel"]
    np.testing.assert_allclose(scaled, plain, atol=1e-3)
    with pytest.raises(rl.LoaderError, match="a.wav: it has values up to .*gain"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg"])
def test_channels_that_cancel_are_bad_data_until_one_is_picked(name, tmp_path):
    soundfile.write(tmp_path / name, inputs.voice(1)[:, None] * [1, -1], 16000)
    with pytest.raises(rl.LoaderError, match=f"{name}: .*cancel.*channel=0"):
        load(tmp_path)
    np.testing.assert_array_equal(heard(tmp_path, channel=1), sound(tmp_path / name, channel=1))


def test_opposite_offsets_in_a_silent_clip_are_no_fault(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full((16000, 2), [1, -1], np.int16), 16000)
    np.testing.assert_array_equal(heard(tmp_path), np.zeros(16000))


@pytest.mark.parametrize("gains", [[1, -1], [32768]])
def test_the_levels_of_a_clip_that_the_scan_did_not_open_are_checked_when_it_is_read(gains, tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "_CHECKED", 1)
    inputs.clip(tmp_path / "a.wav")
    soundfile.write(tmp_path / "b.wav", inputs.voice(1)[:, None] * gains, 16000, "FLOAT")
    path = inputs.write(tmp_path / "a.csv", "path,duration\na.wav,1\nb.wav,1\n")
    assert load(path, on_error="skip", shuffle=False).batch(0)["valid"].tolist() == [True, False]
    assert load(path, channel=0, features={"gain": 1}).batch(0)["valid"].all()


@pytest.mark.parametrize("shape", [(80, 300), (80, 128), (96, 313)])
def test_mels_that_may_have_the_bands_first_are_refused_until_the_keyword_says(shape, tmp_path):
    mel = np.random.default_rng(0).random(shape, np.float32)
    np.save(tmp_path / "a.npy", mel)
    with pytest.raises(rl.LoaderError, match="a.npy: .*bands_first=True"):
        load(tmp_path, outputs="mel", on_error="skip")
    np.testing.assert_array_equal(load(tmp_path, outputs="mel", bands_first=False).batch(0)["mel"][0], mel)
    np.testing.assert_array_equal(load(tmp_path, outputs="mel", bands_first=True).batch(0)["mel"][0], mel.T)


def test_a_lack_of_memory_is_no_verdict_on_a_clip(tmp_path, monkeypatch):
    def short(*arguments, **keywords):
        raise MemoryError

    path = encoded(tmp_path / "a.m4a", "aac", 1)
    with monkeypatch.context() as patch, pytest.raises((MemoryError, rl.LoaderError), match="(?i)memory|^$"):
        patch.setattr(av, "AudioResampler", short)
        load(path, on_error="skip")
    assert load(path).num_samples == 1


@pytest.mark.parametrize("picture_bytes", [0, 100_000])
def test_an_mp3_with_fewer_bytes_than_its_header_says_is_bad_data(picture_bytes, tmp_path):
    data = inputs.clip(tmp_path / "a.mp3", 4).read_bytes()
    size = bytes(picture_bytes >> shift & 127 for shift in (21, 14, 7, 0))
    tag = b"ID3\x03\0\0" + size + bytes(picture_bytes) if picture_bytes else b""
    inputs.write(tmp_path / "a.mp3", tag + data)
    inputs.write(tmp_path / "b.mp3", tag + data[: len(data) // 2])
    with pytest.raises(rl.LoaderError, match="b.mp3: it is cut short"):
        load(tmp_path)
    loader = load(tmp_path, on_error="skip")
    assert loader.batch(0)["audio_lengths"].tolist() == [4 * 16000] and len(loader.stats()["skipped"]) == 1


def written(path, codec, values, rate, layout="mono", lost=(0, 0), **options):
    """`values` is `[channels, samples]`. The packets between the seconds `lost` are left out."""
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(values, np.float32), "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        packets = [*stream.encode(frame), *stream.encode(None)]
        container.mux([each for each in packets if not lost[0] <= each.pts * each.time_base < lost[1]])
    return path


def tones(pitches, rate):
    """A second of each, `[pitches, samples]`."""
    return 0.3 * np.sin(2 * np.pi * np.outer(pitches, np.arange(rate) / rate))


def pitch(values):
    """Of values at 16 kHz, to the nearest 10 Hz. Silence has 0."""
    return round(np.abs(np.fft.rfft(values)).argmax() * 16000 / len(values), -1)


@pytest.mark.parametrize("options", [{}, {"live": "1"}])
def test_a_pause_in_a_recording_is_silence_and_what_follows_keeps_its_time(options, tmp_path):
    values = tones([200, 400, 600, 800], 48000).reshape(1, -1)
    path = written(tmp_path / "a.webm", "libopus", values, 48000, lost=(1, 2), **options)
    whole = heard(path)
    assert [pitch(whole[second * 16000 :][3200:11200]) for second in range(4)] == [200, 0, 600, 800]
    spans = inputs.write(tmp_path / "a.csv", "path,start,end\na.webm,1.2,1.7\na.webm,2.2,2.7\na.webm,3.4,3.9\n")
    assert list(map(pitch, load(spans, shuffle=False).batch(0)["audio"].numpy())) == [0, 600, 800]


def test_a_damaged_stretch_of_a_webm_file_is_no_pause(tmp_path):
    path = written(tmp_path / "a.webm", "libopus", inputs.voice(3, 48000)[None], 48000, cluster_time_limit="500")
    with pytest.raises(rl.LoaderError, match="a.webm: it is damaged: nothing decodes from"):
        load(patched(path, path.stat().st_size // 2, bytes(1000)))


def test_an_mp3_in_a_wav_file_is_read_whole_and_its_crops_are_exact(tmp_path):
    path = written(tmp_path / "a.wav", "libmp3lame", inputs.voice(5)[None], 16000)
    whole, loader = sound(path), load(path, 16)
    np.testing.assert_allclose(heard(path), whole, atol=1e-6)
    for epoch in range(6):
        batch = loader.batch(0, epoch)
        np.testing.assert_allclose(batch["audio"][0], whole[batch["start"] * 256 :][:4096], atol=1e-6)


def test_mp3s_that_are_joined_with_their_tags_are_read_to_their_end(tmp_path):
    first, second = (
        written(tmp_path / f"{hertz}.mp3", "libmp3lame", tones([hertz], 44100), 44100).read_bytes()
        for hertz in (400, 600)
    )
    picture = b"ID3\x03\0\0\0\0\x20\0" + b"\xff\xfb\x90\0" * 1024
    whole = heard(inputs.write(tmp_path / "a.mp3", first + b"TAG".ljust(128) + picture + second))
    assert abs(len(whole) / 16000 - 2) < 0.15
    assert [pitch(whole[3200:11200]), pitch(whole[-11200:-3200])] == [400, 600]


@pytest.mark.parametrize(("layout", "count"), [("3.0", 3), ("5.1", 6), ("7.1", 8)])
def test_a_channel_of_surround_sound_in_ogg_has_the_number_that_it_has_in_wav(layout, count, tmp_path):
    pitches = [200, 300, 400, 60, 500, 600, 700, 800][:count]
    path = written(tmp_path / "a.opus", "libopus", tones(pitches, 16000), 16000, layout)
    assert [pitch(heard(path, channel=channel)) for channel in range(count)] == pitches
