"""Which members of a tar form a sample, and the bounds on what is read of them."""

import tarfile

import pytest

from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import list_files, resolve_all
from raydata_loaders.formats.tars import Tar
from raydata_loaders.options import Limits
from tests import speech


def records(path, **limits):
    tar = Tar(list_files(resolve_all(path, None), None).file(0), Limits(**limits))
    return [tar.record(sample, ["txt"]).get("txt") for sample in tar.samples([".wav", ".flac"])]


def numbered(path, names):
    """Each member holds its place in the file."""
    return speech.tar(path / "a.tar", [(name, b"%d" % at) for at, name in enumerate(names.split())])


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        ("0.wav 0.txt 1.wav 1.txt 0.wav 0.txt", ["1", "3", "5"]),
        ("0.txt 0.wav 0.txt 0.wav", ["0", "2"]),
        ("0.wav 0.txt 1.wav 1.txt 0.flac", ["1", "3", None]),
        ("0.wav 1.txt 1.wav 0.txt", ["3", "1"]),
        ("a.0.wav a.1.txt b.wav a.1.wav a.0.txt", ["4", None, "1"]),
        ("0.clean.wav 0.txt", ["1"]),
    ],
)
def test_each_clip_has_its_own_text(tmp_path, names, texts):
    assert records(numbered(tmp_path, names)) == texts


@pytest.mark.parametrize("names", ["0.wav 0.wav 0.txt 0.txt", "0.wav 0.txt 1.wav 0.txt"])
def test_a_repeated_key_whose_members_cannot_be_paired_is_bad_data(tmp_path, names):
    with pytest.raises(BadData, match="the key of 0.wav"):
        records(numbered(tmp_path, names))


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_huge_text_or_header_is_refused_before_it_is_read(tmp_path, kind):
    huge = tarfile.TarInfo("0.txt")
    huge.size, huge.type = 1 << 32, kind
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(tarfile.TarInfo("0.wav").tobuf() + huge.tobuf(tarfile.GNU_FORMAT))
        file.truncate(huge.size + 10240)
    with pytest.raises(BadData, match="over the limit of 16,777,216"):
        records(tmp_path / "a.tar")
