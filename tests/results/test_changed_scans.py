"""A rerun of `prepare` gives what a first run would, where the same file is now read in another way."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import tokenizers

import raydata_loaders as rl
from tests import documents as docs


@pytest.mark.parametrize("with_step", [False, True])
def test_an_added_file_with_finer_times_changes_the_unit_of_all(with_step, tmp_path):
    def add(name, unit):
        pq.write_table(pa.table({"t": pa.array([1, 2], pa.timestamp(unit))}), tmp_path / f"{name}.parquet")

    def prepared():
        loader = rl.table_loader(tmp_path / "*.parquet", 2, columns="t", shuffle=False, engine="inline")
        loader = loader.map_batches(lambda batch: {"t": batch["t"]}) if with_step else loader
        rl.prepare(loader, tmp_path / "out", shard_bytes=1)
        return rl.table_loader(tmp_path / "out", 8, columns="t", shuffle=False, engine="inline").batch(0)["t"].tolist()

    add("a", "ms")
    add("c", "ms")
    assert prepared() == [1, 2, 1, 2]
    add("b", "us")
    assert prepared() == [1000, 2000, 1, 2, 1000, 2000]


def test_transcripts_get_the_ids_of_a_tokenizer_with_other_rules(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(16000), 16000)
    manifest = docs.jsonl(tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", "text": "w1 w2"}])
    for word in ("w3", "w4"):
        tokenizer = docs.raw_tokenizer("$A")
        tokenizer.normalizer = tokenizers.normalizers.Replace("w2", word)
        rl.prepare(rl.audio_loader(manifest, tokenizer=tokenizer, engine="inline"), tmp_path / "store")
        stored = rl.audio_loader(tmp_path / "store", engine="inline")
        assert stored.batch(0)["text"].tolist() == [docs.ids_of(f"w1 {word}")]
