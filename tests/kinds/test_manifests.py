"""Each kind of manifest gives the clips, spans, speakers and transcripts that were written into it."""

import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from raydata_loaders.kinds.audio import clips, probe, scan
from tests import inputs, speech
from tests.speech import assert_reads, manifest, sound
from tests.streams import assert_same, by_id, ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(paths, **options):
    return rl.audio_loader(paths, **{"outputs": "audio", "engine": "inline", **options})


@pytest.fixture
def rows(tmp_path):
    return speech.rows(tmp_path, 4, ".wav")


@pytest.fixture
def wanted(rows, tmp_path):
    return [(sound(tmp_path / row["audio_filepath"]), row["speaker"], row["text"]) for row in rows]


@pytest.fixture
def long(tmp_path):
    return inputs.clip(tmp_path / "long.flac", 3, channels=2)


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("name", "header", "line", "speaker"),
    [
        ("train.tsv", "client_id\tpath\tsentence\tup_votes\n", "{speaker}\t{n}.wav\t{text}\t2", None),
        ("all.tsv", '"client_id"\t"path"\t"sentence"\n', '"{speaker}"\t"{n}.wav"\t{quoted}', None),
        ("spaced.txt", "", "clips/{n}.wav | {text} ", "clips"),
        ("metadata.csv", "", "{n}|{text} 1|{text}", "unknown"),
        ("list.txt", "", "clips/{n}.wav|{text}", "clips"),
        ("coqui.csv", "audio_file|text|speaker_name\n", "clips/{n}.wav|{text}|{speaker}", None),
        ("metadata.csv", "file_name,transcription\n", "clips/{n}.wav,{quoted}", "clips"),
        ("excel.csv", "\ufeffPath;Speaker;Text\r\n", "clips\\{n}.wav;{speaker};{quoted}\r", None),
        ("brain.csv", "ID,duration,wav,spk_id,wrd\n", "u{n},{duration},{top}/clips/{n}.wav,{speaker},{quoted}", None),
    ],
)
def test_lists_and_tables(name, header, line, speaker, rows, wanted, tmp_path):
    lines = [line.format(n=n, top=tmp_path, quoted=quoted(row["text"]), **row) for n, row in enumerate(rows)]
    path = inputs.write(tmp_path / name, header + "\n".join(lines) + "\n")
    assert_reads(load(path), [(samples, speaker or own, text) for samples, own, text in wanted])
    assert load(path).locate(2)["line"] == 3 + bool(header)


def test_common_voice_that_a_csv_writer_saved_again_loses_the_added_marks(rows, tmp_path):
    path = inputs.write(tmp_path / "a.tsv", 'client_id\tpath\tsentence\na\t0.wav\t"No."\n')
    assert load(path).locate(0)["text"] == '"No."'
    inputs.write(path, 'client_id\tpath\tsentence\na\t0.wav\t"Say ""no""."\n')
    assert load(path).locate(0)["text"] == 'Say "no".'


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.jsonl.gz", "array.json", "keyed.json", "a.parquet"])
def test_records(name, rows, wanted, tmp_path):
    path = manifest(tmp_path / name, rows)
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    elif not name.startswith("a."):
        keyed = {f"u{n}": row for n, row in enumerate(rows)}
        path.write_text(json.dumps(rows if name == "array.json" else keyed, indent=1))
    assert_reads(load(path), wanted)


def test_nemo_offsets_are_spans_and_a_shorter_duration_cuts(long, tmp_path):
    spans = [{"duration": 1}, {"offset": 0.5, "duration": 0.25}, {"offset": 2.75}, {"offset": 2, "duration": 1.05}]
    path = manifest(tmp_path / "a.json", [{"audio_filepath": "long.flac", "text": "a", **span} for span in spans])
    loader = load(path, channel=1)
    times = [(0, 1), (0.5, 0.75), (2.75, 3), (2, 3)]
    assert_reads(loader, [(sound(long, *span, channel=1), "unknown", "a") for span in times])
    assert loader.locate(1) == {
        "file": str(path),
        "line": 2,
        "clip": str(long),
        "offset": 0.5,
        "duration": 0.25,
        "text": "a",
    }


def test_speechbrain_counts_start_and_stop_in_samples(long, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "ID,wav,start,stop,spk_id\nu,$data_root/long.flac,4000,12000,anna\n")
    assert_reads(load(path, root=tmp_path, channel=0), [(sound(long, 0.25, 0.75), "anna", None)])


