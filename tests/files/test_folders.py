"""Paths as people have them, inputs that change, and the cache."""

import errno
import os
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import raydata_loaders as rl
from raydata_loaders.files import location
from tests import inputs
from tests.streams import assert_same

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 123456\n"


def load(paths, **options):
    return rl.byte_loader(paths, 16, 4, engine="inline", **options)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


def test_clutter_links_loops_and_repeats_change_nothing(tmp_path, monkeypatch):
    clean = list(load(inputs.byte_files(tmp_path / "clean")))
    folder = inputs.byte_files(tmp_path / "my data [v2] é")
    for name in (".hidden.txt", "part0/._f0.txt", ".git/x.txt", "__MACOSX/f.txt", "lost+found/f.txt", "notes.md"):
        inputs.write(folder / name, "clutter")
    (folder / "part1" / "f1.txt").rename(folder / "part1" / "f1.TXT")
    (folder / "a-loop").symlink_to(folder)
    (folder / "up").symlink_to(tmp_path)
    (folder / "again").symlink_to(folder / "part1")
    (folder / "again.txt").symlink_to(folder / "part0" / "f2.txt")
    os.mkfifo(folder / "pipe.txt")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for paths in (
        folder,
        f"~/{folder.name}/",
        ".",
        folder.as_uri(),
        f"file://{folder}",
        f"file://localhost{folder}/part?",
        [folder, folder / "part0" / "f0.txt"],
        f"{folder}/part*",
    ):
        assert_same(load(paths), clean)
    assert load(f"{folder}/**/f[02].txt").stats()["files"] == 2
    assert load(f"{folder}/*.md").stats()["files"] == 1


def test_linked_files_and_folders_outside_are_read_and_a_broken_link_is_named(tmp_path):
    outside = inputs.byte_files(tmp_path / "outside")
    (tmp_path / "data" / "part1").mkdir(parents=True)
    (tmp_path / "data" / "part0").symlink_to(outside / "part0")
    for path in (outside / "part1").iterdir():
        (tmp_path / "data" / "part1" / path.name).symlink_to(path)
    assert_same(load(tmp_path / "data"), load(outside))
    (tmp_path / "data" / "gone.txt").symlink_to("gone.txt")
    with pytest.raises(rl.LoaderError, match="gone.txt: it is a link to nothing"):
        load(tmp_path / "data")


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_link_to_a_folder_that_is_gone_is_bad_data(recipe, tmp_path):
    make, loader = inputs.RECIPES[recipe]
    clean = list(loader(folder := make(tmp_path / "data"), engine="inline"))
    (folder / "more").symlink_to(tmp_path / "unmounted")
    with pytest.raises(rl.LoaderError, match="more: it is a link to nothing"):
        list(loader(folder, engine="inline"))
    assert_same(skipping := loader(folder, engine="inline", on_error="skip"), clean)
    assert [item["file"] for item in skipping.stats()["skipped"]] == [str(folder / "more")]


def test_a_glob_finds_the_files_that_match_only_through_a_link(tmp_path):
    inputs.write(tmp_path / "data" / "en" / "latest" / "a.txt", "one")
    inputs.write(tmp_path / "data" / "de" / "v2" / "a.txt", "two")
    (tmp_path / "data" / "de" / "latest").symlink_to("v2")
    (tmp_path / "data" / "de" / "v2" / "loop").symlink_to("..")
    for pattern in ("**/latest/*.txt", "*/latest/*.txt", "**/*.txt"):
        assert load(f"{tmp_path}/data/{pattern}").stats()["files"] == 2


def test_dots_after_a_link_lead_where_they_lead_open(tmp_path, monkeypatch):
    inputs.write(tmp_path / "disk" / "data" / "a.txt", "on the other disk")
    inputs.write(tmp_path / "data" / "a.txt", "beside the link")
    (tmp_path / "disk" / "run" / "logs").mkdir(parents=True)
    (tmp_path / "run").symlink_to("disk/run")
    monkeypatch.chdir(tmp_path)
    for path in ("run/../data", "run/logs/.././../data", "disk/../data", f"{tmp_path}//run/../../data"):
        for given in (path, f"file://{tmp_path / path}"):
            assert os.path.samefile(load(given).locate(0)["file"], f"{path}/a.txt")


