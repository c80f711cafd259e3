"""Other users of the machine cannot read what the package copies."""

import os
import tempfile
from pathlib import Path

import pytest

import raydata_loaders as rl
from raydata_loaders.files.disk import staging_folder
from tests import inputs, processes


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable_by_others(top, text):
    """For each file below `top` that holds `text`, whether its permissions and its folders' let others read it."""
    files = [path for path in top.rglob("*") if path.is_file() and text in path.read_bytes()]
    assert files
    return {
        bool(path.stat().st_mode & 0o044)
        and all(folder.stat().st_mode & 0o011 for folder in path.parents if top in folder.parents)
        for path in files
    }


def scan_a_note(tmp_path, **options):
    path = inputs.write(tmp_path / "raw" / "a.txt", "a private note " * 9)
    rl.byte_loader(path, 16, 4, engine="inline", **options)


@pytest.mark.parametrize("existing", [False, True])
def test_the_default_cache_is_private_also_if_it_was_open_before(existing, tmp_path, monkeypatch):
    monkeypatch.delenv("RAYDATA_LOADERS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    if existing:
        (tmp_path / "home" / "raydata_loaders").mkdir(parents=True)
    scan_a_note(tmp_path)
    assert readable_by_others(tmp_path / "home", b"a private note") == {False}


@pytest.mark.parametrize("existing", [False, True])
def test_a_named_cache_is_shared_only_if_the_user_made_it_so(existing, tmp_path):
    folder = tmp_path / "disk" / "cache"
    if existing:
        folder.mkdir(parents=True)
    scan_a_note(tmp_path, cache_dir=folder)
    assert readable_by_others(folder.parent, b"a private note") == {existing}


def test_the_staging_folder_is_private_and_one_of_another_user_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("RAYDATA_LOADERS_STAGING")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = tmp_path / f"raydata_loaders-{os.getuid()}"
    folder.mkdir()
    assert staging_folder().path == str(folder) and folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(rl.LoaderError, match="belongs to another user. Set RAYDATA_LOADERS_STAGING"):
        staging_folder()
    monkeypatch.setenv("RAYDATA_LOADERS_STAGING", str(tmp_path / "mine"))
    assert staging_folder().path == str(tmp_path / "mine") and (tmp_path / "mine").stat().st_mode & 0o777 == 0o700


@pytest.mark.cluster
def test_what_tasks_print_on_the_embedded_ray_is_private():
    code = """
        import raydata_loaders as rl
        list(rl.table_loader({"x": [41]}, 1).map_batches(lambda batch: print("row", batch["x"], flush=True) or batch))
    """
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp", ignore_cleanup_errors=True) as folder:
        processes.run(processes.python(code), env={"RAY_TMPDIR": folder})
        assert readable_by_others(Path(folder), b"row [41]") == {False}