def test_kaldi_with_and_without_segments(long, rows, wanted, tmp_path):
    data = tmp_path / "data" / "train"
    for name, key in {"wav.scp": "audio_filepath", "text": "text", "utt2spk": "speaker"}.items():
        order = list(enumerate(rows))[:: 1 if name == "wav.scp" else -1]
        inputs.write(data / name, "".join(f"u{n} {row[key]}\n" for n, row in order))
    inputs.write(data / "spk2gender", "s0 f\ns1 m\ns2 f\n")
    loader = load(data, columns="gender")
    assert_reads(loader, wanted)
    assert [loader.labels["gender"][row["gender"]] for row in by_id(loader)] == list("fmff")
    inputs.write(data / "wav.scp", f"r {long}\n")
    inputs.write(data / "segments", "u1 r 0.5 1.25 1\nu0 r 2 -1 0\n")
    spans = [(sound(long, 0.5, 1.25, 1), *wanted[1][1:]), (sound(long, 2), *wanted[0][1:])]
    assert_reads(load(data / "wav.scp"), spans)


def test_lhotse_cuts_and_recordings_with_supervisions(long, tmp_path):
    sources = [{"type": "file", "channels": [0, 1], "source": "long.flac"}]
    recording = {"id": "r", "sources": sources, "sampling_rate": 16000, "duration": 3.0}
    common = {"recording_id": "r", "duration": 0.5}
    said = [
        {"id": "a", "start": 0.25, "channel": 0, "text": "one", "speaker": "anna", **common},
        {"id": "b", "start": 1.0, "channel": 1, "text": "two", "speaker": "ben", **common},
    ]

    def spans(shift):
        times = [(shift + each["start"], shift + each["start"] + 0.5, each["channel"]) for each in said]
        return [(sound(long, *span), each["speaker"], each["text"]) for span, each in zip(times, said, strict=True)]

    for name, records in {"recordings": [recording], "supervisions": said}.items():
        manifest(tmp_path / "m" / f"x_{name}_dev.jsonl", records)
    for path in ("m", "m/x_recordings_dev.jsonl", "m/x_supervisions_dev.jsonl"):
        assert_reads(load(tmp_path / path), spans(0))
    cut = {"id": "c", "start": 1, "duration": 2, "channel": [0, 1], "recording": recording, "supervisions": said}
    assert_reads(load(manifest(tmp_path / "cuts.jsonl", [cut])), spans(1))
    recording["transforms"] = [{"name": "Speed", "kwargs": {"factor": 1.1}}]
    with pytest.raises(rl.LoaderError, match="line 1: its recording has the transform Speed"):
        load(manifest(tmp_path / "cuts.jsonl", [cut]))


def members(rows, folder):
    found = {}
    for n, row in enumerate(rows):
        found[f"d/{n}.json"] = json.dumps({"speaker": row["speaker"], "age": 20 + n}).encode()
        found[f"d/{n}.wav"] = (folder / row["audio_filepath"]).read_bytes()
        found[f"d/{n}.txt"] = row["text"].encode() + b"\n"
    return found


def test_tars_are_read_in_place(rows, wanted, tmp_path, cache):
    (tmp_path / "shards").mkdir()
    paths = [speech.tar(tmp_path / "shards" / f"{at}.tar", members(rows[at : at + 2], tmp_path)) for at in (0, 2)]
    loader = load(tmp_path / "shards", columns="age")
    assert_reads(loader, wanted)
    assert [int(row["age"]) for row in by_id(loader)] == [20, 21, 20, 21]
    assert not any(wanted[0][0].size * 2 < path.stat().st_size for path in cache.rglob("*") if path.is_file())
    with pytest.raises(rl.LoaderError, match="a.tar.gz: it is compressed"):
        load(inputs.write(tmp_path / "a.tar.gz", gzip.compress(paths[0].read_bytes())))
    with pytest.raises(rl.LoaderError, match="cut.tar: it is cut short"):
        load(inputs.write(tmp_path / "cut.tar", paths[0].read_bytes()[:1024]))


@pytest.mark.parametrize("form", ["bytes", "array", "list"])
def test_parquet_with_the_audio_in_it(form, rows, wanted, tmp_path):
    def cell(row, samples):
        if form == "bytes":
            return {"audio": {"bytes": (tmp_path / row["audio_filepath"]).read_bytes(), "path": "x.wav"}}
        if form == "array":
            return {"audio": {"array": samples, "sampling_rate": 16000}}
        return {"audio": samples, "sample_rate": 16000}

    records = [
        {**cell(row, samples), "speaker_id": speaker, "sentence": text}
        for row, (samples, speaker, text) in zip(rows, wanted, strict=True)
    ]
    (tmp_path / "hub").mkdir()
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "hub" / "train-0.parquet", row_group_size=3)
    assert_reads(load(tmp_path / "hub"), wanted)