def test_dots_in_a_linked_manifest_lead_where_they_lead_open(tmp_path):
    for folder, frames in ((tmp_path / "disk", 800), (tmp_path, 1600)):
        (folder / "sounds").mkdir(parents=True)
        soundfile.write(folder / "sounds" / "a.wav", np.full(frames, 0.25), 16000)
    inputs.write(tmp_path / "disk" / "lists" / "all.jsonl", '{"audio_filepath": "../sounds/a.wav", "text": "a"}\n')
    (tmp_path / "lists").symlink_to("disk/lists")
    loader = rl.audio_loader(tmp_path / "lists" / "all.jsonl", batch_size=1, outputs="audio", engine="inline")
    assert loader.batch(0)["audio_lengths"].tolist() == [800]


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_folder_with_a_latin1_name_is_read_and_prepared(recipe, tmp_path):
    make, loader = inputs.RECIPES[recipe]
    clean = list(loader(make(tmp_path / "plain"), engine="inline"))
    rl.prepare(loader(tmp_path / "plain", engine="inline"), tmp_path / "store")
    folder = (tmp_path / "plain").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert_same(loader(folder.as_uri(), engine="inline"), clean)
    rl.prepare(loader(folder, engine="inline"), f"{folder}-store")
    assert_same(loader(f"{folder}-store", engine="inline"), loader(tmp_path / "store", engine="inline"))


def test_a_store_can_be_written_to_the_top_of_a_new_volume(tmp_path):
    raw = load(inputs.byte_files(tmp_path / "raw"))
    inputs.write(tmp_path / "volume" / "lost+found" / "#12", "what fsck has found")
    rl.prepare(raw, tmp_path / "volume")
    assert_same(load(tmp_path / "volume"), raw)


