import numpy as np
import pytest
import scipy.stats
import torch

import raydata_loaders as rl
from tests import inputs
from tests.streams import by_id


def windows_of(folder, size):
    found = []
    for path in sorted(folder.rglob("*.txt"), key=str):
        data = path.read_bytes()
        found += [(path, at, data[at : at + size]) for at in range(0, len(data), size) if len(data) - at > 1]
    return found


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("size", "lengths"), [(2, [9, 4]), (16, [70, 33, 0, 1, 2, 16]), (50_000, [4_300_123, 7, 4_250_000])]
)
def test_batches_equal_a_plain_reference(size, lengths, normalize, tmp_path):
    inputs.byte_files(tmp_path, lengths)
    inputs.write(tmp_path / "latin.txt", "\ufeffé\r\n".encode() + "é\xff".encode("latin-1"))
    loader = rl.byte_loader(tmp_path, size, 5, normalize=normalize, engine="inline")
    for row, (path, offset, window) in zip(by_id(loader), windows_of(tmp_path, size), strict=True):
        at = int(row["position"])
        assert 1 <= at < len(window)
        for key, values in {"source": window[:at].ljust(size, b"\xff"), "target": window[at : at + 1]}.items():
            expected = torch.tensor(np.frombuffer(values, np.uint8), dtype=torch.int64)
            expected = expected.float() / 2048 + 0.5 if normalize else expected
            assert row[key].dtype == expected.dtype and torch.equal(row[key], expected)
        assert loader.locate(row["id"]) == {"file": str(path), "offset": offset}


def test_the_cut_is_uniform(tmp_path):
    positions = rl.byte_loader(inputs.byte_files(tmp_path, [80_000]), 8, 10_000, engine="inline").batch(0)["position"]
    counts = np.bincount(positions)
    assert len(counts) == 8 and counts[0] == 0 and scipy.stats.chisquare(counts[1:]).pvalue > 1e-3


def test_one_byte_windows_and_empty_files_are_counted(tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path, [17, 1, 0]), 16, 4, engine="inline")
    assert loader.num_samples == 1 and loader.stats()["counts"] == {"one_byte_windows": 2, "empty_files": 1}


def test_a_folder_of_empty_files_is_an_error(tmp_path):
    with pytest.raises(rl.LoaderError, match="no samples"):
        rl.byte_loader(inputs.byte_files(tmp_path, [0, 0]), 16, 4, engine="inline")


def test_the_inference_encoding_and_its_inverse():
    encoded = rl.transforms.encode_bytes([b"ab", bytes(range(256))], 256)
    assert encoded[0, :3].tolist() == [97 / 2048 + 0.5, 98 / 2048 + 0.5, 255 / 2048 + 0.5]
    assert rl.transforms.decode_bytes(torch.from_numpy(encoded[1])).tolist() == list(range(256))
    assert len(torch.from_numpy(encoded[1]).bfloat16().unique()) == 33
    with pytest.raises(rl.LoaderError, match="context_size=2"):
        rl.transforms.encode_bytes(b"abc", 2)