def test_transcripts_beside_the_clips(tmp_path):
    paths = [
        inputs.clip(tmp_path / "7" / f"{name}.flac", 0.1, seed=n) for n, name in enumerate(["7-2-0", "7-2-1", *"ab"])
    ]
    for name, text in {"7-2.trans.txt": "7-2-1 IT RAINED\n7-2-0 NO\n", "a.txt": "one\n", "b.lab": "two"}.items():
        inputs.write(tmp_path / "7" / name, text)
    texts = ["NO", "IT RAINED", "one", "two"]
    assert_reads(load(tmp_path, text=True), [(sound(path), "7", text) for path, text in zip(paths, texts, strict=True)])
    assert "text" not in load(tmp_path).batch(0)
    (tmp_path / "7" / "a.txt").unlink()
    with pytest.raises(rl.LoaderError, match="a.flac: it has no transcript"):
        load(tmp_path, text=True)


def test_paths_count_from_root_or_a_folder_above(rows, wanted, tmp_path):
    assert_reads(load(manifest(tmp_path / "lists" / "v1" / "a.json", rows)), wanted)
    shutil.move(tmp_path / "clips", tmp_path / "disk" / "clips")
    with pytest.raises(rl.LoaderError, match="a.json: its clips are missing.*clips/0.wav.*root="):
        load(tmp_path / "lists" / "v1" / "a.json")
    assert_reads(load(tmp_path / "lists" / "v1" / "a.json", root=tmp_path / "disk"), wanted)


def moved(rows, **changes):
    return [row | {"audio_filepath": f"/gone/corpus/{row['audio_filepath']}"} | changes for row in rows]


def test_moved_clips_are_taken_if_their_durations_show_that_they_are_the_ones(rows, wanted, tmp_path):
    assert_reads(load(manifest(tmp_path / "moved.json", moved(rows))), wanted)


@pytest.mark.parametrize(("count", "changes"), [(4, {"duration": None}), (4, {"duration": 0.7}), (1, {})])
def test_other_moved_clips_are_refused_until_root_names_their_folder(count, changes, rows, wanted, tmp_path):
    path = manifest(tmp_path / "moved.json", moved(rows[:count], **changes))
    for _ in range(2):  # The second finds any index in the cache.
        with pytest.raises(rl.LoaderError, match=f"moved.json: its clips are not where it says.*root='{tmp_path}'"):
            load(path, on_error="skip")
    assert_reads(load(path, root=tmp_path, fields={"duration": None}), wanted[:count])


@pytest.mark.parametrize("unit", [2, 1000, 16000])
def test_durations_that_all_count_in_another_unit_leave_the_clips_whole(unit, rows, wanted, tmp_path):
    assert_reads(load(manifest(tmp_path / "a.json", [r | {"duration": r["duration"] * unit} for r in rows])), wanted)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"audio_filepath": "clips/none.wav"}, "its clip, .*none.wav, is missing"),
        ({"offset": 0.3, "duration": 5}, "the span from 0.3 to 5.3 s is past its end"),
        ({"duration": 5}, "its sound lasts 0.56 s, and the manifest says 5"),
        ({"offset": "soon"}, "its offset is 'soon'"),
        ({"text": None}, "it has no transcript"),
        ({"audio_filepath": None}, "it names no clip"),
    ],
)
def test_a_bad_row_is_named_by_its_line_or_skipped(change, problem, rows, wanted, tmp_path):
    path = manifest(tmp_path / "a.json", [*rows[:2], rows[2] | change, rows[3]])
    with pytest.raises(rl.LoaderError, match=f"a.json, line 3: {problem}"):
        load(path)
    assert_reads(load(path, on_error="skip"), [*wanted[:2], wanted[3]])


def test_a_command_is_never_run(tmp_path):
    path = inputs.write(tmp_path / "wav.scp", f"u touch {tmp_path}/ran |\n")
    with pytest.raises(rl.LoaderError, match="wav.scp, line 1: it holds a command, 'touch.*never run"):
        load(path)
    assert not (tmp_path / "ran").exists()