def test_a_cache_that_cannot_be_made_names_the_keyword(tmp_path, monkeypatch):
    raw = inputs.byte_files(tmp_path / "raw")
    for name in ("RAYDATA_LOADERS_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    with pytest.raises(rl.LoaderError, match="pass cache_dir="):
        load(raw)
    assert len(list(load(raw, cache_dir=tmp_path / "cache"))) == 7


def test_composed_and_decomposed_names_give_one_stream_and_fingerprint(tmp_path):
    for form in ("NFC", "NFD"):
        for name in ("é.txt", "f.txt", os.fsdecode(b"\xff.txt")):
            inputs.write(tmp_path / form / unicodedata.normalize(form, name), os.fsencode(name) * 5)
    assert load(tmp_path / "NFC").state_dict() == load(tmp_path / "NFD").state_dict()
    assert_same(load(tmp_path / "NFC"), load(tmp_path / "NFD"))


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_read_only_input_is_left_as_it_was(recipe, tmp_path):
    make, loader = inputs.RECIPES[recipe]
    folder = make(tmp_path / "data")
    for path in snapshot(folder):
        path.chmod(0o555)
    before = snapshot(folder)
    rl.prepare(loader(folder, engine="inline"), tmp_path / "store")
    assert list(loader(folder, engine="inline")) and snapshot(folder) == before


def test_missing_empty_and_unmatched_paths_say_so(tmp_path):
    for paths, message in (
        (tmp_path / "nope", "no such file"),
        (tmp_path, "no files"),
        (f"{tmp_path}/*.py", "nothing matches"),
        ([], "empty"),
        ("file://data/a.txt", "file:///an/absolute/path"),
    ):
        with pytest.raises(rl.LoaderError, match=message):
            load(paths)
    inputs.write(tmp_path / "a.md", "hello")
    with pytest.raises(rl.LoaderError, match=r"no file ends in .py, .txt. It has 1 .md"):
        load(tmp_path)


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_git_lfs_pointer_is_named(recipe, tmp_path):
    make, loader = inputs.RECIPES[recipe]
    path = inputs.write(min(make(tmp_path).rglob("*.*")), POINTER)
    with pytest.raises(rl.LoaderError, match=f"{path.name}: it is a Git LFS pointer.*git lfs pull"):
        loader(tmp_path, engine="inline")


@pytest.mark.parametrize("change", [os.remove, lambda path: path.write_bytes(path.read_bytes()[::-1])])
@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_file_that_changes_after_the_scan_is_an_error_and_never_skipped(recipe, change, tmp_path):
    make, make_loader = inputs.RECIPES[recipe]
    path = min(make(tmp_path).rglob("*.*"))
    os.utime(path, (1, 1))
    loader = make_loader(tmp_path, engine="inline", on_error="skip")
    change(path)
    with pytest.raises(rl.LoaderError, match=f"{path.name}: the file"):
        list(loader)


def test_the_scan_is_cached_until_a_file_changes(tmp_path):
    log, path = tmp_path / "log", inputs.write(tmp_path / "a.num", "1\n2\n")
    for _ in range(2):
        rl.Loader(inputs.Numbers(log), tmp_path, 2, engine="inline")
    assert log.read_text().count("scan") == 1
    path.write_text("1 2\n")
    os.utime(path, (1, 1))
    assert rl.Loader(inputs.Numbers(log), tmp_path, 2, engine="inline").num_samples == 1


def test_a_cache_or_a_store_inside_the_data_is_no_part_of_it(tmp_path):
    clean = list(load(inputs.byte_files(tmp_path), extensions=None))
    rl.prepare(load(tmp_path, cache_dir=tmp_path / "cache"), tmp_path / "store")
    assert_same(load(tmp_path, extensions=None), clean)


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_damaged_cache_rebuilds_itself(recipe, tmp_path, cache):
    make, loader = inputs.RECIPES[recipe]
    clean = list(loader(make(tmp_path), engine="inline"))
    for spoil in (
        os.remove,
        lambda p: os.truncate(p, p.stat().st_size // 2),
        lambda p: p.write_bytes(b"7" * p.stat().st_size),
    ):
        shutil.rmtree(cache)
        loader(tmp_path, engine="inline")
        for path in sorted(cache.rglob("*.*")):
            spoil(path)
            os.utime(path, (1, 1)) if path.exists() else None
            assert_same(loader(tmp_path, engine="inline"), clean)


def test_passing_io_errors_are_retried_and_lasting_ones_are_never_skipped(tmp_path, monkeypatch):
    class Flaky(inputs.Numbers):
        _failures = 2

        def read(self, file, rows, draws):
            if self._failures:
                self._failures -= 1
                raise OSError(5, "Input/output error")
            return super().read(file, rows, draws)

    monkeypatch.setattr(location, "RETRY_SECONDS", (0, 0, 0))
    inputs.write(tmp_path / "a.num", "1\n2\n")
    source = Flaky()
    loader = rl.Loader(source, tmp_path, 2, on_error="skip", engine="inline")
    source._failures = 3
    assert loader.batch(0)["valid"].all()
    source._failures = 4
    with pytest.raises(rl.LoaderError, match="a.num: cannot read it"):
        list(loader)


def test_a_folder_of_ours_can_be_listed_while_another_writer_renames_and_deletes_in_it(tmp_path):
    folder = location.resolve(tmp_path)
    (folder / "kept/a").write_bytes(b"12")

    def churn():
        for number in range(300):
            (folder / f"{number}/b").write_bytes(b"")
            shutil.rmtree(tmp_path / str(number))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(churn)
        while not writer.done():
            assert folder.files()["kept/a"].size == 2
        writer.result()
    assert list(folder.files()) == ["kept/a"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_with_no_file_locks_serves_as_cache_and_store(code, tmp_path, monkeypatch):
    def flock(*args):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    raw = load(inputs.byte_files(tmp_path / "raw"))
    rl.prepare(raw, tmp_path / "store")
    assert_same(load(tmp_path / "store"), raw)