def test_stated_durations_spare_the_scan_and_are_checked_on_reading(tmp_path, monkeypatch):
    opened, rows = [], speech.rows(tmp_path, 9)
    monkeypatch.setattr(clips, "_CHECKED", 2)
    monkeypatch.setattr(scan, "probe", lambda *given: opened.append(given[0].file.name) or probe.probe(*given))
    rows[3]["duration"] += 0.04
    rows[4]["duration"] += 2
    loader = load(manifest(tmp_path / "a.json", rows), on_error="skip", batch_size=9, shuffle=False)
    assert opened == ["0.flac", "8.flac"]
    (batch,) = loader
    assert batch["valid"].tolist() == [n != 4 for n in range(9)] and batch["audio_lengths"][3] == 0.69 * 16000
    with pytest.raises(
        rl.LoaderError, match="a.json, line 5: its clip, .*4.flac: its sound lasts 0.82 s, and the manifest says"
    ):
        load(tmp_path / "a.json").batch(0)
    rows[0]["duration"] += 2
    path = manifest(tmp_path / "a.json", rows)
    assert [item["place"] for item in load(path, on_error="skip").stats()["skipped"]] == ["line 1", "line 5"]
    assert len(ids(load(path, fields={"duration": None}))) == 9


def test_keywords_name_other_columns(rows, wanted, tmp_path):
    records = [
        {"noisy": row["audio_filepath"], "de": row["text"], "who": row["speaker"], "text": "x", "length": n / 2}
        for n, row in enumerate(rows)
    ]
    path = manifest(tmp_path / "a.jsonl", records)
    with pytest.raises(rl.LoaderError, match="none of its columns is known to name clips.*fields="):
        load(path)
    loader = load(path, fields={"audio": "noisy"}, text="de", speaker="who", columns="length")
    assert_reads(loader, wanted)
    assert [float(row["length_"]) for row in by_id(loader)] == [0, 0.5, 1, 1.5]
    assert "text" not in load(path, fields={"audio": "noisy"}, text=False).batch(0)
    with pytest.raises(rl.LoaderError, match="'fr'"):
        load(path, fields={"audio": "noisy"}, text="fr")


def test_vocabularies_and_tokenizers(rows, tmp_path):
    import tokenizers

    def tokens(loader):
        return [row["text"][: row["text_lengths"]].tolist() for row in by_id(loader)]

    path, texts = manifest(tmp_path / "a.json", rows), [row["text"] for row in rows]
    load(manifest(tmp_path / "b.json", rows[:1])).vocab.save(tmp_path / "vocab.json")
    known = {"a": 2, " ": 3, "b": 4, "c": 5}
    assert tokens(load(path, vocab=tmp_path / "vocab.json")) == [[known.get(c, 1) for c in text] for text in texts]
    words = load(path, tokenizer={"start_end": True})
    assert words.vocab.decode(tokens(words)[2]) == ["<s>", "dab", ",", "café", "</s>"]
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, 262, show_progress=False)
    pieces = tokenizers.Tokenizer.from_str(pieces.to_str())
    assert tokens(load(path, tokenizer=pieces)) == [pieces.encode(text).ids for text in texts]


def test_a_state_resumes_on_a_copy_and_is_refused_after_a_transcript_changed(tmp_path):
    loader = load(speech.corpus(tmp_path / "here"), batch_size=2)
    next(rest := iter(loader))
    state, path = loader.state_dict(), shutil.copytree(tmp_path / "here", tmp_path / "there") / "train.json"
    moved = load(path, batch_size=2)
    moved.load_state_dict(state)
    assert_same(moved, rest)
    path.write_text(path.read_text().replace("a cab", "a bac"))
    with pytest.raises(rl.LoaderError, match="contents"):
        load(path, batch_size=2).load_state_dict(state)


def test_splits_by_speaker_and_clip_and_limits_on_length(tmp_path):
    rows = speech.rows(tmp_path, 6)
    halves = [row | {"offset": offset, "duration": 0.1} for row in rows for offset in (0, 0.1)]
    loader = load(manifest(tmp_path / "a.json", halves))
    for by, key in (("speaker", "speaker"), ("clip", "audio_filepath")):
        one, other = ({halves[at][key] for at in ids(part)} for part in loader.split([0.6, 0.4], by=by))
        assert one and other and not one & other
    assert sorted(ids(load(manifest(tmp_path / "b.json", rows), min_seconds=0.5, max_seconds=0.9))) == [2, 3, 4]
    with pytest.raises(rl.LoaderError, match="leave nothing"):
        load(tmp_path / "b.json", min_seconds=5)


@pytest.mark.parametrize("text", [[5, 0, 70000], []])
def test_transcripts_may_be_token_ids(text, rows, tmp_path):
    loader = load(manifest(tmp_path / "a.json", [rows[0] | {"text": [7]}, rows[1] | {"text": text}]))
    assert [row["text"][: row["text_lengths"]].tolist() for row in by_id(loader)] == [[7], text]


def lhotse_cut(start, seconds, *supervisions):
    """On `long.flac`. Each supervision is its text, and its start and end in the recording."""
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "long.flac"}], "duration": 3.0}
    said = [
        {"id": text, "text": text, "start": begin - start, "duration": end - begin, "channel": 0}
        for text, begin, end in supervisions
    ]
    return {"start": start, "duration": seconds, "channel": 0, "recording": recording, "supervisions": said}


@pytest.mark.parametrize("padding", [0, 5 << 20])
def test_a_supervision_that_several_cuts_list_comes_once_and_whole(padding, long, tmp_path):
    one, two, three = ("one", 0, 1), ("two", 0.5, 1.5), ("three", 1.75, 2.75)
    trimmed = [lhotse_cut(0, 1, one, two) | {"id": "x" * padding}, lhotse_cut(0.5, 1, one, two)]
    windows = [lhotse_cut(1.5, 0.5, three), lhotse_cut(2, 1, three)]
    wanted = [(sound(long, start, end), "unknown", text) for text, start, end in (one, two, three)]
    assert_reads(load(manifest(tmp_path / "a.jsonl", trimmed + windows)), wanted)
    assert load(manifest(tmp_path / "b.jsonl", [lhotse_cut(0, 1, one)] * 2)).num_samples == 2


@pytest.mark.parametrize("path", ["metadata.csv", "."])
def test_a_list_whose_third_column_is_no_form_of_its_second_is_refused_until_they_are_named(path, tmp_path):
    clips = [inputs.clip(tmp_path / f"{name}.wav") for name in "ab"]
    inputs.write(tmp_path / "metadata.csv", "a|The ferry was late.|north\nb|We sold the bread.|south\n")
    with pytest.raises(rl.LoaderError, match="metadata.csv: .*names="):
        load(tmp_path / path)
    wanted = [(sound(clips[0]), "north", "The ferry was late."), (sound(clips[1]), "south", "We sold the bread.")]
    assert_reads(load(tmp_path / path, names=["audio", "text", "speaker"]), wanted)


def test_tars_of_bare_clips_beside_their_manifest_are_refused(rows, tmp_path):
    manifest(tmp_path / "set" / "tarred.json", [{"audio_filepath": "0.wav", "text": "one"}])
    speech.tar(tmp_path / "set" / "0.tar", {"0.wav": (tmp_path / "clips" / "0.wav").read_bytes()})
    with pytest.raises(rl.LoaderError, match=r"the manifest tarred.json .*\*.tar"):
        load(tmp_path / "set")
    assert load(tmp_path / "set" / "**" / "*.tar").num_samples == load(tmp_path / "set", text=False).num_samples == 1


@pytest.mark.parametrize("opened", [0, 64])
def test_a_kaldi_segment_may_end_half_a_second_past_its_recording(opened, long, tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "_CHECKED", opened)
    script = inputs.write(tmp_path / "wav.scp", "r long.flac\n")
    inputs.write(tmp_path / "segments", "u r 2 3.4 0\n")
    assert_reads(load(script), [(sound(long, 2), "unknown", None)])
    inputs.write(tmp_path / "segments", "u r 2 3.6 0\n")
    with pytest.raises(rl.LoaderError, match="2 to 3.6 s is past its end"):
        load(script).batch(0)


def test_a_speakers_number_that_is_written_two_ways_is_refused_until_the_column_is_named(long, tmp_path):
    paths = [inputs.write(tmp_path / f"{at}.csv", f"wav,spk\n{long},{name}\n") for at, name in enumerate((19, 19.0))]
    with pytest.raises(rl.LoaderError, match=r"'19' and '19\.0' as separate speakers.*speaker="):
        load(paths)
    assert load(paths, speaker="spk").speakers == ["19", "19.0"]


def test_nan_is_neither_a_transcript_nor_a_speaker(long, tmp_path):
    nan = float("nan")
    rows = [{"wav": str(long), "text": text, "speaker": nan} for text in ("hi", nan)]
    path = inputs.write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.raises(rl.LoaderError, match="line 2: it has no transcript"):
        load(path)
    assert load(path, text=False).speakers == [tmp_path.name]


def test_a_set_of_speakers_is_numbered_alike_in_every_process(long, tmp_path):
    names = list("abcdefghij")
    path = inputs.write(tmp_path / "a.jsonl", json.dumps({"wav": str(long), "speaker": "c"}))
    assert load(path, speakers=set(names)).speakers == names
